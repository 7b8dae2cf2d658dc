"""Tiny random checkpoints of the later encoders and encoder-decoders."""

import re

import attrs

from support.tiny_models import RandomTensors, tiny_bert, tiny_gemma, tiny_llama


def _as(checkpoint, architecture, settings={}, without="", tensors={}):
    """Another architecture's checkpoint, with its keys renamed and some tensors changed."""
    old = f"{checkpoint.architecture}."
    metadata = {key.replace(old, f"{architecture}."): v for key, v in checkpoint.metadata.items()}
    metadata |= {f"{architecture}.{key}": value for key, value in settings.items()}
    metadata["general.architecture"] = architecture
    dropped = dict.fromkeys(name for name in checkpoint.tensors if re.fullmatch(without, name))
    return attrs.evolve(checkpoint, metadata=metadata).with_tensors(dropped | tensors)


def _made(fill):
    tensors = RandomTensors(1)
    fill(tensors)
    return dict(tensors.checkpoint("", {}).tensors)


def tiny_classifier(labels=("low", "middle", "high"), *, tags=False, **sizes):
    head = _made(lambda tensors: tensors.linear("cls.output", len(labels), 64, bias=True, gain=2))
    settings = {"classifier.output_labels": list(labels), "inferloom.tags_tokens": tags or None}
    settings = {key: value for key, value in settings.items() if value}
    return _as(tiny_bert(reranker=True, **sizes), "bert", settings, tensors=head)


def tiny_mpnet():
    table = _made(lambda tensors: tensors.add("attn_rel_b.weight", (32, 2)))
    return _as(tiny_bert(), "mpnet", without="token_types.*", tensors=table)


def tiny_nomic():
    return _as(tiny_bert(jina="en"), "nomic-bert")


def tiny_jina_v3():
    return _as(tiny_bert(), "jina-bert-v3", without="position_embd.*")


def tiny_eurobert():
    return tiny_llama(architecture="eurobert", tied=True)


def tiny_modernbert(*, labels=0):
    def fill(tensors):
        tensors.norm("token_embd_norm", 64)
        if labels:
            tensors.linear("cls", 64, 64)
            tensors.norm("cls.norm", 64)
            tensors.linear("cls.output", labels, 64, bias=True)

    settings = {"attention.layer_norm_epsilon": 1e-5, "attention.sliding_window": 8}
    return _as(tiny_llama(tied=True), "modern-bert", settings, r"blk\.0\.attn_norm.*", _made(fill))


def tiny_embedding_gemma():
    dense = _made(lambda tensors: tensors.linear("dense_2", 40, 64))
    return _as(tiny_gemma(), "gemma-embedding", tensors=dense)


def tiny_t5gemma():
    def fill(tensors):
        for block in ("blk.0", "blk.1"):
            for part, rows in zip("qkvo", (64, 32, 32, 64), strict=True):
                tensors.linear(f"{block}.cross_attn_{part}", rows, 64)
            tensors.norm(f"{block}.cross_attn_norm", 64)
            tensors.norm(f"{block}.post_cross_attn_norm", 64)

    stack = tiny_gemma("gemma2")
    own = {key.replace("gemma2", "encoder"): v for key, v in stack.metadata.items()}
    encoder = {f"enc.{name}": tensor for name, tensor in stack.tensors.items()}
    return _as(stack, "t5gemma", own | {"decoder_start_token_id": 2}, tensors=encoder | _made(fill))


def tiny_bart(*, labels=0):
    tensors = RandomTensors(0)
    tensors.add("token_embd.weight", (101, 64), spread=0.3)
    for stack in ("enc", "dec"):
        tensors.add(f"{stack}.position_embd.weight", (128, 64), spread=0.3)
        tensors.norm(f"{stack}.token_embd_norm", 64, bias=True)
        for block in (f"{stack}.blk.0", f"{stack}.blk.1"):
            names = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_up", "ffn_down"]
            cross = [f"cross_attn_{part}" for part in ("q", "k", "v", "o", "norm")]
            for name in (*names, "attn_norm", "ffn_norm", *(cross if stack == "dec" else ())):
                if name.endswith("norm"):
                    tensors.norm(f"{block}.{name}", 64, bias=True)
                else:
                    tensors.linear(f"{block}.{name}", 64, 64, bias=True)
    if labels:
        tensors.linear("cls", 64, 64, bias=True)
        tensors.linear("cls.output", labels, 64, bias=True)
    settings = {"context_length": 128, "embedding_length": 64, "block_count": 2}
    settings |= {"attention.head_count": 2, "attention.layer_norm_epsilon": 1e-5}
    return tensors.checkpoint("bart", settings | {"decoder_start_token_id": 2})

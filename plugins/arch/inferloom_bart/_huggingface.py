"""A folder of the BART family under GGUF's names. The decoder's own keys start with `decoder.`."""

import itertools

import numpy as np

from inferloom import Checkpoint
from inferloom.errors import ModelFileError
from inferloom_layers import translate_activation, translate_head

VARIANTS = {"bart": None, "mbart": None, "marian": "marian", "m2m_100": "fairseq"}
"""Each model type's sinusoids, if it has not learned its positions."""

_STACK = r"(?:model\.)?(enc|dec)oder\."
_LAYER = _STACK + r"layers\.(\d+)\."
_NAMES = {
    r"(?:model\.)?(?:shared|(?:en|de)coder\.embed_tokens)": "token_embd",
    "lm_head": "output",
    "final_logits_bias": "output_bias",
    r"classification_head\.dense": "cls",
    r"classification_head\.out_proj": "cls.output",
    _STACK + "embed_positions": r"\1.position_embd",
    _STACK + "layernorm_embedding": r"\1.token_embd_norm",
    _STACK + "layer_norm": r"\1.output_norm",
    _LAYER + r"self_attn\.([qkv])_proj": r"\1.blk.\2.attn_\3",
    _LAYER + r"self_attn\.out_proj": r"\1.blk.\2.attn_output",
    _LAYER + "self_attn_layer_norm": r"\1.blk.\2.attn_norm",
    _LAYER + r"encoder_attn\.([qkvo])(?:ut)?_proj": r"\1.blk.\2.cross_attn_\3",
    _LAYER + "encoder_attn_layer_norm": r"\1.blk.\2.cross_attn_norm",
    _LAYER + "fc1": r"\1.blk.\2.ffn_up",
    _LAYER + "fc2": r"\1.blk.\2.ffn_down",
    _LAYER + "final_layer_norm": r"\1.blk.\2.ffn_norm",
}
_UNUSED_POSITIONS = 2


def from_huggingface(checkpoint: Checkpoint) -> Checkpoint:
    c = checkpoint.config
    kind, head = c.text("model_type"), translate_head(checkpoint)
    c.choice("share_encoder_decoder_embeddings", [True], True)
    width, is_m2m = c.integer("d_model"), kind == "m2m_100"
    start = c.integer("decoder_start_token_id", 0 if kind == "mbart" else 2, minimum=0)
    settings = {
        "context_length": c.integer("max_position_embeddings", 1024),
        "embedding_length": width,
        "embedding_scale": width**0.5 if c.flag("scale_embedding", is_m2m) else None,
        "block_count": c.integer("encoder_layers"),
        "attention.head_count": c.integer("encoder_attention_heads"),
        "attention.layer_norm_epsilon": 1e-5,
        "decoder.block_count": c.integer("decoder_layers"),
        "decoder.attention.head_count": c.integer("decoder_attention_heads"),
        # mBART's classifier starts its decoder with the text's last token instead.
        "decoder_start_token_id": None if head and kind == "mbart" else start,
        "inferloom.sinusoids": VARIANTS[kind],
        **translate_activation(c, "activation_function", "relu" if is_m2m else "gelu"),
        **head,
    }
    # A folder may hold the one table under any or all of its names.
    tables = [name for name in checkpoint.tensors if "embed_tokens" in name or "shared" in name]
    tables.sort(key=lambda name: "shared" not in name)
    is_tied = c.flag("tie_word_embeddings", True)
    if not is_tied:
        _check_copies(checkpoint, tables)
    ignore = [_STACK + "version", *tables[1:]]
    if VARIANTS[kind]:
        ignore.append(_STACK + r"embed_positions\..*")
    if not (is_tied or head or "lm_head.weight" in checkpoint.tensors):
        raise ModelFileError(
            f"{c.source} lacks the tensor 'lm_head.weight', though 'tie_word_embeddings' is false."
        )
    view = checkpoint.translate("bart", settings=settings, names=_NAMES, ignore=ignore)
    if not tables and (only := view.tensors.get("output.weight")):
        view = view.with_tensors({"token_embd.weight": only, "output.weight": None})
    positions = (tensor for tensor in view.tensors.values() if "position_embd" in tensor.name)
    return view.with_tensors(
        {each.name: each.slice_rows(_UNUSED_POSITIONS, each.row_count) for each in positions}
    )


def _check_copies(checkpoint: Checkpoint, tables: list[str]) -> None:
    """Untied, transformers 4 still shares one embedding table, but 5 gives each stack its own."""
    for first, second in itertools.pairwise(tables):
        a, b = checkpoint.tensors[first], checkpoint.tensors[second]
        if a.shape != b.shape or not all(
            np.array_equal(a.floats(*rows), b.floats(*rows)) for rows in a.row_ranges()
        ):
            why = f"both stacks must share one embedding table, but {first} and {second} differ"
            raise checkpoint.config.unsupported("tie_word_embeddings", why)

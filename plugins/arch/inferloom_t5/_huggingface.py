"""A transformers folder of the T5 family under GGUF's keys and names."""

from typing import Any

from inferloom import Checkpoint, Config
from inferloom.errors import ModelFileError
from inferloom_layers import translate_activation, translate_embedding_settings

_BLOCK = r"(enc|dec)oder\.block\.(\d+)\.layer\."
_NAMES = {
    r"shared|(?:en|de)coder\.embed_tokens": "token_embd",
    "lm_head": "output",
    r"(enc|dec)oder\.final_layer_norm": r"\1.output_norm",
    _BLOCK + r"0\.layer_norm": r"\1.blk.\2.attn_norm",
    _BLOCK + r"0\.SelfAttention\.([qkvo])": r"\1.blk.\2.attn_\3",
    _BLOCK + r"0\.SelfAttention\.relative_attention_bias": r"\1.blk.\2.attn_rel_b",
    r"decoder\.block\.(\d+)\.layer\.1\.layer_norm": r"dec.blk.\1.cross_attn_norm",
    _BLOCK + r"1\.EncDecAttention\.([qkvo])": r"\1.blk.\2.cross_attn_\3",
    _BLOCK + r"[12]\.layer_norm": r"\1.blk.\2.ffn_norm",
    _BLOCK + r"[12]\.DenseReluDense\.wi_0": r"\1.blk.\2.ffn_gate",
    _BLOCK + r"[12]\.DenseReluDense\.wi(?:_1)?": r"\1.blk.\2.ffn_up",
    _BLOCK + r"[12]\.DenseReluDense\.wo": r"\1.blk.\2.ffn_down",
}
_EMBEDDINGS = ("shared.weight", "encoder.embed_tokens.weight", "decoder.embed_tokens.weight")
_FEED_FORWARDS = {
    "relu": "relu",
    "gelu": "gelu",
    "gated-relu": "relu",
    "gated-gelu": "gelu_new",
    "gated-silu": "silu",
}


def from_huggingface(checkpoint: Checkpoint) -> Checkpoint:
    c = checkpoint.config
    usual = "relu" if c.get("model_type") == "t5" else "gated-gelu"
    activation = c.choice("feed_forward_proj", _FEED_FORWARDS, usual)
    eps = c.number("layer_norm_epsilon", 1e-6)
    sentence_settings, sentence_tensors = translate_embedding_settings(checkpoint)
    settings = {
        "context_length": c.integer("n_positions", 512),
        "embedding_length": c.integer("d_model"),
        "feed_forward_length": c.integer("d_ff"),
        "block_count": c.integer("num_layers"),
        "attention.head_count": c.integer("num_heads"),
        "attention.key_length": c.integer("d_kv"),
        "attention.value_length": c.integer("d_kv"),
        "attention.layer_norm_epsilon": eps,
        "attention.layer_norm_rms_epsilon": eps,
        "attention.relative_buckets_count": c.integer("relative_attention_num_buckets", 32),
        "inferloom.relative_max_distance": c.integer("relative_attention_max_distance", 128),
        **translate_activation(c, "dense_act_fn", activation),
        **sentence_settings,
    }
    # The three embedding tables are one, and a folder may hold it under any or all of its names.
    copies = [name for name in _EMBEDDINGS if name in checkpoint.tensors][1:]
    ignore = [*copies, r".*EncDecAttention\.relative_attention_bias"]
    if not any(name.startswith("decoder.block.") for name in checkpoint.tensors):
        ignore.append("lm_head")
        settings["attention.causal"] = False  # Without this, llama.cpp masks an encoder's future.
        view = checkpoint.translate("t5encoder", settings=settings, names=_NAMES, ignore=ignore)
        return view.with_tensors(sentence_tensors)
    if not c.flag("tie_word_embeddings", True) and "lm_head.weight" not in checkpoint.tensors:
        raise ModelFileError(
            f"{c.source} lacks the tensor 'lm_head.weight', though 'tie_word_embeddings' is false."
        )
    settings |= _decoder_settings(c)
    view = checkpoint.translate("t5", settings=settings, names=_NAMES, ignore=ignore)
    return view.with_tensors(sentence_tensors)


def _decoder_settings(c: Config) -> dict[str, Any]:
    scaled = c.get("model_type") != "mt5" and c.flag("tie_word_embeddings", True)
    padding = c.integer("pad_token_id", 0, minimum=0)
    return {
        "decoder_block_count": c.integer("num_decoder_layers", c.integer("num_layers")),
        "decoder_start_token_id": c.integer("decoder_start_token_id", padding, minimum=0),
        "inferloom.scale_decoder_outputs": c.flag("scale_decoder_outputs", scaled),
    }

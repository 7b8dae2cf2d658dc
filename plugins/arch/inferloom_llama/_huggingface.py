"""A transformers folder of the LLaMA family under GGUF's keys, names and row order."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from inferloom import Checkpoint, Config, Tensor
from inferloom.errors import ModelFileError
from inferloom_llama._rope import Pairing
from inferloom_llama._rope_settings import translate_rope
from inferloom_settings import embedding_settings, geometry, unsupported

# A model saved without its head lacks the prefix.
LAYER = r"(?:model\.)?layers\.(\d+)\."
_NAMES = {
    r"(?:model\.)?embed_tokens": "token_embd",
    r"(?:model\.)?norm": "output_norm",
    "lm_head": "output",
    LAYER + "input_layernorm": r"blk.\1.attn_norm",
    LAYER + r"self_attn\.([qkv])_proj": r"blk.\1.attn_\2",
    LAYER + r"self_attn\.([qk])_norm": r"blk.\1.attn_\2_norm",
    LAYER + r"self_attn\.o_proj": r"blk.\1.attn_output",
    LAYER + "post_attention_layernorm": r"blk.\1.ffn_norm",
    LAYER + r"mlp\.(gate|up|down)_proj": r"blk.\1.ffn_\2",
}


def from_huggingface(
    checkpoint: Checkpoint,
    *,
    architecture: str = "llama",
    pairing: Pairing = "adjacent",
    tied_by_default: bool = False,
    rotated_share: float = 1.0,
    settings: Mapping[str, Any] = {},
    names: Mapping[str, str] = {},
) -> Checkpoint:
    """`settings` and `names` are a descendant's own, and win over LLaMA's."""
    c = checkpoint.config
    c.choice("hidden_act", ("silu", "swish"), "silu")
    heads = c.integer("num_attention_heads")
    head_size = c.integer("head_dim", c.integer("hidden_size") // heads)
    rope_keys, rope_tensors = translate_rope(c, head_size, rotated_share)
    keys = {
        **geometry(c),
        "attention.head_count_kv": c.integer("num_key_value_heads", heads),
        "attention.key_length": head_size,
        "attention.value_length": head_size,
        "attention.layer_norm_rms_epsilon": c.number("rms_norm_eps", 1e-6),
        "attention.causal": None if c.flag("is_causal", True) else False,
        "inferloom.has_head": None if _has_head(checkpoint, tied_by_default) else False,
        **rope_keys,
        **_window(c),
        **embedding_settings(checkpoint),
        **settings,
    }
    view = checkpoint.translate(
        architecture, settings=keys, names={**_NAMES, **names}, ignore=[r".*\.rotary_emb\.inv_freq"]
    ).with_tensors(rope_tensors)
    if pairing == "halves":
        return view
    rotated = [name for name in view.tensors if re.search(r"\.attn_[qk](_norm)?\.", name)]
    return view.with_tensors({name: _pair_up(view.tensors[name], head_size) for name in rotated})


def windowed_layers(c: Config) -> list[int]:
    """The layers to which `layer_types` gives a sliding window."""
    kinds, known = c.get("layer_types"), ("sliding_attention", "full_attention")
    if not isinstance(kinds, list) or any(kind not in known for kind in kinds):
        raise unsupported(c, "layer_types", f"each layer must have {' or '.join(known)}")
    return [layer for layer, kind in enumerate(kinds) if kind == "sliding_attention"]


def _pair_up(tensor: Tensor, head_size: int) -> Tensor:
    """Interleave the two halves of each head, so that rope's pairs lie side by side."""
    rows = tensor.shape[0]
    if rows % head_size or head_size % 2:
        raise ModelFileError(
            f"{tensor.name} has {rows} rows, which rope cannot pair in heads of {head_size}."
        )
    return tensor.take_rows(np.arange(rows).reshape(-1, 2, head_size // 2).swapaxes(1, 2).ravel())


def _has_head(checkpoint: Checkpoint, tied_by_default: bool) -> bool:
    """Tell a tied head from none at all, which GGUF's tensors alone cannot."""
    c = checkpoint.config
    if "lm_head.weight" in checkpoint.tensors or c.flag("tie_word_embeddings", tied_by_default):
        return True
    if "ForCausalLM" in str(c.get("architectures")):
        raise ModelFileError(
            f"{c.source} lacks the tensor 'lm_head.weight', though 'tie_word_embeddings' is not "
            "true. If the embeddings are also the head, say so in config.json."
        )
    return False


def _window(c: Config) -> dict[str, Any]:
    model_type = c.get("model_type")
    is_qwen = model_type in ("qwen2", "qwen3")
    slides = c.flag("use_sliding_window", False) if is_qwen else model_type == "mistral"
    # An absent window is transformers' default, and a null one is none.
    if not slides or c.values.get("sliding_window", 4096) is None:
        return {}
    count = c.integer("num_hidden_layers")
    window = {"attention.sliding_window": c.integer("sliding_window", 4096)}
    if "layer_types" in c:
        layers = windowed_layers(c)
    elif is_qwen:
        layers = list(range(c.integer("max_window_layers", 28, minimum=0), min(count, 1 << 16)))
    else:
        return window
    return {**window, "inferloom.window_layers": layers} if layers else {}

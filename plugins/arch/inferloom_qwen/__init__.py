"""Qwen2 and Qwen3: LLaMA with biases on q, k and v (Qwen2) or norms on each head (Qwen3).

Qwen3-VL's text model is Qwen3 or Qwen3-MoE. Its rope has three axes, but a text has the same
position on each.
"""

from functools import partial
from typing import Any

import numpy as np

from inferloom import Architecture, Checkpoint, Config, hookimpl
from inferloom_layers import (
    decoder,
    expert_feed_forward,
    select_text_model,
    self_attention,
    translate_decoder,
    translate_expert_decoder,
    translate_window,
)

_MOE_DEFAULTS = {"num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8}
_VL_DEFAULTS = {"head_dim": 128, "num_key_value_heads": 32, "rope_theta": 5e5}
_VL_MOE_DEFAULTS = {"num_key_value_heads": 16, "num_experts_per_tok": 4, "rope_theta": 5e5}
_VL_SECTIONS = {"mrope_section": [24, 20, 20]}

# GGUF keeps Qwen's query and key rows in transformers' order.
build_dense = partial(decoder, mixer=partial(self_attention, rope="halves"))
build_moe = partial(build_dense, feed_forward=expert_feed_forward)


def translate_dense(checkpoint: Checkpoint, architecture: str) -> Checkpoint:
    c = checkpoint.config
    window = {}
    if c.flag("use_sliding_window", False):
        first_layer = c.integer("max_window_layers", 28, minimum=0)
        window = translate_window(c, default=4096, first_layer=first_layer)
    return translate_decoder(checkpoint, architecture, settings=window, interleave=False)


def translate_moe(checkpoint: Checkpoint, architecture: str) -> Checkpoint:
    c = checkpoint.config
    settings: dict[str, Any] = {"expert_weights_norm": c.flag("norm_topk_prob", False)}
    if c.flag("use_sliding_window", False):  # on every layer, unlike in the dense models
        settings |= translate_window(c, default=4096)
    return translate_expert_decoder(
        checkpoint, architecture, defaults=_MOE_DEFAULTS, settings=settings, interleave=False
    )


def translate_vl(checkpoint: Checkpoint, architecture: str) -> Checkpoint:
    text_model = select_text_model(checkpoint, towers=["visual"], defaults=_VL_DEFAULTS)
    settings = _rope_sections(text_model.config)
    return translate_decoder(text_model, architecture, settings=settings, interleave=False)


def translate_vl_moe(checkpoint: Checkpoint, architecture: str) -> Checkpoint:
    text_model = select_text_model(checkpoint, towers=["visual"], defaults=_VL_MOE_DEFAULTS)
    settings = _rope_sections(text_model.config)
    return translate_expert_decoder(text_model, architecture, settings=settings, interleave=False)


def _rope_sections(c: Config) -> dict[str, Any]:
    """How many pairs each axis turns. Only llama.cpp needs it, and with a fourth axis."""
    rope = c.section("rope_scaling" if c.get("rope_scaling") else "rope_parameters")
    sections = rope.with_defaults(_VL_SECTIONS).numbers("mrope_section")
    if len(sections) != 3 or not all(0 <= pairs < 1 << 16 for pairs in sections):
        raise rope.wrong("mrope_section", "three counts of pairs")
    return {"rope.dimension_sections": np.array([*sections, 0], np.int32)}


@hookimpl
def inferloom_architectures() -> list[Architecture]:
    families = [
        ("qwen2", ("qwen2",), build_dense, translate_dense),
        ("qwen3", ("qwen3",), build_dense, translate_dense),
        ("qwen3moe", ("qwen3_moe",), build_moe, translate_moe),
        ("qwen3vl", ("qwen3_vl", "qwen3_vl_text"), build_dense, translate_vl),
        ("qwen3vlmoe", ("qwen3_vl_moe", "qwen3_vl_moe_text"), build_moe, translate_vl_moe),
    ]
    return [
        Architecture(
            name=name,
            model_types=model_types,
            build=build,
            from_huggingface=partial(translate, architecture=name),
        )
        for name, model_types, build, translate in families
    ]

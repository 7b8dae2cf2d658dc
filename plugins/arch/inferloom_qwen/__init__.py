"""Qwen2 and Qwen3: LLaMA with biases on q, k and v (Qwen2) or norms on each head (Qwen3).

Qwen3-VL's text model is Qwen3 or Qwen3-MoE. Its rope has three axes, but a text has the same
position on each. Qwen3-Next and Qwen3.5, which have recurrent layers, are in `_hybrid`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from inferloom import Architecture, Checkpoint, Config, Graph, Outputs, Weights, hookimpl
from inferloom_layers import (
    decoder,
    expert_feed_forward,
    select_text_model,
    self_attention,
    translate_decoder,
    translate_expert_decoder,
    translate_window,
)
from inferloom_qwen._hybrid import build_hybrid, translate_next, translate_qwen35
from inferloom_qwen._reranker import reranker_settings, with_pair_prompt
from inferloom_qwen._sections import translate_sections

_MOE_DEFAULTS = {"num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8}
_VL_DEFAULTS = {"head_dim": 128, "num_key_value_heads": 32, "rope_theta": 5e5}
_VL_MOE_DEFAULTS = {"num_key_value_heads": 16, "num_experts_per_tok": 4, "rope_theta": 5e5}
_VL_SECTIONS = [24, 20, 20]

# GGUF keeps Qwen's query and key rows in transformers' order.
build_dense = partial(decoder, mixer=partial(self_attention, rope="halves"))
build_moe = partial(build_dense, feed_forward=expert_feed_forward)


def build_qwen3(g: Graph, w: Weights, c: Config) -> Outputs:
    return with_pair_prompt(build_dense(g, w, c), c)


def translate_dense(checkpoint: Checkpoint, architecture: str) -> Checkpoint:
    c = checkpoint.config
    window = {}
    if c.flag("use_sliding_window", False):
        first_layer = c.integer("max_window_layers", 28, minimum=0)
        window = translate_window(c, default=4096, first_layer=first_layer)
    reranker = reranker_settings(checkpoint) if architecture == "qwen3" else {}
    return translate_decoder(
        checkpoint,
        architecture,
        settings=window | reranker,
        interleave=False,
        own_modules=("LogitScore",) if reranker else (),
    )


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
    settings = translate_sections(text_model.config, _VL_SECTIONS)
    return translate_decoder(text_model, architecture, settings=settings, interleave=False)


def translate_vl_moe(checkpoint: Checkpoint, architecture: str) -> Checkpoint:
    text_model = select_text_model(checkpoint, towers=["visual"], defaults=_VL_MOE_DEFAULTS)
    settings = translate_sections(text_model.config, _VL_SECTIONS)
    return translate_expert_decoder(text_model, architecture, settings=settings, interleave=False)


@hookimpl
def inferloom_architectures() -> list[Architecture]:
    families: list[tuple[str, tuple[str, ...], Callable[..., Outputs], Callable[..., Checkpoint]]]
    families = [
        ("qwen2", ("qwen2",), build_dense, translate_dense),
        ("qwen3", ("qwen3",), build_qwen3, translate_dense),
        ("qwen3moe", ("qwen3_moe",), build_moe, translate_moe),
        ("qwen3vl", ("qwen3_vl", "qwen3_vl_text"), build_qwen3, translate_vl),
        ("qwen3vlmoe", ("qwen3_vl_moe", "qwen3_vl_moe_text"), build_moe, translate_vl_moe),
        ("qwen3next", ("qwen3_next",), partial(build_hybrid, is_tiled=False), translate_next),
        ("qwen35", ("qwen3_5", "qwen3_5_text"), build_hybrid, translate_qwen35),
        ("qwen35moe", ("qwen3_5_moe", "qwen3_5_moe_text"), build_hybrid, translate_qwen35),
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

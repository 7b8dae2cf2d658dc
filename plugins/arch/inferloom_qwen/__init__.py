"""Qwen2 and Qwen3: LLaMA with biases on q, k and v (Qwen2) or norms on each head (Qwen3).

Qwen3-VL's text model is Qwen3. Its rope has three axes, but a text has the same position on each.
"""

from functools import partial

import numpy as np

from inferloom import Architecture, Checkpoint, Config, Graph, Outputs, Weights, hookimpl
from inferloom_layers import (
    decoder,
    select_text_model,
    self_attention,
    translate_decoder,
    translate_window,
)

_VL_DEFAULTS = {"head_dim": 128, "num_key_value_heads": 32, "rope_theta": 5e5}
_VL_SECTIONS = {"mrope_section": [24, 20, 20]}


def build(g: Graph, w: Weights, c: Config) -> Outputs:
    # GGUF keeps Qwen's query and key rows in transformers' order.
    return decoder(g, w, c, mixer=partial(self_attention, rope="halves"))


def from_huggingface(checkpoint: Checkpoint, architecture: str) -> Checkpoint:
    c = checkpoint.config
    window = {}
    if c.flag("use_sliding_window", False):
        first_layer = c.integer("max_window_layers", 28, minimum=0)
        window = translate_window(c, default=4096, first_layer=first_layer)
    return translate_decoder(checkpoint, architecture, settings=window, interleave=False)


def vl_from_huggingface(checkpoint: Checkpoint) -> Checkpoint:
    text_model = select_text_model(checkpoint, towers=["visual"], defaults=_VL_DEFAULTS)
    c = text_model.config
    rope = c.section("rope_scaling" if c.get("rope_scaling") else "rope_parameters")
    # How many pairs each axis turns. Only llama.cpp needs it, and with a fourth axis.
    sections = rope.with_defaults(_VL_SECTIONS).numbers("mrope_section")
    if len(sections) != 3 or not all(0 <= pairs < 1 << 16 for pairs in sections):
        raise rope.wrong("mrope_section", "three counts of pairs")
    settings = {"rope.dimension_sections": np.array([*sections, 0], np.int32)}
    return translate_decoder(text_model, "qwen3vl", settings=settings, interleave=False)


@hookimpl
def inferloom_architectures() -> list[Architecture]:
    text_models = [
        Architecture(
            name=name,
            model_types=(name,),
            build=build,
            from_huggingface=partial(from_huggingface, architecture=name),
        )
        for name in ("qwen2", "qwen3")
    ]
    vl = Architecture(
        name="qwen3vl",
        model_types=("qwen3_vl", "qwen3_vl_text"),
        build=build,
        from_huggingface=vl_from_huggingface,
    )
    return [*text_models, vl]

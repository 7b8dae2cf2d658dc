"""The text models of Ministral 3 and Mistral Small 3.1: LLaMA, with queries that may grow.

Past its original context, Ministral 3 multiplies each query by a factor that rises with position.
"""

import math

import attrs
import numpy as np

from inferloom import (
    Architecture,
    Checkpoint,
    Config,
    Graph,
    Outputs,
    Tensor,
    Value,
    Weights,
    hookimpl,
)
from inferloom_layers import (
    Layer,
    decoder,
    project_qkv,
    read_attention,
    read_rope,
    select_text_model,
    translate_decoder,
    translate_window,
)

_GROWTH_KEY = "attention.temperature_scale"
_ORIGINAL_LENGTH_KEY = "rope.scaling.original_context_length"
_MAX_POSITIONS = 1 << 24  # so that a damaged length cannot make a huge table
_DEFAULTS: dict[str, dict[str, float]] = {
    "mistral": {"num_key_value_heads": 8, "sliding_window": 4096},
    "ministral3": {"num_key_value_heads": 8, "head_dim": 128, "rms_norm_eps": 1e-5},
}


def build(g: Graph, w: Weights, c: Config) -> Outputs:
    c = _with_yarn_magnitude(c)
    trained_length = c.integer("context_length")
    context, step = g.context or trained_length, c.integer(_ORIGINAL_LENGTH_KEY, trained_length)
    growth = c.number(_GROWTH_KEY, 0.0)
    if not growth or context <= step:
        return decoder(g, w, c)
    steps = np.arange(min(context, _MAX_POSITIONS))[:, None] // step
    factors = Tensor.from_array("query factors", 1 + growth * np.log1p(steps))

    def mixer(g: Graph, x: Value, layer: Layer) -> Value:
        attention = read_attention(layer)
        q, k, v = project_qkv(g, x, layer, attention)
        rope = read_rope(g, layer, attention, "adjacent")
        q, k = g.rope(q, rope), g.rope(k, rope)
        # A column of ones spreads each token's factor over its row.
        ones = Tensor.from_array(f"ones.{layer.index}", np.ones((q.width, 1)))
        q = q * g.linear(g.lookup(g.positions, factors), ones)
        return g.linear(g.attention(q, k, v, attention), layer.weights["attn_output"])

    return decoder(g, w, c, mixer=mixer)


def _with_yarn_magnitude(c: Config) -> Config:
    """llama.cpp's converter stores `mscale_all_dim`, whose magnitude divides YaRN's usual one."""
    key = "rope.scaling.yarn_log_multiplier"
    if c.get("rope.scaling.type") != "yarn" or not c.number(key, 0.0):
        return c
    divisor = 1 + 0.1 * c.positive(key) * math.log(max(c.number("rope.scaling.factor", 1.0), 1))
    key = "rope.scaling.attn_factor"
    return attrs.evolve(c, values={**c.values, c.prefix + key: c.number(key, 1.0) / divisor})


def from_huggingface(checkpoint: Checkpoint) -> Checkpoint:
    outer = checkpoint.config
    is_multimodal = outer.get("model_type") == "mistral3"
    text_config = outer.section("text_config") if is_multimodal else outer
    kind = text_config.choice("model_type", list(_DEFAULTS), "mistral")
    text_model = select_text_model(
        checkpoint,
        towers=("vision_tower", "multi_modal_projector"),
        defaults=_DEFAULTS[kind],
        tied=is_multimodal,
    )
    c = text_model.config
    if settings := translate_window(c):
        c.choice("layer_types", [None])  # transformers puts the window on every layer
    if kind == "ministral3":
        rope = c.section("rope_scaling" if c.get("rope_scaling") else "rope_parameters")
        settings[_GROWTH_KEY] = rope.number("llama_4_scaling_beta")
        settings[_ORIGINAL_LENGTH_KEY] = rope.integer("original_max_position_embeddings")
    return translate_decoder(text_model, "mistral3", settings=settings)


@hookimpl
def inferloom_architectures() -> list[Architecture]:
    return [
        Architecture(
            name="mistral3",
            model_types=("mistral3", "ministral3"),
            build=build,
            from_huggingface=from_huggingface,
        )
    ]

"""gpt-oss (OpenAI, 2025): experts with a clamped SwiGLU, and attention with sinks and windows."""

from functools import partial

from inferloom import Architecture, Checkpoint, Config, Graph, Outputs, Value, Weights, hookimpl
from inferloom_layers import (
    Layer,
    decoder,
    expert_feed_forward,
    self_attention,
    translate_expert_decoder,
    translate_window,
)

_GAIN, _LIMIT = 1.702, 7.0
_WINDOW_PERIOD = 2
_UNSTATED = {
    "attention.sliding_window_pattern": _WINDOW_PERIOD,
    "rope.scaling.yarn_truncate": False,
}
_DEFAULTS = {
    "head_dim": 64,
    "num_key_value_heads": 8,
    "num_experts_per_tok": 4,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150000.0,
}
_LAYER_NAMES = {
    "post_attention_layernorm": "post_attention_norm",
    "self_attn.sinks": "attn_sinks.weight",
}


def mixer(g: Graph, x: Value, layer: Layer) -> Value:
    sinks = layer.weights["attn_sinks"].weight.to_numpy()
    return self_attention(g, x, layer, rope="halves", sinks=sinks)


def clamped_swiglu(gate: Value, up: Value) -> Value:
    """`gate * sigmoid(gain * gate) * (up + 1)`, by way of SiLU, which saves an op."""
    g = gate.graph
    gate, up = g.clamp(gate, high=_LIMIT), g.clamp(up, -_LIMIT, _LIMIT)
    gate, up = gate * _GAIN, (up + 1.0) * (1 / _GAIN)
    return g.silu(gate) * up


def build(g: Graph, w: Weights, c: Config) -> Outputs:
    return decoder(
        g,
        w,
        c.with_defaults(_UNSTATED),
        mixer=mixer,
        feed_forward=partial(expert_feed_forward, activation=clamped_swiglu),
        norm_names=("attn_norm", "post_attention_norm"),
    )


def from_huggingface(checkpoint: Checkpoint) -> Checkpoint:
    c = checkpoint.config
    # GGUF has no keys for these two.
    c.choice("swiglu_alpha", [_GAIN], _GAIN)
    c.choice("swiglu_limit", [_LIMIT], _LIMIT)
    if not (c.get("rope_parameters") or c.get("rope_scaling")):
        raise c.wrong("rope_parameters", "stated, since transformers would take YaRN of its own")
    return translate_expert_decoder(
        checkpoint,
        "gpt-oss",
        defaults=_DEFAULTS,
        settings=translate_window(c, default=128, period=_WINDOW_PERIOD),
        layer_names=_LAYER_NAMES,
        activations=None,
        interleave=False,
        alternating=True,
    )


@hookimpl
def inferloom_architectures() -> list[Architecture]:
    return [
        Architecture(
            name="gpt-oss", model_types=("gpt_oss",), build=build, from_huggingface=from_huggingface
        )
    ]

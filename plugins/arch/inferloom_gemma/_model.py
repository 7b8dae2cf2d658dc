"""The decoder of the Gemma 2 and Gemma 3 reports (Gemma Team, 2024 and 2025)."""

from typing import Any

from inferloom import Config, Graph, Outputs, Value, Weights
from inferloom_layers import (
    Layer,
    cross_attention,
    decoder,
    gated_feed_forward,
    read_attention,
    self_attention,
)

# The published models' settings, which GGUF files may leave out.
_DEFAULTS: dict[str, dict[str, float]] = {
    "gemma2": {
        "attention.sliding_window": 4096,
        "attention.sliding_window_pattern": 2,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
    },
    "gemma3": {"attention.sliding_window_pattern": 6, "rope.freq_base_swa": 10000.0},
}
_LAYERS_OF_27B = {"gemma2": 46, "gemma3": 62}
_MEAN_POOLING = 1


def build(g: Graph, w: Weights, c: Config, *, architecture: str) -> Outputs:
    c.choice("attention.causal", [True], True)
    return stack(g, w, c, architecture)


def encoder_stack(g: Graph, w: Weights, c: Config, architecture: str) -> Outputs:
    unmasked = {"attention.causal": False, "inferloom.window_spans_both_sides": True}
    return stack(g, w, c.with_defaults({**unmasked, "pooling_type": _MEAN_POOLING}), architecture)


def stack(
    g: Graph, w: Weights, c: Config, architecture: str, encoded: Value | None = None
) -> Outputs:
    """With `encoded`, each layer also attends to those states of an encoder."""
    c = c.with_defaults(_DEFAULTS[architecture])
    is_gemma2 = architecture == "gemma2"
    if is_gemma2 and "rope.freq_base_swa" in c and c.number("rope.scaling.factor", 1) not in (0, 1):
        raise c.unsupported("rope.freq_base_swa", "the windowed layers' own rope cannot be scaled")
    # Some converters leave Gemma 2's cap in a Gemma 3 file, though no engine applies it there.
    soft_cap = (is_gemma2 and c.number("attn_logit_softcapping")) or None
    is_27b = c.integer("block_count") == _LAYERS_OF_27B[architecture]

    def scores(x: Value, layer: Layer) -> dict[str, Any]:
        attention = read_attention(layer)
        # The 27B models scale their scores as if the heads filled the width.
        size = x.width / attention.heads if is_27b else attention.head_size
        return {"scale": c.positive("attention.scale", size**-0.5), "soft_cap": soft_cap}

    def mixer(g: Graph, x: Value, layer: Layer) -> Value:
        h = self_attention(g, x, layer, rope="halves", **scores(x, layer))
        return layer.norm(h, "post_attention_norm")

    def cross(g: Graph, x: Value, layer: Layer) -> Value:
        assert encoded is not None
        h = cross_attention(g, x, encoded, layer, **scores(x, layer))
        return layer.norm(h, "post_cross_attn_norm")

    def feed_forward(g: Graph, x: Value, layer: Layer) -> Value:
        h = gated_feed_forward(g, x, layer, activation="gelu_tanh")
        return layer.norm(h, "post_ffw_norm")

    return decoder(
        g,
        w,
        c,
        mixer=mixer,
        cross=cross if encoded else None,
        feed_forward=feed_forward,
        embedding_scale=w["token_embd"].weight.columns ** 0.5,
        logit_cap=c.number("final_logit_softcapping", 0.0) or None,
    )

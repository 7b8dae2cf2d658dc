"""The encoder-decoder of "Exploring the Limits of Transfer Learning" (Raffel et al., 2020)."""

import math

import attrs
import numpy as np

from inferloom import Attention, Config, Graph, Outputs, Tensor, Value, Weights
from inferloom.arrays import Floats
from inferloom.errors import ModelFileError
from inferloom_layers import (
    Layer,
    gated_feed_forward,
    plain_feed_forward,
    read_attention,
    read_layers,
    with_embedding_settings,
)

_MAX_DISTANCE = 1 << 16


def build_encoder(g: Graph, w: Weights, c: Config) -> Outputs:
    states = stack(g, w["token_embd"], w["enc"], c, c.integer("block_count"))
    outputs = Outputs(context_length=c.integer("context_length", 512), states=states)
    return with_embedding_settings(outputs, c)


def build(g: Graph, w: Weights, c: Config) -> Outputs:
    encoder = build_encoder(g, w, c)
    if "dec.output_norm" not in w and "dec.blk.0.attn_q" not in w:
        return attrs.evolve(encoder, ignorable=(r"output\.weight",))
    layers = c.integer("decoder_block_count", c.integer("block_count"))
    x = stack(g, w["token_embd"], w["dec"], c, layers, encoded=encoder.states)
    if c.flag("inferloom.scale_decoder_outputs", "output" not in w):
        x = x * x.width**-0.5
    return attrs.evolve(
        encoder,
        logits=g.linear(x, w["output" if "output" in w else "token_embd"]),
        decoder_start_token=c.integer("decoder_start_token_id", 0, minimum=0),
        defaults={"temperature": 0.0},
        # The first checkpoints hold this table, though the model never read it.
        ignorable=(r"dec\.blk\.\d+\.cross_attn_rel_b\.weight",),
    )


def stack(
    g: Graph, embeddings: Weights, w: Weights, c: Config, layers: int, encoded: Value | None = None
) -> Value:
    """The encoder, or with `encoded` the decoder."""
    c = c.with_defaults({"attention.layer_norm_rms_epsilon": 1e-6})
    x = g.lookup(g.tokens, embeddings)
    for layer in read_layers(w, c, count=layers):
        # The first layer's table serves them all, except in umT5, where each has its own.
        if layer.index == 0 or "attn_rel_b" in layer.weights:
            bias = relative_bias(layer.weights["attn_rel_b"].weight, c, two_sided=not encoded)
        unscaled = attrs.evolve(read_attention(layer), scale=1.0)
        own = attrs.evolve(
            unscaled, kind="causal" if encoded else "bidirectional", relative_bias=bias
        )
        h = layer.norm(x, "attn_norm")
        x = x + attend(g, h, h, layer.weights, "attn", own)
        if encoded:
            cross = attrs.evolve(unscaled, kind="cross")
            h = layer.norm(x, "cross_attn_norm")
            x = x + attend(g, h, encoded, layer.weights, "cross_attn", cross)
        x = x + feed_forward(g, layer.norm(x, "ffn_norm"), layer)
    return g.rms_norm(x, w["output_norm"], c.number("attention.layer_norm_rms_epsilon"))


def attend(g: Graph, x: Value, memory: Value, w: Weights, name: str, attention: Attention) -> Value:
    q = g.linear(x, w[f"{name}_q"])
    k, v = g.linear(memory, w[f"{name}_k"]), g.linear(memory, w[f"{name}_v"])
    return g.linear(g.attention(q, k, v, attention), w[f"{name}_o"])


def feed_forward(g: Graph, x: Value, layer: Layer) -> Value:
    if "ffn_gate" in layer.weights:
        return gated_feed_forward(g, x, layer, activation="gelu_tanh")
    return plain_feed_forward(g, x, layer, activation="relu")


def relative_bias(table: Tensor, c: Config, *, two_sided: bool) -> Floats:
    """Spread a table `[buckets, heads]` over the distances, up to where the last bucket starts.

    Near keys have a bucket each; farther ones share buckets that widen logarithmically.
    """
    reach = c.integer("inferloom.relative_max_distance", 128)
    buckets = table.row_count // 2 if two_sided else table.row_count
    exact = buckets // 2
    if len(table.shape) != 2 or not 0 < exact < reach <= _MAX_DISTANCE:
        raise ModelFileError(
            f"{table.name} {list(table.shape)} cannot spread its buckets over {reach:,} "
            f"positions (the limit is {_MAX_DISTANCE:,})."
        )
    offsets = np.arange(-reach, reach + 1)
    distances = np.abs(offsets) if two_sided else np.maximum(-offsets, 0)
    # The reference rounds to float32 at each step, which decides the distances on a bucket's edge.
    ratios = np.maximum(distances, exact).astype(np.float32) / exact
    shares = np.log(ratios, dtype=np.float64).astype(np.float32) / math.log(reach / exact)
    far = np.minimum(exact + (shares * (buckets - exact)).astype(int), buckets - 1)
    bucket = np.where(distances < exact, distances, far)
    if two_sided:
        bucket += buckets * (offsets > 0)
    return table.to_numpy()[bucket].T

"""The encoder-decoder of "Exploring the Limits of Transfer Learning" (Raffel et al., 2020)."""

import math

import attrs
import numpy as np

from inferloom import Attention, Config, Graph, Outputs, Tensor, Value, Weights
from inferloom.arrays import Floats
from inferloom.errors import ModelFileError
from inferloom_settings import activation, with_embedding_settings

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
    eps = c.number("attention.layer_norm_rms_epsilon", 1e-6)
    heads = c.integer("attention.head_count")
    head_size = c.integer("attention.key_length", c.integer("embedding_length") // heads)
    cross = Attention(heads=heads, kv_heads=heads, head_size=head_size, kind="cross", scale=1.0)
    own = attrs.evolve(cross, kind="causal" if encoded else "bidirectional")

    x = g.lookup(g.tokens, embeddings)
    for layer in range(layers):
        block = w[f"blk.{layer}"]
        # The first block's table serves them all, except in umT5, where each has its own.
        if layer == 0 or "attn_rel_b" in block:
            bias = relative_bias(block["attn_rel_b"].weight, c, two_sided=not encoded)
            own = attrs.evolve(own, relative_bias=bias)
        h = g.rms_norm(x, block["attn_norm"], eps)
        x = x + attend(g, h, h, block, "attn", own)
        if encoded:
            h = g.rms_norm(x, block["cross_attn_norm"], eps)
            x = x + attend(g, h, encoded, block, "cross_attn", cross)
        x = x + feed_forward(g, g.rms_norm(x, block["ffn_norm"], eps), block, c)
    return g.rms_norm(x, w["output_norm"], eps)


def attend(g: Graph, x: Value, source: Value, w: Weights, name: str, attention: Attention) -> Value:
    q = g.linear(x, w[f"{name}_q"])
    k, v = g.linear(source, w[f"{name}_k"]), g.linear(source, w[f"{name}_v"])
    return g.linear(g.attention(q, k, v, attention), w[f"{name}_o"])


def feed_forward(g: Graph, x: Value, w: Weights, c: Config) -> Value:
    if "ffn_gate" in w:
        h = activation(g, c, "gelu_tanh")(g.linear(x, w["ffn_gate"])) * g.linear(x, w["ffn_up"])
    else:
        h = activation(g, c, "relu")(g.linear(x, w["ffn_up"]))
    return g.linear(h, w["ffn_down"])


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

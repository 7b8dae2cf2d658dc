"""The encoder of "Jina Embeddings 2". Its variants are told apart by their tensors."""

import numpy as np

from inferloom import Config, Graph, Outputs, Value, Weights
from inferloom.arrays import Floats
from inferloom.errors import ModelFileError
from inferloom_layers import Layer, encoder, gated_feed_forward, plain_feed_forward, self_attention


def build(g: Graph, w: Weights, c: Config) -> Outputs:
    is_code_variant = "blk.0.attn_norm_2" in w
    return encoder(
        g,
        w,
        c,
        mixer=code_mixer if is_code_variant else mixer,
        feed_forward=feed_forward,
        norm_names=("attn_norm_2" if is_code_variant else "attn_output_norm", "layer_output_norm"),
        position_table=False,
        needs_pooler=False,  # llama.cpp runs Jina's rerankers without it
    )


def mixer(g: Graph, x: Value, layer: Layer) -> Value:
    c = layer.config
    heads = c.integer("attention.head_count")
    if heads > x.width:
        raise ModelFileError(f"{c.source}: {x.width} values cannot make {heads:,} heads.")
    return self_attention(g, x, layer, rope=None, alibi_slopes=alibi_slopes(heads))


def code_mixer(g: Graph, x: Value, layer: Layer) -> Value:
    """The code variant has two residual sums and norms after attention. This is the first."""
    return layer.norm(x + mixer(g, x, layer), "attn_output_norm")


def feed_forward(g: Graph, x: Value, layer: Layer) -> Value:
    w = layer.weights
    if "ffn_gate" not in w and w["ffn_up"].weight.row_count == w["ffn_down"].weight.columns:
        return plain_feed_forward(g, x, layer, activation="gelu_erf")
    # A fused matrix has its rows as trained, and the code variant's gate came last.
    return gated_feed_forward(g, x, layer, activation="gelu_erf", gate_last="attn_norm_2" in w)


def alibi_slopes(heads: int) -> Floats:
    """Up to a power of two, a geometric series; further heads fall between its first terms."""
    power = 1 << (heads.bit_length() - 1)
    steps = np.concatenate([np.arange(1, power + 1), np.arange(heads - power) + 0.5])
    slopes: Floats = np.exp2(-8 * steps / power).astype(np.float32)
    return slopes

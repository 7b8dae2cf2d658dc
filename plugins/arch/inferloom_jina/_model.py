"""The encoder of "Jina Embeddings 2". Its variants are told apart by their tensors."""

import attrs
import numpy as np

from inferloom import Config, Graph, Outputs, Value, Weights
from inferloom.arrays import Floats
from inferloom.errors import ModelFileError
from inferloom_bert import embed, encoder_outputs, read_attention
from inferloom_settings import activation, project_qkv


def build(g: Graph, w: Weights, c: Config) -> Outputs:
    eps = c.number("attention.layer_norm_epsilon")
    x = g.layer_norm(embed(g, w), w["token_embd_norm"], eps)
    attention = read_attention(c)
    if attention.heads > x.width:
        raise ModelFileError(f"{c.source}: {x.width} values cannot make {attention.heads:,} heads.")
    attention = attrs.evolve(attention, alibi_slopes=alibi_slopes(attention.heads))

    for layer in range(c.integer("block_count")):
        block = w[f"blk.{layer}"]
        q, k, v = project_qkv(g, x, block, attention)
        if "attn_q_norm" in block:
            q = g.layer_norm(q, block["attn_q_norm"], eps)
            k = g.layer_norm(k, block["attn_k_norm"], eps)
        h = g.linear(g.attention(q, k, v, attention), block["attn_output"])
        h = g.layer_norm(x + h, block["attn_output_norm"], eps)
        if "attn_norm_2" in block:  # The code variant adds the layer's input a second time.
            h = g.layer_norm(x + h, block["attn_norm_2"], eps)
        x = g.layer_norm(h + feed_forward(g, h, block, c), block["layer_output_norm"], eps)
    return encoder_outputs(g, x, w, c)


def feed_forward(g: Graph, x: Value, w: Weights, c: Config) -> Value:
    gelu = activation(g, c, "gelu_erf")
    hidden = w["ffn_down"].weight.columns
    if "ffn_gate" in w:
        h = gelu(g.linear(x, w["ffn_gate"])) * g.linear(x, w["ffn_up"])
    elif w["ffn_up"].weight.row_count == hidden:
        h = gelu(g.linear(x, w["ffn_up"]))
    else:
        # A fused matrix has its rows as trained, and the code variant's gate came last.
        first, last = g.split(g.linear(x, w["ffn_up"]), [hidden, hidden])
        h = gelu(last) * first if "attn_norm_2" in w else gelu(first) * last
    return g.linear(h, w["ffn_down"])


def alibi_slopes(heads: int) -> Floats:
    """Up to a power of two, a geometric series; further heads fall between its first terms."""
    power = 1 << (heads.bit_length() - 1)
    steps = np.concatenate([np.arange(1, power + 1), np.arange(heads - power) + 0.5])
    slopes: Floats = np.exp2(-8 * steps / power).astype(np.float32)
    return slopes

"""The decoder of "LLaMA: Open and Efficient Foundation Language Models" (Touvron et al., 2023)."""

import numpy as np

from inferloom import Attention, Config, Graph, Outputs, Rope, Weights


def build(g: Graph, w: Weights, c: Config, *, pairing="adjacent") -> Outputs:
    heads = c.integer("attention.head_count")
    size = c.integer("attention.key_length", c.integer("embedding_length") // heads)
    eps = c.number("attention.layer_norm_rms_epsilon")
    rope = Rope(
        head_size=size,
        pairing=pairing,
        frequencies=c.number("rope.freq_base", 1e4) ** -(np.arange(0, size, 2) / size),
    )
    attention = Attention(
        heads=heads, kv_heads=c.integer("attention.head_count_kv", heads), head_size=size
    )
    x = g.lookup(g.tokens, w["token_embd"])
    for layer in range(c.integer("block_count")):
        b = w[f"blk.{layer}"]
        h = g.rms_norm(x, b["attn_norm"], eps)
        q, k, v = (g.linear(h, b[name]) for name in ("attn_q", "attn_k", "attn_v"))
        x = x + g.linear(
            g.attention(g.rope(q, rope), g.rope(k, rope), v, attention), b["attn_output"]
        )
        h = g.rms_norm(x, b["ffn_norm"], eps)
        x = x + g.linear(
            g.silu(g.linear(h, b["ffn_gate"])) * g.linear(h, b["ffn_up"]), b["ffn_down"]
        )
    x = g.rms_norm(x, w["output_norm"], eps)
    return Outputs(
        context_length=c.integer("context_length"),
        states=x,
        pooling="last",
        logits=g.linear(x, w["output" if "output" in w else "token_embd"]),
    )

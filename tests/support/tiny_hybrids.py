"""A small architecture with any mix of the kinds of memory, to test the engine apart from families.

Each letter of its `layers` is one layer: `f` full attention, `w` a window, `c` a convolution,
`d` the delta rule, `l` latent attention, and `r` full attention that reads the keys and values of
the layer before.
"""

import numpy as np

import inferloom
from inferloom import Attention, Outputs, ops
from support.tiny_models import CHAT_TEMPLATE, RandomTensors, byte_vocabulary

WIDTH, HEADS, HEAD_SIZE = 64, 2, 32


def tiny_hybrid(layers="cdf", *, window=40, context=512, vocabulary=None):
    """`vocabulary` is a tokenizer's GGUF keys."""
    vocabulary = vocabulary or byte_vocabulary(chat_template=CHAT_TEMPLATE)
    tensors, rows = RandomTensors(0), len(vocabulary["tokenizer.ggml.tokens"])
    tensors.add("token_embd.weight", (rows, WIDTH))
    for number, kind in enumerate(layers):
        block = f"blk.{number}"
        tensors.norm(f"{block}.norm", WIDTH)
        for name in {"c": "", "r": "q", "l": "qk"}.get(kind, "qkv"):
            tensors.linear(f"{block}.{name}", WIDTH, WIDTH, gain=1.5)
        if kind == "c":
            tensors.add(f"{block}.taps.weight", (WIDTH, 4), spread=0.5)
        if kind == "d":
            tensors.linear(f"{block}.rate", HEADS, WIDTH)
        tensors.linear(f"{block}.out", WIDTH, WIDTH, gain=2.0)
    tensors.linear("output", rows, WIDTH)
    settings = {"layers": layers, "window": window, "context_length": context}
    return tensors.checkpoint("tiny-hybrid", settings, vocabulary)


def _build(g, w, c):
    x = g.lookup(g.tokens, w["token_embd"])
    rope = ops.Rope(head_size=HEAD_SIZE, frequencies=0.7 ** np.arange(8), pairing="halves")
    for number, kind in enumerate(c.text("layers")):
        block = w[f"blk.{number}"]
        h = g.rms_norm(x, block["norm"], 1e-5)
        if kind in "fwd":
            k, v = g.rope(g.linear(h, block["k"]), rope), g.linear(h, block["v"])
        if kind == "c":
            mixed = g.convolve(h, block["taps"])
        elif kind == "l":
            latent = Attention(heads=HEADS, kv_heads=HEADS, head_size=HEAD_SIZE, is_latent=True)
            mixed = g.attention(g.linear(h, block["q"]), g.linear(h, block["k"]), None, latent)
        elif kind == "d":
            scan = ops.Scan(
                heads=HEADS,
                key_heads=HEADS,
                key_size=HEAD_SIZE,
                value_size=HEAD_SIZE,
                is_delta=True,
            )
            q, rate = g.linear(h, block["q"]), g.sigmoid(g.linear(h, block["rate"]))
            mixed = g.scan(q * 0.1, g.tanh(k) * HEAD_SIZE**-0.5, v, rate * -0.01, rate, scan)
        else:
            window = c.integer("window") if kind == "w" else None
            attention = Attention(heads=HEADS, kv_heads=HEADS, head_size=HEAD_SIZE, window=window)
            mixed = g.attention(g.rope(g.linear(h, block["q"]), rope), k, v, attention)
        x = x + g.linear(mixed, block["out"])
    logits = g.linear(x, w["output"])
    return Outputs(context_length=c.integer("context_length"), logits=logits)


class HybridPlugin:
    @inferloom.hookimpl
    def inferloom_architectures(self):
        return [inferloom.Architecture(name="tiny-hybrid", build=_build)]

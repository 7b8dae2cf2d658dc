"""The encoder-decoder of "Attention Is All You Need" (Vaswani et al., 2017)."""

from functools import partial

import attrs
import numpy as np

from inferloom import Config, Graph, Outputs, Tensor, Value, Weights
from inferloom_layers import (
    cross_attention,
    plain_feed_forward,
    read_layers,
    self_attention,
    with_head,
)

_MAX_SINUSOIDS = 1 << 16


def build(g: Graph, w: Weights, c: Config) -> Outputs:
    length = c.integer("context_length")
    encoded = stack(g, w["token_embd"], w["enc"], c.with_defaults({"attention.causal": False}))
    of_decoder = attrs.evolve(c, prefix=f"{c.prefix}decoder.").with_defaults(
        {key.removeprefix(c.prefix): value for key, value in c.values.items()}
    )
    x = stack(g, w["token_embd"], w["dec"], of_decoder, encoded)
    start = c.integer("decoder_start_token_id", -1, minimum=-1)
    outputs = Outputs(context_length=length, decoder_start_token=None if start < 0 else start)
    if "cls.output" in w:
        return with_head(attrs.evolve(outputs, states=x), w, c, pooling="last")
    logits = g.linear(x, w["output" if "output" in w else "token_embd"])
    if "output_bias" in w:
        logits = logits + w["output_bias"].weight
    return attrs.evolve(outputs, logits=logits, states=encoded, defaults={"temperature": 0.0})


def stack(
    g: Graph, embeddings: Weights, w: Weights, c: Config, encoded: Value | None = None
) -> Value:
    """The encoder, or with `encoded` the decoder. One with a final norm is pre-norm."""
    eps, is_pre_norm = c.number("attention.layer_norm_epsilon"), "output_norm" in w
    x = g.lookup(g.tokens, embeddings) * c.positive("embedding_scale", 1.0)
    table = w["position_embd"].weight if "position_embd" in w else sinusoids(g, c, x.width)
    x = x + g.lookup(g.positions, table)
    if "token_embd_norm" in w:
        x = g.layer_norm(x, w["token_embd_norm"], eps)
    for layer in read_layers(w, c, norm="layer"):
        blocks = {"attn_norm": partial(self_attention, g, layer=layer, rope=None)}
        if encoded is not None:
            blocks["cross_attn_norm"] = partial(cross_attention, g, encoded=encoded, layer=layer)
        blocks["ffn_norm"] = partial(plain_feed_forward, g, layer=layer)
        for norm, block in blocks.items():
            x = x + block(layer.norm(x, norm)) if is_pre_norm else layer.norm(x + block(x), norm)
    return g.layer_norm(x, w["output_norm"], eps) if is_pre_norm else x


def sinusoids(g: Graph, c: Config, width: int) -> Tensor:
    """Sines and then cosines. fairseq's start at position 2, and reach the lowest frequency."""
    length = min(max(c.integer("context_length"), g.context or 0), _MAX_SINUSOIDS)
    if width % 2 or width < 4:
        raise c.wrong("embedding_length", "even, and at least 4")
    pairs = np.arange(width // 2)
    if c.choice("inferloom.sinusoids", {"marian": False, "fairseq": True}):
        rates = np.exp(pairs.astype(np.float32) * np.float32(-np.log(10_000) / (len(pairs) - 1)))
        angles = np.outer(np.arange(2, length + 2, dtype=np.float32), rates)
    else:
        angles = np.outer(np.arange(length), 10_000.0 ** (-pairs / len(pairs)))
    return Tensor.from_array("sinusoids", np.hstack([np.sin(angles), np.cos(angles)]))

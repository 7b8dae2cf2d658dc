"""Self-attention, and the pieces from which to write a variant of it."""

from typing import Any

import attrs

from inferloom import Attention, Config, Graph, Rope, Value
from inferloom_layers._layer import Layer
from inferloom_layers._rope import Pairing, read_rope
from inferloom_layers._window import read_window


def self_attention(
    g: Graph, x: Value, layer: Layer, *, rope: Pairing | Rope | None = "adjacent", **changes: Any
) -> Value:
    """LLaMA's mixer, with norms on the queries and keys if the layer has them.

    `rope` is the pairing with which to apply the model's rope settings, a `Rope` of your own, or
    None for no rotation. `changes` replace fields of the layer's `Attention`.
    """
    attention = attrs.evolve(read_attention(layer), **changes)
    q, k, v = project_qkv(g, x, layer, attention)
    if "attn_q_norm" in layer.weights:
        # The norms cover one head (Qwen3) or the whole row (Jina), as their size shows.
        is_per_head = layer.weights["attn_q_norm"].weight.shape == (attention.head_size,)
        head_size = attention.head_size if is_per_head else None
        q = layer.norm(q, "attn_q_norm", head_size=head_size)
        k = layer.norm(k, "attn_k_norm", head_size=head_size)
    if isinstance(rope, str):
        rope = read_rope(g, layer, attention, rope)
    if rope is not None:
        q, k = g.rope(q, rope), g.rope(k, rope)
    return g.linear(g.attention(q, k, v, attention), layer.weights["attn_output"])


def read_attention(layer: Layer) -> Attention:
    """A layer's heads, mask and window, from GGUF's keys."""
    c = layer.config
    heads = c.integer("attention.head_count")
    return Attention(
        heads=heads,
        kv_heads=c.integer("attention.head_count_kv", heads),
        head_size=c.integer("attention.key_length", c.integer("embedding_length") // heads),
        kind="causal" if is_causal(c) else "bidirectional",
        window=read_window(c, layer.index),
    )


def is_causal(c: Config) -> bool:
    return c.flag("attention.causal", True)


def project_qkv(g: Graph, x: Value, layer: Layer, attention: Attention) -> list[Value]:
    """Make queries, keys and values, from three matrices or from one that holds them all."""
    w = layer.weights
    if "attn_qkv" not in w:
        return [g.linear(x, w[name]) for name in ("attn_q", "attn_k", "attn_v")]
    counts = (attention.heads, attention.kv_heads, attention.kv_heads)
    return g.split(g.linear(x, w["attn_qkv"]), [count * attention.head_size for count in counts])

"""Self-attention, and the pieces from which to write a variant of it."""

from typing import Any

import attrs
import numpy as np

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


def cross_attention(g: Graph, x: Value, encoded: Value, layer: Layer, **changes: Any) -> Value:
    """Attend to an encoder's states. `changes` replace fields of the layer's `Attention`."""
    w = layer.weights
    attention = attrs.evolve(read_attention(layer), kind="cross", window=None, **changes)
    q = g.linear(x, w["cross_attn_q"])
    k, v = g.linear(encoded, w["cross_attn_k"]), g.linear(encoded, w["cross_attn_v"])
    return g.linear(g.attention(q, k, v, attention), w["cross_attn_o"])


def read_attention(layer: Layer) -> Attention:
    """A layer's heads, mask and window, from GGUF's keys."""
    c = layer.config
    heads = count_at(c, "attention.head_count", layer.index)
    usual_size = c.integer("embedding_length") // count_at(c, "attention.head_count", 0)
    head_size = c.integer("attention.key_length", usual_size)
    window = read_window(c, layer.index)
    if window:
        head_size = c.integer("attention.key_length_swa", head_size)
    return Attention(
        heads=heads,
        kv_heads=count_at(c, "attention.head_count_kv", layer.index, heads),
        head_size=head_size,
        kind="causal" if is_causal(c) else "bidirectional",
        window=window,
    )


def count_at(c: Config, key: str, index: int, default: int | None = None, minimum: int = 1) -> int:
    """A setting that is one number, or a list with one for each layer."""
    counts = c.get(key)
    if isinstance(counts, list | np.ndarray):
        if index >= len(counts):
            raise c.wrong(key, "a whole number, or one for each layer")
        c = attrs.evolve(c, values={c.prefix + key: counts[index]})
    return c.integer(key, default, minimum=minimum)


def is_causal(c: Config) -> bool:
    return c.flag("attention.causal", True)


def project_qkv(g: Graph, x: Value, layer: Layer, attention: Attention) -> list[Value]:
    """Make queries, keys and values, from three matrices or from one that holds them all."""
    w = layer.weights
    if "attn_qkv" not in w:
        return [g.linear(x, w[name]) for name in ("attn_q", "attn_k", "attn_v")]
    counts = (attention.heads, attention.kv_heads, attention.kv_heads)
    return g.split(g.linear(x, w["attn_qkv"]), [count * attention.head_size for count in counts])

"""Attention whose result is gated ("Gated Attention for Large Language Models", 2025)."""

from inferloom import Graph, Value
from inferloom_layers._attention import read_attention
from inferloom_layers._layer import Layer
from inferloom_layers._projection import Projection
from inferloom_layers._rope import read_rope


def gated_attention(g: Graph, x: Value, layer: Layer) -> Value:
    """Qwen3.5's attention. For each head, `attn_q` has the query's rows and then the gate's."""
    w, attention = layer.weights, read_attention(layer)
    size = attention.head_size
    rows = [2 * attention.heads * size, attention.kv_heads * size, attention.kv_heads * size]
    if "attn_qkv" in w:
        to_q_and_gate, to_k, to_v = Projection.read(w["attn_qkv"], sum(rows)).split(rows)
    else:
        to_q_and_gate, to_k, to_v = map(Projection.read, (w[f"attn_{n}"] for n in "qkv"), rows)
    to_q, to_gate = to_q_and_gate.split([size, size], groups=attention.heads)
    q, gate, k, v = (project(g, x) for project in (to_q, to_gate, to_k, to_v))

    rope = read_rope(g, layer, attention, "halves")
    q = g.rope(layer.norm(q, "attn_q_norm", head_size=size), rope)
    k = g.rope(layer.norm(k, "attn_k_norm", head_size=size), rope)
    return g.linear(g.attention(q, k, v, attention) * g.sigmoid(gate), w["attn_output"])

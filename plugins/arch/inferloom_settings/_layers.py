"""The parts of a transformer layer that every family names in the same way."""

from collections.abc import Callable
from typing import Any

from inferloom import Attention, Config, Graph, Value, Weights

ACTIVATION_KEY = "inferloom.activation"

_ACTIVATIONS = {
    "gelu": "gelu_erf",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}


def activation_name(c: Config, key: str, default: str) -> str:
    """Turn transformers' name for an activation into the value of `ACTIVATION_KEY`."""
    return c.choice(key, _ACTIVATIONS, default)


def activation(g: Graph, c: Config, default: str) -> Callable[[Value], Value]:
    name = c.choice(ACTIVATION_KEY, list(_ACTIVATIONS.values()), default)
    function: Callable[[Value], Value] = getattr(g, name)
    return function


def geometry(c: Config) -> dict[str, Any]:
    """GGUF's size keys, from transformers' usual names."""
    return {
        "context_length": c.integer("max_position_embeddings"),
        "embedding_length": c.integer("hidden_size"),
        "feed_forward_length": c.integer("intermediate_size"),
        "block_count": c.integer("num_hidden_layers"),
        "attention.head_count": c.integer("num_attention_heads"),
    }


def project_qkv(g: Graph, x: Value, w: Weights, attention: Attention) -> list[Value]:
    """Make queries, keys and values, from three matrices or from one that holds them all."""
    if "attn_qkv" not in w:
        return [g.linear(x, w[name]) for name in ("attn_q", "attn_k", "attn_v")]
    counts = (attention.heads, attention.kv_heads, attention.kv_heads)
    return g.split(g.linear(x, w["attn_qkv"]), [count * attention.head_size for count in counts])

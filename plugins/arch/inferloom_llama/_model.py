"""The decoder of "LLaMA: Open and Efficient Foundation Language Models" (Touvron et al., 2023)."""

import attrs

from inferloom import Attention, Config, Graph, Outputs, Rope, Value, Weights
from inferloom_llama._rope import Pairing, read_rope
from inferloom_settings import numbers, project_qkv, unsupported, with_embedding_settings


@attrs.frozen(kw_only=True)
class Scales:
    """Factors that some descendants put on the embeddings, each residual branch and the logits."""

    embedding: float = 1.0
    residual: float = 1.0
    logits: float = 1.0


_UNSCALED = Scales()


def build(
    g: Graph, w: Weights, c: Config, *, pairing: Pairing = "adjacent", scales: Scales = _UNSCALED
) -> Outputs:
    if c.integer("expert_count", 0, minimum=0):
        raise unsupported(c, "expert_count", "mixtures of experts are not implemented")
    eps = c.number("attention.layer_norm_rms_epsilon")
    attention = read_attention(c)
    rope = read_rope(g, w, c, attention.head_size, pairing)
    windowed = numbers(c, "inferloom.window_layers") if "inferloom.window_layers" in c else None

    x = g.lookup(g.tokens, w["token_embd"]) * scales.embedding
    for layer in range(c.integer("block_count")):
        block = w[f"blk.{layer}"]
        window = attention.window if windowed is None or layer in windowed else None
        h = g.rms_norm(x, block["attn_norm"], eps)
        h = self_attention(g, h, block, attrs.evolve(attention, window=window), rope, eps)
        x = x + h * scales.residual
        h = g.rms_norm(x, block["ffn_norm"], eps)
        x = x + feed_forward(g, h, block) * scales.residual
    states = g.rms_norm(x, w["output_norm"], eps)

    logits = None
    if attention.kind == "causal" and c.flag("inferloom.has_head", True):
        # Scaling the states instead of the logits saves a pass over the vocabulary.
        logits = g.linear(states * scales.logits, w["output" if "output" in w else "token_embd"])
    outputs = Outputs(
        context_length=c.integer("context_length"),
        logits=logits,
        states=states,
        pooling="last",
        ignorable=() if logits else (r"output\.weight",),
    )
    return with_embedding_settings(outputs, c)


def self_attention(
    g: Graph, x: Value, w: Weights, attention: Attention, rope: Rope, eps: float
) -> Value:
    q, k, v = project_qkv(g, x, w, attention)
    if "attn_q_norm" in w:
        q = g.rms_norm(q, w["attn_q_norm"], eps, head_size=attention.head_size)
        k = g.rms_norm(k, w["attn_k_norm"], eps, head_size=attention.head_size)
    return g.linear(g.attention(g.rope(q, rope), g.rope(k, rope), v, attention), w["attn_output"])


def feed_forward(g: Graph, x: Value, w: Weights) -> Value:
    if "ffn_gate" in w:
        gate, up = g.linear(x, w["ffn_gate"]), g.linear(x, w["ffn_up"])
    else:
        gate, up = g.split(g.linear(x, w["ffn_up"]), [w["ffn_down"].weight.columns] * 2)
    return g.linear(g.silu(gate) * up, w["ffn_down"])


def read_attention(c: Config) -> Attention:
    heads = c.integer("attention.head_count")
    return Attention(
        heads=heads,
        kv_heads=c.integer("attention.head_count_kv", heads),
        head_size=c.integer("attention.key_length", c.integer("embedding_length") // heads),
        kind="causal" if c.flag("attention.causal", True) else "bidirectional",
        window=c.integer("attention.sliding_window", 0, minimum=0) or None,
    )

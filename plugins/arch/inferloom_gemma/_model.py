"""The decoder of the Gemma 2 and Gemma 3 reports (Gemma Team, 2024 and 2025)."""

import attrs

from inferloom import Config, Graph, Outputs, Rope, Value, Weights
from inferloom_llama import read_attention, read_rope, rope_frequencies, self_attention
from inferloom_settings import numbers, positive, with_embedding_settings


@attrs.frozen(kw_only=True)
class Generation:
    """What a generation's files leave unsaid."""

    name: str
    period: int
    """One layer in this many sees past the window."""

    layers_of_27b: int
    window: int
    score_cap: float
    logit_cap: float
    """For these three, 0 stands for none."""

    local_rope_base: float | None
    """Where layers with a window have a rope of their own, which is never stretched."""


GEMMA2 = Generation(
    name="gemma2",
    period=2,
    layers_of_27b=46,
    window=4096,
    score_cap=50.0,
    logit_cap=30.0,
    local_rope_base=None,
)
GEMMA3 = Generation(
    name="gemma3",
    period=6,
    layers_of_27b=62,
    window=0,
    score_cap=0.0,
    logit_cap=0.0,
    local_rope_base=10000.0,
)


def build(g: Graph, w: Weights, c: Config, *, generation: Generation) -> Outputs:
    c.choice("attention.causal", [True], True)
    eps = c.number("attention.layer_norm_rms_epsilon")
    layers = c.integer("block_count")
    x = g.lookup(g.tokens, w["token_embd"])
    x = x * x.width**0.5

    local = read_attention(c)
    # The 27B models scale their scores as if the heads filled the width.
    size = x.width / local.heads if layers == generation.layers_of_27b else local.head_size
    local = attrs.evolve(
        local,
        scale=positive(c, "attention.scale", size**-0.5),
        soft_cap=c.number("attn_logit_softcapping", generation.score_cap) or None,
        window=c.integer("attention.sliding_window", generation.window, minimum=0) or None,
    )
    rope = read_rope(g, w, c, local.head_size, "halves")
    local_rope = _local_rope(c, rope, generation)

    for layer in range(layers):
        block = w[f"blk.{layer}"]
        h = g.rms_norm(x, block["attn_norm"], eps)
        if local.window and _has_window(c, layer, generation):
            h = self_attention(g, h, block, local, local_rope, eps)
        else:
            h = self_attention(g, h, block, attrs.evolve(local, window=None), rope, eps)
        x = x + g.rms_norm(h, block["post_attention_norm"], eps)
        h = feed_forward(g, g.rms_norm(x, block["ffn_norm"], eps), block)
        x = x + g.rms_norm(h, block["post_ffw_norm"], eps)
    states = g.rms_norm(x, w["output_norm"], eps)

    logits = None
    if c.flag("inferloom.has_head", True):
        logits = g.linear(states, w["output" if "output" in w else "token_embd"])
        if limit := c.number("final_logit_softcapping", generation.logit_cap):
            logits = g.tanh(logits * (1 / limit)) * limit
    length = c.integer("context_length")
    outputs = Outputs(context_length=length, logits=logits, states=states, pooling="last")
    return with_embedding_settings(outputs, c)


def feed_forward(g: Graph, x: Value, w: Weights) -> Value:
    gate = g.gelu_tanh(g.linear(x, w["ffn_gate"]))
    return g.linear(gate * g.linear(x, w["ffn_up"]), w["ffn_down"])


def _has_window(c: Config, layer: int, generation: Generation) -> bool:
    """The pattern is a period, or a truth value for each layer."""
    key = "attention.sliding_window_pattern"
    if isinstance(c.get(key, 0), int):
        return (layer + 1) % c.integer(key, generation.period) != 0
    pattern = numbers(c, key)
    return bool(pattern[layer % len(pattern)])


def _local_rope(c: Config, rope: Rope, generation: Generation) -> Rope:
    if generation.local_rope_base is None:
        return rope
    base = positive(c, "rope.freq_base_swa", generation.local_rope_base)
    return attrs.evolve(rope, frequencies=rope_frequencies(c, base, rope.head_size), magnitude=1.0)

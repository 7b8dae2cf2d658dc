"""The text model of Gemma 4: Gemma 3's block, with additions that each size has some of."""

import math
from collections.abc import Iterator, Sequence

import attrs
import numpy as np

from inferloom import Attention, Config, Graph, Outputs, Tensor, Value, Weights
from inferloom_layers import (
    Layer,
    decoder_outputs,
    expert_feed_forward,
    gated_feed_forward,
    project_qkv,
    read_attention,
    read_layers,
    read_rope,
)

_EPSILON_KEY = "attention.layer_norm_rms_epsilon"
_SHARING_KEY = "attention.shared_kv_layers"
_PER_LAYER_KEY = "embedding_length_per_layer_input"

_KeysAndValues = dict[int | None, tuple[Value, Value]]
"""Those of the latest layer that makes its own, for each window."""


def build(g: Graph, w: Weights, c: Config) -> Outputs:
    c.choice("attention.causal", [True], True)
    count, sharing = c.integer("block_count"), c.integer(_SHARING_KEY, 0, minimum=0)
    if sharing >= count:
        raise c.wrong(_SHARING_KEY, f"below the number of layers, {count}")
    storing = count - sharing

    x = g.lookup(g.tokens, w["token_embd"])
    x *= math.sqrt(x.width)
    inputs = _per_layer_inputs(g, x, w, c, [storing, sharing] if sharing else [count])
    stored: _KeysAndValues = {}
    for layer in read_layers(w, c):
        h = _attention(g, layer.norm(x, "attn_norm"), layer, stored, layer.index < storing)
        x = x + layer.norm(h, "post_attention_norm")
        x = x + layer.norm(_feed_forward(g, x, layer), "post_ffw_norm")
        if c.integer(_PER_LAYER_KEY, 0, minimum=0):
            h = g.gelu_tanh(g.linear(x, layer.weights["inp_gate"])) * next(inputs)
            x = x + layer.norm(g.linear(h, layer.weights["proj"]), "post_norm")
        if "layer_output_scale" in layer.weights:
            x = x * layer.weights["layer_output_scale"].weight

    states = g.rms_norm(x, w["output_norm"], c.number(_EPSILON_KEY))
    cap = c.number("final_logit_softcapping", 0.0) or None
    outputs = decoder_outputs(g, states, w, c, logit_cap=cap)
    unread = (rf"blk\.{index}\.attn_(k|v|k_norm)\.\w+" for index in range(storing, count))
    return attrs.evolve(outputs, ignorable=(*outputs.ignorable, *unread))


def _attention(g: Graph, x: Value, layer: Layer, stored: _KeysAndValues, stores: bool) -> Value:
    attention = attrs.evolve(read_attention(layer), scale=1.0)
    size, rope = attention.head_size, read_rope(g, layer, attention, "halves")
    if stores:
        q, k, v = _project(g, x, layer, attention)
        k = g.rope(layer.norm(k, "attn_k_norm", head_size=size), rope)
        ones = Tensor.from_array(v.origin, np.ones(size))
        v = g.rms_norm(v, ones, layer.config.number(_EPSILON_KEY), head_size=size)
        stored[attention.window] = k, v
    elif attention.window not in stored:
        raise layer.config.wrong(_SHARING_KEY, "low enough that each kind of layer has a cache")
    elif "attn_qkv" in layer.weights:
        q = project_qkv(g, x, layer, attention)[0]
    else:
        q = g.linear(x, layer.weights["attn_q"])
    q = g.rope(layer.norm(q, "attn_q_norm", head_size=size), rope)
    mixed = g.attention(q, *stored[attention.window], attention)
    return g.linear(mixed, layer.weights["attn_output"])


def _project(g: Graph, x: Value, layer: Layer, attention: Attention) -> list[Value]:
    """A full layer without `attn_v` takes its keys as values, before their norm and rope."""
    w = layer.weights
    if attention.window or "attn_v" in w or "attn_qkv" in w:
        return project_qkv(g, x, layer, attention)
    q, k = g.linear(x, w["attn_q"]), g.linear(x, w["attn_k"])
    return [q, k, k]


def _feed_forward(g: Graph, x: Value, layer: Layer) -> Value:
    """In a mixture, the dense block, the router and the experts each have a norm of their own."""
    dense = gated_feed_forward(g, layer.norm(x, "ffn_norm"), layer, activation="gelu_tanh")
    if not layer.config.integer("expert_count", 0, minimum=0):
        return dense
    router = layer.weights["ffn_gate_inp"]
    # Unlike any other matrix's, this `scale` has a value for each input.
    gains = _scaled(router["scale"].weight, x.width**-0.5)
    logits = g.linear(g.rms_norm(x, gains, layer.config.number(_EPSILON_KEY)), router.weight)
    h = layer.norm(x, "pre_ffw_norm_2")
    routed = expert_feed_forward(g, h, layer, activation="gelu_tanh", logits=logits)
    return layer.norm(dense, "post_ffw_norm_1") + layer.norm(routed, "post_ffw_norm_2")


def _per_layer_inputs(
    g: Graph, embedded: Value, w: Weights, c: Config, runs: Sequence[int]
) -> Iterator[Value]:
    """For each layer, (norm(projection / √width) + row of the table * √size) / √2.

    Each run of layers has its own product, so that a prompt which skips a run skips that too.
    """
    size = c.integer(_PER_LAYER_KEY)
    projection = w["per_layer_model_proj"].weight
    if len(projection.shape) != 2 or projection.row_count != size * sum(runs):
        raise c.wrong(_PER_LAYER_KEY, f"a layer's share of the rows of {projection.name}")
    gains = _scaled(w["per_layer_proj_norm"].weight, math.sqrt(0.5))
    eps = c.number(_EPSILON_KEY) * embedded.width  # which stands for the division before the norm
    rows = g.lookup(g.tokens, w["per_layer_token_embd"])
    first = 0
    for part in g.split(rows, [size * count for count in runs]):
        projected = g.linear(embedded, projection.slice_rows(first, first + part.width))
        both = g.rms_norm(projected, gains, eps, head_size=size) + part * math.sqrt(size / 2)
        yield from g.split(both, [size] * (part.width // size))
        first += part.width


def _scaled(vector: Tensor, factor: float) -> Tensor:
    return Tensor.from_array(vector.name, vector.to_numpy() * factor)

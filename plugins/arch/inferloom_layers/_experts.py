"""The feed-forward of a mixture of experts (Shazeer et al., 2017), from GGUF's keys and tensors."""

from typing import Any, Literal

import attrs

from inferloom import Checkpoint, Config, Graph, Route, Tensor, Value, Weights
from inferloom_layers._feed_forward import Activation, Gating, gated_feed_forward, read_gating
from inferloom_layers._layer import Layer
from inferloom_layers._stacks import split_gate_and_up

DENSE_LAYERS_KEY = "inferloom.dense_layers"

_SCORES: dict[int, Literal["softmax", "sigmoid"]] = {1: "softmax", 2: "sigmoid"}


def expert_feed_forward(
    g: Graph,
    x: Value,
    layer: Layer,
    *,
    activation: Activation | Gating = "silu",
    logits: Value | None = None,
    **defaults: Any,
) -> Value:
    """The weighted sum of the chosen experts, plus the shared expert if the layer has one.

    `logits` are the router's, where it reads something other than `x`. `defaults` are fields of
    the `Route`, for the family's ways that its files do not state. In a dense layer or a dense
    model, this is `gated_feed_forward`.
    """
    w, c = layer.weights, layer.config
    if _is_dense(layer):
        return gated_feed_forward(g, x, layer, activation=activation)
    gating = read_gating(g, c, activation)
    route = _read_route(layer, defaults)

    routing = g.route(logits or g.linear(x, w["ffn_gate_inp"]), route)
    gate, up = [g.expert_linear(x, stack, routing) for stack in _gate_and_up(layer)]
    result = g.expert_linear(gating(gate, up), w["ffn_down_exps"], routing, summed=True)
    if not _has_shared_expert(layer):
        return result
    gate, up = g.linear(x, w["ffn_gate_shexp"]), g.linear(x, w["ffn_up_shexp"])
    shared = g.linear(gating(gate, up), w["ffn_down_shexp"])
    if "ffn_gate_inp_shexp" in w:
        shared *= g.repeat(g.sigmoid(g.linear(x, w["ffn_gate_inp_shexp"])), shared.width)
    return result + shared


def _is_dense(layer: Layer) -> bool:
    c = layer.config
    if not c.integer("expert_count", 0, minimum=0):
        return "ffn_gate_inp" not in layer.weights  # with a router, it is the count that is wrong
    if DENSE_LAYERS_KEY in c:
        return layer.index in c.numbers(DENSE_LAYERS_KEY)
    return layer.index < c.integer("leading_dense_block_count", 0, minimum=0)


def _has_shared_expert(layer: Layer) -> bool:
    keys = ("expert_shared_count", "expert_shared_feed_forward_length")
    return "ffn_down_shexp" in layer.weights or any(
        layer.config.integer(key, 0, minimum=0) for key in keys
    )


def _read_route(layer: Layer, defaults: dict[str, Any]) -> Route:
    """As in llama.cpp, a 0 for the scores, the groups or the scale stands for the usual value."""
    w, c = layer.weights, layer.config
    experts, used = read_expert_counts(c, "expert_count", "expert_used_count")
    usual = Route(used=used, **defaults)
    scores = c.choice("expert_gating_func", {**_SCORES, 0: usual.scores}, 0)
    router, bias = w["ffn_gate_inp"].weight, w["exp_probs_b"].bias
    if router.row_count != experts:
        raise c.wrong("expert_count", f"the {router.row_count} that {router.name} chooses among")
    return attrs.evolve(
        usual,
        scores=scores,
        bias=usual.bias if bias is None else bias.to_numpy(),
        groups=c.integer("expert_group_count", 0, minimum=0) or usual.groups,
        groups_used=c.integer("expert_group_used_count", 0, minimum=0) or usual.groups_used,
        normalize=c.flag("expert_weights_norm", usual.normalize),
        scale=c.number("expert_weights_scale", 0.0) or usual.scale,
    )


def read_expert_counts(c: Config, count_key: str, used_key: str) -> tuple[int, int]:
    """How many experts a layer has, and how many of them a token uses."""
    experts, used = c.integer(count_key), c.integer(used_key)
    if used > experts:
        raise c.wrong(used_key, f"at most {c.prefix + count_key!r}, which is {experts}")
    return experts, used


def _gate_and_up(layer: Layer) -> list[Weights]:
    """A fused stack is split by rows: its products could only be split expert by expert."""
    w = layer.weights
    if "ffn_gate_up_exps" in w:
        fused = w["ffn_gate_up_exps"]
        parts: dict[str, Tensor] = {}
        for tensor in (fused.weight, fused.bias, fused.scale):
            parts |= split_gate_and_up(tensor) if tensor else {}
        views = Checkpoint(source=layer.config.source, metadata={}, tensors=parts)
        w = Weights(views)[fused.weight.name.partition(".ffn_gate_up_exps")[0]]
    return [w["ffn_gate_exps"], w["ffn_up_exps"]]

"""Dense feed-forward blocks, and the setting that names their activation."""

from collections.abc import Callable
from typing import Literal, TypeAlias, get_args

from inferloom import Config, Graph, Value
from inferloom_layers._layer import Layer

Activation: TypeAlias = Literal["gelu_erf", "gelu_tanh", "relu", "silu"]
Gating: TypeAlias = Callable[[Value, Value], Value]
"""Makes the down matrix's input from the products of the gate and the up matrix."""

_ACTIVATION_KEY = "inferloom.activation"
_TRANSFORMERS_NAMES = {
    "gelu": "gelu_erf",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}


def gated_feed_forward(
    g: Graph,
    x: Value,
    layer: Layer,
    *,
    activation: Activation | Gating = "silu",
    gate_last: bool = False,
) -> Value:
    """`down(activation(gate(x)) * up(x))`. An activation that the file names wins over a name.

    Without `ffn_gate`, `ffn_up` holds both matrices: the gate's rows first, unless `gate_last`.
    """
    w = layer.weights
    if "ffn_gate" in w:
        gate, up = g.linear(x, w["ffn_gate"]), g.linear(x, w["ffn_up"])
    else:
        first, last = g.split(g.linear(x, w["ffn_up"]), [w["ffn_down"].weight.columns] * 2)
        gate, up = (last, first) if gate_last else (first, last)
    return g.linear(read_gating(g, layer.config, activation)(gate, up), w["ffn_down"])


def plain_feed_forward(
    g: Graph, x: Value, layer: Layer, *, activation: Activation = "gelu_erf"
) -> Value:
    """`down(activation(up(x)))`. An activation that the file names wins."""
    activate = _read_activation(g, layer.config, activation)
    return g.linear(activate(g.linear(x, layer.weights["ffn_up"])), layer.weights["ffn_down"])


def translate_activation(c: Config, key: str, default: str) -> dict[str, str]:
    """The setting for the activation that `config.json` names under `key`."""
    return {_ACTIVATION_KEY: c.choice(key, _TRANSFORMERS_NAMES, default)}


def read_gating(g: Graph, c: Config, activation: Activation | Gating) -> Gating:
    if callable(activation):
        return activation
    activate = _read_activation(g, c, activation)
    return lambda gate, up: activate(gate) * up


def _read_activation(g: Graph, c: Config, default: Activation) -> Callable[[Value], Value]:
    name = c.choice(_ACTIVATION_KEY, get_args(Activation), default)
    function: Callable[[Value], Value] = getattr(g, name)
    return function

"""The ops that treat each row on its own, matrices aside."""

from functools import partial
from typing import Any, Literal

import numpy as np
from numpy.testing import assert_array_equal

from inferloom import ops
from inferloom._checkpoint.checkpoint import Checkpoint
from inferloom._checkpoint.weights import Weights
from inferloom._graph.builder import Graph
from inferloom._graph.planning import DECODER
from inferloom.arrays import Floats
from inferloom.tensor import Tensor
from inferloom.testing._driver import Driver
from inferloom.testing._trial import FLOAT32, INPUT_ROWS, Check, Needing, Trial, as_logits, given

_BASE_ACTIVATIONS = ("silu", "relu", "tanh", "gelu_erf", "gelu_tanh")


def layer(weight: Tensor, bias: Floats | None, scale: Floats | None = None) -> Weights:
    """A weight with its bias and its scale, as a graph takes them."""
    tensors = {"weight": weight}
    for name, values in (("bias", bias), ("scale", scale)):
        if values is not None:
            tensors[name] = Tensor.from_array(name, values)
    return Weights(Checkpoint(source="the conformance suite", metadata={}, tensors=tensors))


def norm_weights(trial: Trial, size: int, *, biased: bool) -> Weights:
    gains = Tensor.from_array("norm", 1 + trial.normal(size, scale=0.2))
    return layer(gains, trial.normal(size, scale=0.2) if biased else None)


def _inputs(trial: Trial) -> None:
    g = Graph()
    tables = [Tensor.from_array("table", trial.normal(INPUT_ROWS, 5)) for _ in range(3)]
    trial.compare_rows(g.concatenate(*map(g.lookup, (g.tokens, g.positions, g.segments), tables)))


def _norm(trial: Trial, *, kind: str, width: int, size: int, biased: bool) -> None:
    g = Graph()
    rows = trial.normal(INPUT_ROWS, width) + 0.5
    rows[::5] *= 1e-3  # where the epsilon counts
    rows[1::5] *= 1e6
    rows[2::25] = 0
    normalise = g.rms_norm if kind == "rms" else g.layer_norm
    weights = norm_weights(trial, size, biased=biased)
    trial.compare_rows(normalise(given(g, rows), weights, 1e-5, head_size=size))


def _layer_norm_far_from_zero(trial: Trial) -> None:
    """The mean of squares less the squared mean loses the variance here."""
    g = Graph()
    x = trial.random_input(g, 96) + 300
    trial.compare_rows(g.layer_norm(x, norm_weights(trial, 96, biased=True), 1e-12), 20 * FLOAT32)


def _activation(trial: Trial, *, kind: str) -> None:
    g = Graph()
    rows = trial.normal(INPUT_ROWS, 67, scale=2)
    rows[::3, :6] = [0, -0.0, 1e-30, -15, -200, -1e5]  # `exp` overflows on the way
    rows[::7, 6:9] = [15, 200, 1e5]
    trial.compare_rows(getattr(g, kind)(given(g, rows)))


def _exp(trial: Trial) -> None:
    g = Graph()
    rows = trial.normal(INPUT_ROWS, 67, scale=3)
    rows[::3, :3] = [0, -200, -1e5]
    trial.compare_rows(g.exp(given(g, rows)))


def _arithmetic(trial: Trial) -> None:
    g = Graph()
    x, y = trial.random_input(g, 67), trial.random_input(g, 67)
    constants = (x * trial.normal(67), y + trial.normal(67), x * 0.3 + 2)
    trial.compare_rows(g.concatenate(x + y, x * y, x + x, y * y, *constants))


def _clamp(trial: Trial) -> None:
    g = Graph()
    x = trial.random_input(g, 67)
    trial.compare_rows(g.concatenate(g.clamp(x, -0.5, 0.7), g.clamp(x, high=0.2), g.clamp(x, 0.1)))


def _clamp_keeps_nan(trial: Trial) -> None:
    g = Graph()
    x = given(g, np.array([[np.nan, np.inf, -np.inf]], np.float32))
    with trial.drive(g, as_logits(g.clamp(x, -1, 2))) as driver:
        assert_array_equal(driver.values(DECODER, {"only": [0]}), [[np.nan, 2, -1]])


def _repeat(trial: Trial) -> None:
    g = Graph()
    one, heads = g.split(trial.random_input(g, 6), [1, 5])
    x = trial.random_input(g, 65)
    trial.compare_rows(g.concatenate(x * g.repeat(one, 65), g.repeat(heads, 13), g.repeat(x, 1)))


def _slices(trial: Trial) -> None:
    g = Graph()
    first, second, third = g.split(trial.random_input(g, 75), [1, 37, 37])
    inner = g.split(second * third, [30, 7])[1]
    trial.compare_rows(g.concatenate(third, inner, first, g.tanh(second), first))


def _joined_heads(trial: Trial) -> None:
    g = Graph()
    first, second, third = g.split(trial.random_input(g, 5 * 45), [5 * 1, 5 * 37, 5 * 7])
    trial.compare_rows(g.concatenate(second, g.tanh(first), third, second, heads=5))


def _slice_as_output(trial: Trial) -> None:
    g = Graph()
    trial.compare_rows(g.split(trial.random_input(g, 40), [3, 30, 7])[1])


def _rope(
    trial: Trial, *, pairing: Literal["adjacent", "halves"], pairs: int, magnitude: float
) -> None:
    g = Graph()
    frequencies = (10_000.0 ** -np.linspace(0, 1, pairs, endpoint=False)).astype(np.float32)
    rope = ops.Rope(head_size=20, frequencies=frequencies, pairing=pairing, magnitude=magnitude)
    # The lookup comes last because a plan drops rows, and their positions, after it.
    rotated = g.rope(trial.random_input(g, 60), rope) + trial.random_input(g, 60, scale=0.01)
    steps = [{"near": trial.tokens(count), "far": trial.tokens(3)} for count in (1, 40, 2)]

    def script(driver: Driver) -> list[Floats]:
        driver.lengths["far"] = 120_000
        return [driver.values(DECODER, step) for step in steps]

    trial.compare(g, as_logits(rotated), script, FLOAT32)


def _custom_op(trial: Trial) -> None:
    g = Graph()
    power = ops.Op(name="conformance_power", compute=lambda x, exponent: np.abs(x) ** exponent)
    x = g.split(g.tanh(trial.random_input(g, 40)), [3, 37])[1]
    trial.compare_rows(g.apply(power, x, exponent=1.5) + x)


def _custom_op_with_several_outputs(trial: Trial) -> None:
    def compute(x: Floats, y: Floats) -> tuple[Any, Any]:
        return np.sort(x, axis=1)[:, ::-2], x.max(axis=1, keepdims=True) * y

    g = Graph()
    op = ops.Op(name="conformance_pair", compute=compute, width=lambda x, y: (x // 2, y))
    first, second = g.apply(op, trial.random_input(g, 22), trial.random_input(g, 5))
    trial.compare_rows(g.concatenate(g.silu(second), first))


CHECKS: dict[str, Check] = {
    "op/inputs": _inputs,
    **{
        f"op/{kind}_norm/{name}": partial(_norm, kind=kind, width=width, size=size, biased=biased)
        for kind in ("rms", "layer")
        for name, width, size, biased in (
            ("row", 67, 67, False),
            ("wide_row_with_bias", 1100, 1100, True),
            ("heads", 60, 20, kind == "layer"),
        )
    },
    "op/layer_norm/far_from_zero": _layer_norm_far_from_zero,
    **{f"op/{kind}": partial(_activation, kind=kind) for kind in _BASE_ACTIVATIONS},
    "op/sigmoid": Needing("sigmoid", partial(_activation, kind="sigmoid")),
    "op/softplus": Needing("softplus", partial(_activation, kind="softplus")),
    "op/exp": Needing("exp", _exp),
    "op/arithmetic": _arithmetic,
    "op/clamp": Needing("clamp", _clamp),
    "op/clamp/nan": Needing("clamp", _clamp_keeps_nan),
    "op/repeat": Needing("repeat", _repeat),
    "op/slices": _slices,
    "op/joined_heads": Needing("joined_heads", _joined_heads),
    "op/slice_as_output": _slice_as_output,
    "op/rope/adjacent": partial(_rope, pairing="adjacent", pairs=10, magnitude=1.0),
    "op/rope/halves": partial(_rope, pairing="halves", pairs=10, magnitude=1.0),
    "op/rope/partial_adjacent": partial(_rope, pairing="adjacent", pairs=3, magnitude=1.2),
    "op/rope/partial_halves": partial(_rope, pairing="halves", pairs=7, magnitude=0.8),
    "op/custom": _custom_op,
    "op/custom/several_outputs": _custom_op_with_several_outputs,
}

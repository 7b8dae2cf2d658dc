"""Pooling, the layers after it, and prompts: from GGUF's keys and tensors to `Outputs`."""

import functools
import itertools
import math
import typing
from collections.abc import Callable

import attrs
import numpy as np

from inferloom import Config, Outputs, Pooling, SentenceSettings, Weights
from inferloom.arrays import Floats
from inferloom.errors import ModelFileError
from inferloom_layers._projection import expect_shape

Step = Callable[[Floats], Floats]

POOLING_TYPES: dict[int, Pooling] = {1: "mean", 2: "cls", 3: "last"}
RANK_POOLING = 4
STEPS_KEY = "inferloom.pooled_steps"
"""What follows the pooling: "dense ACTIVATION", with " residual" or not, "norm" or "normalize"."""

_NORM_EPSILON = 1e-5
_erf = np.vectorize(math.erf, otypes=[np.float32])
ACTIVATIONS: dict[str, Step] = {
    "identity": lambda x: x,
    "tanh": np.tanh,
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
    "silu": lambda x: x * np.exp(-np.logaddexp(0, -x)),
    "gelu": lambda x: x * (1 + _erf(x * 0.5**0.5)) / 2,
}


def step_name(index: int) -> str:
    """llama.cpp names them after their folders, which follow the transformer and the pooling."""
    return f"dense_{index + 2}"


def with_embedding_settings(outputs: Outputs, w: Weights, c: Config) -> Outputs:
    """Replace an architecture's own pooling, normalisation and length by those of the file."""
    poolings = typing.get_args(Pooling)
    pooling_type = c.choice("pooling_type", [0, *POOLING_TYPES, RANK_POOLING], 0)
    pooling = POOLING_TYPES.get(pooling_type, outputs.pooling)
    length = c.integer("inferloom.max_length", outputs.context_length)
    outputs = attrs.evolve(
        outputs,
        pooling=c.choice("inferloom.pooling", poolings, pooling),
        normalize=c.flag("inferloom.normalize", outputs.normalize),
        context_length=min(length, outputs.context_length),
    )
    if outputs.states is None:
        return outputs
    more = c.texts("inferloom.more_pooling")
    names, prompts = c.texts("inferloom.prompt_names"), c.texts("inferloom.prompts")
    if not set(more) <= set(poolings):
        raise c.wrong("inferloom.more_pooling", f"some of {', '.join(poolings)}")
    if len(names) != len(prompts):
        raise c.wrong("inferloom.prompts", "a prompt for each name")
    settings = SentenceSettings(
        more_pooling=typing.cast("tuple[Pooling, ...]", tuple(more)),
        project=read_projection(w, c, outputs.states.width * (1 + len(more)))[0],
        prompts=dict(zip(names, prompts, strict=True)),
        default_prompt=c.text("inferloom.default_prompt", ""),
        pools_prompt=c.flag("inferloom.pools_prompt", True),
        dimensions=c.integer("inferloom.dimensions", 0, minimum=0) or None,
    )
    return attrs.evolve(outputs, sentences=settings)


def read_projection(w: Weights, c: Config, width: int) -> tuple[Step | None, int]:
    """The steps as one function of a vector, or of rows of them, and the width of its result."""
    stored = itertools.takewhile(w.__contains__, map(step_name, itertools.count()))
    steps: list[Step] = []
    for index, kind in enumerate(c.texts(STEPS_KEY) or ["dense identity" for _ in stored]):
        own = w[step_name(index)]
        match kind.split():
            case ["normalize"]:
                steps.append(_normalized)
            case ["norm"]:
                steps.append(_layer_norm(own, width))
            case ["dense", name] | ["dense", name, "residual"] if name in ACTIVATIONS:
                steps.append(_dense(own, width, ACTIVATIONS[name], kind.endswith("residual")))
                width = own.weight.row_count
            case _:
                raise ModelFileError(f"{c.source} has the unknown step {kind!r:.80} after pooling.")

    def project(x: Floats) -> Floats:
        return functools.reduce(lambda x, step: step(x), steps, x)

    return project if steps else None, width


def _normalized(x: Floats) -> Floats:
    unit: Floats = x / np.maximum(np.linalg.norm(x, axis=-1, keepdims=True), 1e-12)
    return unit


def _layer_norm(w: Weights, width: int) -> Step:
    gains = expect_shape(w.weight, width).to_numpy()
    shifts = expect_shape(w.bias, width).to_numpy() if w.bias else 0

    def norm(x: Floats) -> Floats:
        centred = x - x.mean(-1, keepdims=True)
        result: Floats = (
            centred / np.sqrt(x.var(-1, keepdims=True) + _NORM_EPSILON) * gains + shifts
        )
        return result

    return norm


def _dense(w: Weights, width: int, activate: Step, is_residual: bool) -> Step:
    product = _product(w, width)
    if not is_residual:
        return lambda x: activate(product(x))
    keeps_width = w.weight.row_count == width
    bypass = ACTIVATIONS["identity"] if keeps_width else _product(w["residual"], width)
    return lambda x: activate(product(x)) + bypass(x)


def _product(w: Weights, width: int) -> Step:
    weight = expect_shape(w.weight, w.weight.row_count, width)
    bias = expect_shape(w.bias, weight.row_count).to_numpy() if w.bias else 0
    matrix = functools.cache(weight.to_numpy)
    # Not `@`, for which BLAS would wake threads of its own beside the backend's.
    return lambda x: np.vecdot(matrix(), x[..., None, :]) + bias

"""Lookups and matrix products, for each way of storing weights."""

from functools import partial

import numpy as np

from inferloom._graph.builder import Graph, Value
from inferloom.arrays import Bytes, Floats
from inferloom.registry import Registry
from inferloom.tensor import Tensor, WeightType
from inferloom.testing._row_ops import layer
from inferloom.testing._trial import (
    EIGHT_BITS,
    FLOAT32,
    INPUT_ROWS,
    LONG_STEP,
    SIXTEEN_BITS,
    Check,
    Trial,
    given,
)

_DISTINCT_BLOCKS = 128
_ROUNDED_TO_FLOAT16 = 2**-11


def _dequantize_triples(raw: Bytes) -> Floats:
    codes = raw.reshape(len(raw), -1, 4)[..., 1:].reshape(len(raw), -1)
    return (codes / 128 - 1).astype(np.float32)


WITHOUT_KERNELS = WeightType(
    name="without_kernels", block_size=3, block_bytes=4, dequantize=_dequantize_triples
)
"""Stands for a type that a plugin brings, of which a backend knows only `dequantize`."""


def tolerance_of(weight_type: WeightType) -> float:
    if weight_type.block_size > 1 or weight_type.block_bytes < 2:
        return EIGHT_BITS
    return SIXTEEN_BITS if weight_type.block_bytes == 2 else FLOAT32


def random_matrix(trial: Trial, weight_type: WeightType, rows: int, columns: int) -> Tensor:
    """Weights of about unit size, which read as unaligned and read-only, as a file's may."""
    if weight_type.block_size == 1 and weight_type.quantize:
        stored = weight_type.quantize(trial.normal(rows, columns))
    else:
        blocks = _random_blocks(trial, weight_type)
        stored = blocks[trial.tokens(rows * columns // weight_type.block_size, len(blocks))]
    raw = np.frombuffer(b"." + stored.tobytes(), np.uint8, offset=1).reshape(rows, -1)
    return Tensor(
        name=weight_type.name,
        shape=(rows, columns),
        type=weight_type,
        read=lambda start, stop: raw[start:stop],
    )


def _random_blocks(trial: Trial, weight_type: WeightType) -> Bytes:
    """Random bytes use every bit of a format. Keep the blocks whose scales happen to be sane."""
    kept: list[Bytes] = []
    for _ in range(100):
        blocks = trial.rng.integers(256, size=(1024, weight_type.block_bytes), dtype=np.uint8)
        with np.errstate(all="ignore"):
            values = weight_type.dequantize(blocks)
            spread = values.std(axis=1) if weight_type.block_size > 1 else np.abs(values[:, 0])
            kept.extend(blocks[(spread > 0.25) & (np.abs(values).max(axis=1) < 5)])
        if len(kept) >= _DISTINCT_BLOCKS:
            return np.array(kept)
    raise AssertionError(f"Too few random blocks of {weight_type.name} hold weights near 1.")


def odd_columns(weight_type: WeightType, at_least: int) -> int:
    """An odd number of blocks."""
    return (-(-at_least // weight_type.block_size) | 1) * weight_type.block_size


def _lookup(trial: Trial, *, weight_type: WeightType) -> None:
    g = Graph()
    table = random_matrix(trial, weight_type, INPUT_ROWS, odd_columns(weight_type, 300))
    # A backend may hold a type for which it has no kernels as float16.
    tolerance = FLOAT32 if weight_type.block_size == 1 else _ROUNDED_TO_FLOAT16
    trial.compare_rows(g.lookup(g.tokens, table), tolerance)


def _product(
    trial: Trial, weight_type: WeightType, rows: int, width: int, *, biased: bool
) -> Value:
    g = Graph()
    weight = random_matrix(trial, weight_type, rows, odd_columns(weight_type, width))
    x = trial.normal(INPUT_ROWS, weight.columns)
    x[::4] *= 3e5  # beyond float16, as in T5
    x[1::8] *= 1e-7
    x[2::16] = 0
    return g.linear(given(g, x), layer(weight, trial.normal(rows, scale=4) if biased else None))


def _linear(trial: Trial, *, weight_type: WeightType) -> None:
    for rows, width, biased in ((37, 67, True), (21, 1100, False)):
        product = _product(trial, weight_type, rows, width, biased=biased)
        trial.compare_rows(product, tolerance_of(weight_type))


def _long_step(trial: Trial, *, weight_type: WeightType) -> None:
    product = _product(trial, weight_type, 75, 300, biased=True)
    trial.compare_rows(product, tolerance_of(weight_type), LONG_STEP)


def checks(registry: Registry) -> dict[str, Check]:
    return {
        f"weights/{weight_type.name}/{name}": partial(check, weight_type=weight_type)
        for weight_type in (*registry.weight_types.values(), WITHOUT_KERNELS)
        for name, check in (("lookup", _lookup), ("linear", _linear), ("long_step", _long_step))
    }

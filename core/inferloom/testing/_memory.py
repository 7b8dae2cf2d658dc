"""The kinds of memory beyond the plain KV cache: recurrent state, windows and shared slots."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.testing import assert_array_equal

from inferloom import ops
from inferloom._graph.builder import Graph, Value
from inferloom._graph.features import SAVED_PAGES, SHARED_SLOTS, WINDOW_PAGES
from inferloom._graph.planning import DECODER, PREFILL, STATES
from inferloom.arrays import Floats
from inferloom.tensor import Tensor
from inferloom.testing._driver import Driver
from inferloom.testing._row_ops import layer
from inferloom.testing._trial import (
    FLOAT32,
    INPUT_ROWS,
    SIXTEEN_BITS,
    Check,
    Needing,
    Trial,
    as_logits,
    as_states,
    each_step,
    given,
)

_Build = Callable[[Trial, Graph], Value]

_STEPS = (
    {"a": 1},
    {"a": 2, "b": 37},
    {"b": 1, "c": 2, "a": 1},
    {"a": 70, "b": 3, "c": 1},
    {"c": 1, "a": 1, "b": 1},
    {"a": 1},
)
_ALONG_A_SEQUENCE = 5 * FLOAT32


def _convolution(trial: Trial, g: Graph, *, width: int, taps: int, biased: bool) -> Value:
    weight = Tensor.from_array("taps", trial.normal(width, taps))
    weights = layer(weight, trial.normal(width) if biased else None)
    return g.convolve(trial.random_input(g, width), weights)


def _scan(trial: Trial, g: Graph, **settings: Any) -> Value:
    scan = ops.Scan(**{"heads": 6, "key_heads": 2, "key_size": 20, "value_size": 13, **settings})
    # Keys of about unit length keep the delta rule stable.
    q, k = (
        trial.random_input(g, scan.key_heads * scan.key_size, scale=0.8 * scan.key_size**-0.5)
        for _ in range(2)
    )
    v = trial.random_input(g, scan.heads * scan.value_size)
    log_decay = -np.abs(trial.normal(INPUT_ROWS, scan.heads, scale=0.1))
    log_decay[::20] = -200  # forgets everything
    rate = trial.rng.uniform(size=log_decay.shape).astype(np.float32)
    return g.scan(q, k, v, given(g, log_decay), given(g, rate), scan)


def _attention(trial: Trial, g: Graph, *windows: int | None) -> Value:
    """Layers with these windows, which all read the same keys and values."""
    k, v = trial.random_input(g, 32), trial.random_input(g, 32)
    x = trial.random_input(g, 64)
    for window in windows:
        x += g.attention(x, k, v, ops.Attention(heads=2, kv_heads=1, head_size=32, window=window))
    return x


def _windows(trial: Trial, g: Graph) -> Value:
    return g.concatenate(*(_attention(trial, g, window) for window in (40, None, 7)))


def _shared(trial: Trial, g: Graph) -> Value:
    return _attention(trial, g, None, 33, None, 33, 5)


def _hybrid(trial: Trial, g: Graph) -> Value:
    convolved = _convolution(trial, g, width=40, taps=4, biased=False)
    return g.concatenate(convolved, _windows(trial, g), _scan(trial, g, is_delta=True))


def _whole(trial: Trial, *, build: _Build) -> None:
    steps = trial.steps(*_STEPS[:4])
    g = Graph()
    trial.compare(g, as_states(build(trial, g)), each_step(STATES, steps), _ALONG_A_SEQUENCE)


def _cached(trial: Trial, *, build: _Build, tolerance: float = SIXTEEN_BITS) -> None:
    """Sequences go on across steps and forks, and one starts in the pages of another."""
    steps = trial.steps(*_STEPS)
    after_fork = trial.steps({"a": 1, "d": 2, "e": 1, "new": 3}, {"e": 1, "d": 1, "new": 1})

    def script(driver: Driver) -> Iterator[Floats]:
        yield from (driver.values(DECODER, step) for step in steps)
        driver.fork("a", "d", "e")
        driver.release("b")
        yield from (driver.values(DECODER, step) for step in after_fork)

    g = Graph()
    trial.compare(g, as_logits(build(trial, g)), script, tolerance)


def _stale(trial: Trial) -> None:
    """No NaN gets through from a page's last owner, or from page 0 in place of a freed page."""
    g = Graph()
    rows = trial.normal(INPUT_ROWS + 1, 32)
    rows[INPUT_ROWS] = np.nan
    x = given(g, rows)
    value = g.attention(x, x, x, ops.Attention(heads=2, kv_heads=2, head_size=16, window=20))
    poison = [INPUT_ROWS] * 96
    steps = trial.steps({"a": 90}, {"a": 1}, {"a": 40}, {"a": 1})

    def script(driver: Driver) -> Iterator[Floats]:
        driver.step(DECODER, {"keeps page 0": poison, "old": poison}, output_rows=[])
        driver.release("old")
        yield from (driver.values(DECODER, step) for step in steps)

    trial.compare(g, as_logits(value), script, SIXTEEN_BITS)


def _stale_state(trial: Trial) -> None:
    g = Graph()
    rows = trial.normal(INPUT_ROWS + 1, 8, scale=0.3)
    rows[INPUT_ROWS] = np.nan
    x = g.convolve(given(g, rows), Tensor.from_array("taps", trial.normal(8, 3, scale=0.5)))
    half = given(g, np.full((INPUT_ROWS + 1, 1), 0.5, np.float32))
    scan = ops.Scan(heads=1, key_heads=1, key_size=8, value_size=8, is_delta=True)
    steps = trial.steps({"a": 1}, {"a": 3})

    def script(driver: Driver) -> Iterator[Floats]:
        for _ in range(2):
            driver.step(DECODER, {"old": [INPUT_ROWS] * 3}, output_rows=[])
        driver.release("old")
        yield from (driver.values(DECODER, step) for step in steps)

    trial.compare(g, as_logits(g.scan(x, x, x, half * -1, half, scan)), script, _ALONG_A_SEQUENCE)


def _prefill(trial: Trial) -> None:
    """The routine that only fills the cache leaves what the decoder would."""
    if SHARED_SLOTS not in trial.backend.features:
        return  # it never gets that routine
    prompts, after = trial.steps({"a": 45, "b": 2}, {"a": 1, "b": 3})

    def script(driver: Driver) -> Iterator[Floats]:
        driver.step(PREFILL, prompts)
        yield driver.values(DECODER, after)

    g = Graph()
    x = _attention(trial, g, None, 33)
    attention = ops.Attention(heads=2, kv_heads=2, head_size=32)
    value = g.attention(g.attention(x, x, x, attention), x, x, attention)
    trial.compare(g, as_logits(value), script, SIXTEEN_BITS)


def _saved(trial: Trial, *, build: _Build, cache_type: str) -> None:
    """Another program goes on from the bytes of the pages, with the same bits."""
    if SAVED_PAGES not in trial.backend.features:
        return  # it is never asked for them
    g = Graph()
    outputs, types = as_logits(build(trial, g)), {"key_type": cache_type, "value_type": cache_type}
    first, second, last = trial.steps({"other": 3, "a": 90}, {"a": 11}, {"a": 2})
    with trial.drive(g, outputs, **types) as driver, trial.drive(g, outputs, **types) as later:
        driver.step(DECODER, first)
        driver.step(DECODER, second)
        later.restore("a", driver)
        assert_array_equal(later.values(DECODER, last), driver.values(DECODER, last))


_RECURRENT: dict[str, _Build] = {
    "convolution": partial(_convolution, width=67, taps=4, biased=True),
    "long_convolution": partial(_convolution, width=1100, taps=7, biased=False),
    "short_convolution": partial(_convolution, width=3, taps=2, biased=False),
    "delta_rule": partial(_scan, is_delta=True),
    "delta_rule_tiled": partial(_scan, is_delta=True, is_tiled=True),
    "delta_rule_wide": partial(_scan, is_delta=True, heads=2, key_size=128, value_size=128),
    "mamba": partial(_scan, is_delta=False),
    "mamba_wide": partial(_scan, is_delta=False, heads=3, key_heads=1, key_size=128, value_size=64),
}

CHECKS: dict[str, Check] = {
    **{
        f"state/{kind}/{name}": Needing("state", partial(check, build=build))
        for kind, check in (
            ("whole", _whole),
            ("cached", partial(_cached, tolerance=_ALONG_A_SEQUENCE)),
        )
        for name, build in _RECURRENT.items()
    },
    "state/stale_pages": Needing("state", _stale_state),
    "state/beside_attention": Needing("state", partial(_cached, build=_hybrid)),
    "state/saved": Needing("state", partial(_saved, build=_hybrid, cache_type="f16")),
    "cache/windows": Needing(WINDOW_PAGES, partial(_cached, build=_windows)),
    "cache/windows/stale_pages": Needing(WINDOW_PAGES, _stale),
    "cache/shared_slots": Needing(SHARED_SLOTS, partial(_cached, build=_shared)),
    "cache/shared_slots/prefill": Needing(SHARED_SLOTS, _prefill),
    **{
        f"cache/saved/{name}": Needing(
            SAVED_PAGES, partial(_saved, build=_windows, cache_type=name)
        )
        for name in ("f16", "q8_0")
    },
}

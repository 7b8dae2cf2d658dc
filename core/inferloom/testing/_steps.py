"""What a step returns, and how a program behaves from one step to the next."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal, assert_raises

from inferloom import ops
from inferloom._graph.builder import Graph, Value
from inferloom._graph.features import TOP_K, WHOLE_ROWS
from inferloom._graph.planning import DECODER
from inferloom.arrays import Floats
from inferloom.backend import Aborted, Readout
from inferloom.tensor import Tensor
from inferloom.testing._driver import Driver
from inferloom.testing._trial import (
    FLOAT32,
    SIXTEEN_BITS,
    Check,
    Needing,
    Trial,
    as_logits,
    each_step,
    given,
)


def _small_decoder(trial: Trial) -> Value:
    g = Graph()
    x = trial.random_input(g, 32)
    x = x + g.attention(x, x, x, ops.Attention(heads=2, kv_heads=2, head_size=16))
    return g.linear(x, Tensor.from_array("head", trial.normal(45, 32)))


def _output_rows(trial: Trial) -> None:
    logits = _small_decoder(trial)
    step = {"a": trial.tokens(13), "b": trial.tokens(1), "c": trial.tokens(6)}
    single = {"a": trial.tokens(1), "b": trial.tokens(1)}

    def script(driver: Driver) -> Iterator[Floats]:
        for rows in ([12, 13, 19], [], [0], [1, 2, 3, 5, 8, 11, 13, 14, 17, 18]):
            yield driver.values(DECODER, step, output_rows=rows)
        for rows in ([0], [1], [], [0, 1], [0]):
            yield driver.values(DECODER, single, output_rows=rows)

    trial.compare(logits.graph, as_logits(logits), script, SIXTEEN_BITS)


def _argmax(trial: Trial, *, width: int) -> None:
    rows = trial.normal(7, width)
    rows[1, [width // 3, width // 3 + 1, -1]] = 9
    rows[2, -1] = 9
    rows[3] = -np.inf
    rows[4, -2] = np.nan
    rows[5, [1, width // 2]] = np.inf
    rows[6] -= 1000
    expected = np.where(np.isnan(rows).any(axis=1), -1, rows.argmax(axis=1)).astype(np.int32)
    g = Graph()
    with trial.drive(g, as_logits(given(g, rows))) as driver:
        for wanted in (np.arange(7), np.array([2]), np.array([], int)):
            result = driver.step(
                DECODER, {"a": np.arange(7)}, readout=Readout.ARGMAX, output_rows=wanted
            )
            assert_array_equal(np.asarray(result.argmax), expected[wanted], strict=True)


def _top_k(trial: Trial, *, width: int, count: int) -> None:
    if TOP_K not in trial.backend.features:
        return  # the engine then reads whole rows
    rows = trial.normal(7, width)
    rows[1] = rows[1].round()
    rows[2].sort()
    rows[3, 1:-1] = -np.inf
    rows[4, -2] = np.nan
    rows[5, [1, width // 2]] = np.inf
    rows[6, 2::1024] += 9
    best = np.sort(np.argsort(-rows, axis=1, kind="stable")[:, :count], axis=1)
    argmax = np.where(np.isnan(rows).any(axis=1), -1, rows.argmax(axis=1))
    g = Graph()
    with trial.drive(g, as_logits(given(g, rows))) as driver:
        for wanted in (np.arange(7), np.array([1]), np.array([], int)):
            result = driver.step(DECODER, {"a": np.arange(7)}, top_k=count, output_rows=wanted)
            assert_array_equal(np.asarray(result.argmax), argmax[wanted])
            found = zip(wanted, np.asarray(result.values), np.asarray(result.columns), strict=True)
            for row, values, columns in found:
                if argmax[row] >= 0:
                    assert_array_equal(np.sort(columns), best[row])
                    assert_array_equal(values, rows[row, columns], strict=True)


def _whole_rows(trial: Trial) -> None:
    if WHOLE_ROWS not in trial.backend.features:
        return  # the engine then reads all rows whole
    g, rows, wanted = Graph(), trial.normal(7, 37), np.array([0, 2, 3, 5, 6])
    with trial.drive(g, as_logits(given(g, rows))) as driver:
        for whole in ([1], [0, 1, 4], [3, 4]):
            fields = {"top_k": 1, "output_rows": wanted, "whole_rows": whole}
            result = driver.step(DECODER, {"a": np.arange(7)}, **fields)
            assert_array_equal(np.asarray(result.whole_rows), rows[wanted[whole]], strict=True)
            assert_array_equal(np.asarray(result.values)[:, 0], rows[wanted].max(axis=1))


def _logprobs(trial: Trial, *, width: int) -> None:
    rows = trial.normal(5, width, scale=3)
    rows[1] += 200
    rows[2] -= 200
    rows[3, 1::2] = -np.inf
    targets = np.array([0, width - 1, width // 2, 2, rows[4].argmax()])
    shifted = rows.astype(np.float64) - rows.max(axis=1, keepdims=True)
    expected = shifted[np.arange(5), targets] - np.log(np.exp(shifted).sum(axis=1))
    g = Graph()
    with trial.drive(g, as_logits(given(g, rows))) as driver:
        for wanted in (np.arange(5), np.array([1, 4]), np.array([], int)):
            result = driver.step(
                DECODER,
                {"a": np.arange(5)},
                readout=Readout.LOGPROBS,
                output_rows=wanted,
                targets=targets[wanted],
            )
            logprobs = expected[wanted].astype(np.float32)
            assert_allclose(np.asarray(result.logprobs), logprobs, atol=1e-4, strict=True)
            assert_array_equal(np.asarray(result.argmax), rows[wanted].argmax(axis=1))


def _wide_head(trial: Trial) -> None:
    """More rows than 16 bits can count."""
    g = Graph()
    table = Tensor.from_array("tied", trial.normal(65_601, 4))
    logits = g.linear(g.lookup(g.tokens, table), table)

    def script(driver: Driver) -> Iterator[Floats]:
        yield driver.values(DECODER, {"a": [65_600]})

    trial.compare(g, as_logits(logits), script, FLOAT32)


def _abort(trial: Trial) -> None:
    logits = _small_decoder(trial)
    prompt, single = trial.tokens(20), trial.tokens(1)

    def script(driver: Driver) -> Iterator[Floats]:
        for tokens in (prompt, single, single, single):
            with assert_raises(Aborted):
                driver.step(DECODER, {"abandoned": tokens}, abort=[1])
            yield driver.values(DECODER, {"a": tokens})

    trial.compare(logits.graph, as_logits(logits), script, SIXTEEN_BITS)


def _changing_threads(trial: Trial) -> None:
    logits = _small_decoder(trial)
    steps = [{"a": trial.tokens(count)} for count in (20, 1, 1, 1)]

    def script(driver: Driver) -> Iterator[Floats]:
        for step in steps:
            with ThreadPoolExecutor(1) as thread:
                values = thread.submit(driver.values, DECODER, step).result()
            yield values.copy()
            values[:] = np.nan  # the caller may change what it is given

    trial.compare(logits.graph, as_logits(logits), script, SIXTEEN_BITS)


def _long_decode(trial: Trial) -> None:
    """Runs of steps of one shape, which a backend may replay, as the cache and batch change."""
    logits = _small_decoder(trial)
    counts = [{"a": 1}] * 4 + [{"a": 26, "b": 61}] + [{"a": 1, "b": 1}] * 5 + [{"a": 1}] * 2
    counts += [dict.fromkeys("abcdefghijk"[:size], 1) for size in (3, 3, 11, 11, 11, 3, 1)]
    steps = [{name: trial.tokens(count) for name, count in step.items()} for step in counts]
    trial.compare(logits.graph, as_logits(logits), each_step(DECODER, steps), SIXTEEN_BITS)


CHECKS: dict[str, Check] = {
    "step/output_rows": _output_rows,
    **{f"step/argmax/{width}": partial(_argmax, width=width) for width in (5, 70_001)},
    **{f"step/logprobs/{width}": partial(_logprobs, width=width) for width in (5, 70_001)},
    **{
        f"step/top_k/{count}_of_{width}": Needing(TOP_K, partial(_top_k, width=width, count=count))
        for width, count in ((5, 1), (300, 256), (70_001, 5))
    },
    "step/whole_rows": _whole_rows,
    "step/wide_head": _wide_head,
    "step/abort": _abort,
    "step/changing_threads": _changing_threads,
    "step/long_decode": _long_decode,
}

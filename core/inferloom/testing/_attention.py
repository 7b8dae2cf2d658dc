"""Every variant of attention, with and without the cache, and the cache's own promises."""

from collections.abc import Iterator
from functools import partial
from typing import Any, Literal

import numpy as np

from inferloom import ops
from inferloom._graph.builder import Graph, Value
from inferloom._graph.features import Q4_0_CACHE
from inferloom._graph.planning import DECODER, ENCODER, STATES
from inferloom.arrays import Floats
from inferloom.testing._driver import Driver
from inferloom.testing._trial import (
    EIGHT_BITS,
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

_SLOPES = np.array([0.5, 0.25, 0.03, 0.004], np.float32)
# From one that is never felt to one that takes nearly all the weight.
_SINKS = np.array([-200, 0.5, 3, 30], np.float32)
_BIAS = np.random.default_rng(0).standard_normal((4, 2 * 9 + 1), np.float32)

_CROSS_VARIANTS: dict[str, dict[str, Any]] = {
    "plain": {"heads": 3, "kv_heads": 3, "head_size": 64},
    "grouped": {"heads": 6, "kv_heads": 2, "head_size": 20},
    "one_kv_head": {"heads": 11, "kv_heads": 1, "head_size": 7},
    "wide_heads": {"heads": 2, "kv_heads": 1, "head_size": 256},
    "scale_and_soft_cap": {"scale": 0.4, "soft_cap": 2.0},
}
_VARIANTS: dict[str, dict[str, Any]] = {
    **_CROSS_VARIANTS,
    "window": {"window": 5},
    "alibi": {"alibi_slopes": _SLOPES},
    "relative_bias": {"relative_bias": _BIAS},
    "everything": {"soft_cap": 3.0, "window": 40, "alibi_slopes": _SLOPES, "relative_bias": _BIAS},
}
_LATENT = {"is_latent": True, "heads": 5, "kv_heads": 1}
_OTHER_VALUES: list[tuple[str, str, dict[str, Any]]] = [
    ("smaller_values", "value_size", {"head_size": 48, "value_size": 20}),
    ("larger_values", "value_size", {"head_size": 20, "value_size": 70, "window": 9}),
    ("latent", "latent_attention", {**_LATENT, "head_size": 27, "value_size": 21}),
    ("wide_latent", "latent_attention", {**_LATENT, "head_size": 576, "value_size": 512}),
]
_CACHE_TOLERANCES = {"f32": FLOAT32, "f16": SIXTEEN_BITS, "q8_0": EIGHT_BITS, "q4_0": SIXTEEN_BITS}

_CACHED_STEPS = (
    {"a": 1},
    {"a": 30, "b": 37},
    {"b": 1, "c": 2, "a": 1},
    {"a": 1, "b": 33, "c": 1},
    {"c": 1, "a": 1, "b": 1},
)
"""Prompts in pieces beside single tokens, across the edges of pages."""


def _attend(trial: Trial, g: Graph, **changes: Any) -> Value:
    attention = ops.Attention(**{"heads": 4, "kv_heads": 2, "head_size": 32, **changes})
    q = trial.random_input(g, attention.heads * attention.head_size)
    k = trial.random_input(g, attention.kv_heads * attention.head_size)
    if attention.is_latent:
        return g.attention(q, k, None, attention)
    v = trial.random_input(g, attention.kv_heads * attention.value_head_size)
    return g.attention(q, k, v, attention)


def _compare_steps(
    trial: Trial, value: Value, steps: list[dict[str, Any]], key_type: str, value_type: str
) -> None:
    tolerance = max(_CACHE_TOLERANCES[key_type], _CACHE_TOLERANCES[value_type])
    cache_types = {"key_type": key_type, "value_type": value_type}
    script = each_step(DECODER, steps)
    trial.compare(value.graph, as_logits(value), script, tolerance, **cache_types)


def _uncached(trial: Trial, **variant: Any) -> None:
    g = Graph()
    steps = trial.steps({"a": 1}, {"a": 7, "b": 1, "c": 67}, {"a": 5, "b": 5, "c": 4})
    outputs = as_states(_attend(trial, g, **variant))
    trial.compare(g, outputs, each_step(STATES, steps), SIXTEEN_BITS)


def _cached(trial: Trial, **variant: Any) -> None:
    steps = trial.steps(*_CACHED_STEPS)
    _compare_steps(trial, _attend(trial, Graph(), **variant), steps, "f32", "f32")


def _cross(trial: Trial, **variant: Any) -> None:
    g = Graph()
    # Causal attention of the same geometry shares its slot with the encoder's keys.
    both = _attend(trial, g, kind="cross", **variant) + _attend(trial, g, **variant)
    early, late = trial.steps({"a": 35, "b": 1}, {"c": 66})
    steps = trial.steps({"a": 1, "b": 11}, {"c": 1, "b": 1, "a": 2}, {"a": 1, "c": 1})

    def script(driver: Driver) -> Iterator[Floats]:
        driver.step(ENCODER, early)
        yield driver.values(DECODER, steps[0])
        driver.step(ENCODER, late)
        yield from (driver.values(DECODER, step) for step in steps[1:])

    trial.compare(g, as_logits(both), script, SIXTEEN_BITS)


def _long_context(trial: Trial, **variant: Any) -> None:
    """Long enough for a backend to split the keys and merge the parts."""
    steps = trial.steps({"a": 255}, {"a": 1}, {"a": 1, "b": 1}, {"a": 270}, {"a": 1})
    value = _attend(trial, Graph(), heads=2, kv_heads=1, head_size=8, **variant)
    _compare_steps(trial, value, steps, "f16", "f16")


def _large_scores(trial: Trial) -> None:
    """Scores in the hundreds overflow a softmax that does not subtract their maximum."""
    steps = trial.steps(*_CACHED_STEPS[:3])
    g = Graph()
    outputs, script = as_logits(_attend(trial, g, scale=10.0)), each_step(DECODER, steps)
    trial.compare(g, outputs, script, 20 * FLOAT32, key_type="f32", value_type="f32")


def _with_rope(trial: Trial, *, pairing: Literal["adjacent", "halves"], rope_size: int) -> None:
    """Backends rotate queries and keys as they read them, though a rope may span other heads."""
    g = Graph()
    frequencies = np.geomspace(1, 0.01, 6, dtype=np.float32)
    rope = ops.Rope(head_size=rope_size, frequencies=frequencies, pairing=pairing, magnitude=1.1)
    q, k, v = g.split(trial.random_input(g, 128), [64, 32, 32])
    attention = ops.Attention(heads=2, kv_heads=1, head_size=32)
    value = g.attention(g.rope(q, rope), g.rope(k, rope), v, attention)
    _compare_steps(trial, value, trial.steps(*_CACHED_STEPS), "f32", "f32")


def _two_geometries(trial: Trial) -> Value:
    g = Graph()
    return g.concatenate(_attend(trial, g), _attend(trial, g, heads=1, kv_heads=1, head_size=96))


def _cache_types(trial: Trial, *, key_type: str, value_type: str) -> None:
    steps = trial.steps(*_CACHED_STEPS)
    _compare_steps(trial, _two_geometries(trial), steps, key_type, value_type)


def _latent(trial: Trial, *, cache_type: str) -> None:
    steps = trial.steps(*_CACHED_STEPS, {"a": 240}, {"a": 1})
    value = _attend(trial, Graph(), **_LATENT, head_size=96, value_size=64)
    _compare_steps(trial, value, steps, cache_type, cache_type)


def _q4_0(trial: Trial, *, is_latent: bool) -> None:
    """Keys and values that 4 bits hold exactly, since their rounding would hide any fault."""
    if Q4_0_CACHE not in trial.backend.features:
        return
    g = Graph()

    def on_grid(width: int) -> Value:
        codes = trial.rng.integers(-8, 8, (INPUT_ROWS * width // 32, 32))
        codes[np.arange(len(codes)), trial.rng.integers(32, size=len(codes))] = -8
        scales = trial.rng.choice([-0.25, -0.1875, 0, 0.125, 0.3125], (len(codes), 1))
        return given(g, (codes * scales).astype(np.float32).reshape(INPUT_ROWS, width))

    shape: dict[str, Any] = {"heads": 4, "kv_heads": 2}
    if is_latent:
        shape = {**_LATENT, "value_size": 64}
    attention = ops.Attention(head_size=96, **shape)
    q, k = trial.random_input(g, attention.heads * 96), on_grid(attention.kv_heads * 96)
    value = g.attention(q, k, None if is_latent else on_grid(k.width), attention)
    steps = trial.steps(*_CACHED_STEPS, {"a": 240}, {"a": 1})
    _compare_steps(trial, value, steps, "q4_0", "q4_0")


def _page_copies(trial: Trial, *, cache_type: str) -> None:
    value = _two_geometries(trial)
    prompt, *steps = trial.steps({"a": 37}, *[{"a": 1, "b": 1, "c": 1}] * 2)

    def script(driver: Driver) -> Iterator[Floats]:
        driver.step(DECODER, prompt, output_rows=[])
        driver.program.copy_pages([])
        driver.fork("a", "b", "c")
        yield from (driver.values(DECODER, step) for step in steps)

    cache_types = {"key_type": cache_type, "value_type": cache_type}
    tolerance = _CACHE_TOLERANCES[cache_type]
    trial.compare(value.graph, as_logits(value), script, tolerance, **cache_types)


def _stale_pages(trial: Trial) -> None:
    """A weight of zero does not hide a NaN that a page's last owner left."""
    g = Graph()
    poison = INPUT_ROWS
    rows = trial.normal(INPUT_ROWS + 1, 32)
    rows[poison] = np.nan
    x = given(g, rows)
    value = g.attention(x, x, x, ops.Attention(heads=2, kv_heads=2, head_size=16))
    steps = trial.steps({"a": 3}, {"a": 1, "b": 35}, {"a": 1, "b": 1})

    def script(driver: Driver) -> Iterator[Floats]:
        driver.step(DECODER, {"old": [poison] * 3 * driver.program.page_size}, output_rows=[])
        driver.release("old")
        yield from (driver.values(DECODER, step) for step in steps)

    trial.compare(g, as_logits(value), script, SIXTEEN_BITS)


CHECKS: dict[str, Check] = {
    **{
        f"attention/{kind}/{name}": partial(check, **variant)
        for kind, check, variants in (
            ("causal", _uncached, _VARIANTS),
            ("bidirectional", partial(_uncached, kind="bidirectional"), _VARIANTS),
            ("cached", _cached, _VARIANTS),
            ("cross", _cross, _CROSS_VARIANTS),
        )
        for name, variant in variants.items()
    },
    **{
        f"attention/{name}": Needing("attention_sinks", partial(check, sinks=sinks))
        for name, check, sinks in (
            ("causal/sinks", _uncached, _SINKS),
            ("bidirectional/sinks", partial(_uncached, kind="bidirectional"), _SINKS),
            ("cached/sinks", _cached, _SINKS),
            ("cached/sinks_and_everything", partial(_cached, **_VARIANTS["everything"]), _SINKS),
            ("cached/long_with_sinks", _long_context, _SINKS[1:3]),
            ("cross/sinks", _cross, _SINKS),
        )
    },
    **{
        f"attention/{kind}/{name}": Needing(feature, partial(check, **variant))
        for kind, check in (("causal", _uncached), ("cached", _cached))
        for name, feature, variant in _OTHER_VALUES
    },
    **{
        f"cache/latent/{name}": Needing("latent_attention", partial(_latent, cache_type=name))
        for name in ("f16", "q8_0")
    },
    "attention/cached/long": _long_context,
    "attention/cached/long_with_window": partial(_long_context, window=70),
    "attention/cached/rope": partial(_with_rope, pairing="halves", rope_size=32),
    "attention/cached/rope_of_other_heads": partial(_with_rope, pairing="adjacent", rope_size=16),
    "attention/cached/large_scores": _large_scores,
    **{
        f"cache/{keys}_keys_{values}_values": partial(
            _cache_types, key_type=keys, value_type=values
        )
        for keys, values in (("f16", "f16"), ("q8_0", "q8_0"), ("q8_0", "f16"), ("f32", "q8_0"))
    },
    **{
        f"cache/page_copies/{name}": partial(_page_copies, cache_type=name)
        for name in ("f32", "f16", "q8_0")
    },
    "cache/q4_0": partial(_q4_0, is_latent=False),
    "cache/latent/q4_0": Needing("latent_attention", partial(_q4_0, is_latent=True)),
    "cache/stale_pages": _stale_pages,
}

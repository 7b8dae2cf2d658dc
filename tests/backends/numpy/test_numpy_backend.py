"""The reference backend beside its specification, written out in float64 one number at a time."""

import math
import tracemalloc

import attrs
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from inferloom import Attention, Graph, Op, Outputs, Rope, Tensor
from inferloom._graph.planning import DECODER, STATES, make_plan
from inferloom.backend import Aborted, Batch, Readout, Settings
from inferloom.errors import BackendError
from inferloom.tensor import WeightType
from inferloom_numpy import _attention, _matrices
from inferloom_numpy._program import NumpyProgram


def ints(values):
    return np.array(values, np.int32)


def compiled(function, *tables, **settings):
    """A program for `function(g, *inputs)`, where input row `i` is row `i` of each table."""
    g = Graph()
    result = function(g, *(g.lookup(g.tokens, Tensor.from_array("input", x)) for x in tables))
    bidirectional = any(getattr(node.op, "kind", None) == "bidirectional" for node in g.nodes)
    outputs = Outputs(context_length=999, states=result, logits=None if bidirectional else result)
    return NumpyProgram(make_plan(g, outputs), Settings(**settings))


def batch(start, stop, pages=(0,), **changes):
    rows = ints(range(start, stop))
    return Batch(
        tokens=rows,
        positions=rows,
        segments=0 * rows,
        starts=ints([0, len(rows)]),
        page_tables=ints([pages]),
        window_tables=ints([pages]),
        source_tables=ints([[0]]),
        source_lengths=ints([0]),
        output_rows=rows - start,
        **changes,
    )


def evaluate(function, *tables):
    return compiled(function, *tables).run(STATES, batch(0, len(tables[0]))).values


def plain_attention(op, q, k, v):
    q, k, v = (x.reshape(len(x), -1, op.head_size).astype(np.float64) for x in (q, k, v))
    result = np.zeros_like(q)
    for query, head in np.ndindex(q.shape[:2]):
        shared = head // (op.heads // op.kv_heads)
        weights = np.zeros(len(k))
        for key in range(len(k)):
            distance = key - query
            score = q[query, head] @ k[key, shared] * (op.scale or op.head_size**-0.5)
            if op.soft_cap:
                score = op.soft_cap * math.tanh(score / op.soft_cap)
            if op.alibi_slopes is not None:
                score -= op.alibi_slopes[head] * abs(distance)
            if op.relative_bias is not None:
                score += op.relative_bias[head, min(max(distance, -2), 2) + 2]
            hidden = (op.kind == "causal" and distance > 0) or abs(distance) >= (op.window or 999)
            weights[key] = 0 if hidden else math.exp(score)
        result[query, head] = weights @ v[:, shared] / weights.sum()
    return result.reshape(len(q), -1)


@given(
    length=st.integers(1, 13),
    kv_heads=st.integers(1, 3),
    group=st.integers(1, 2),
    kind=st.sampled_from(["causal", "bidirectional"]),
    scale=st.sampled_from([None, 1.0]),
    soft_cap=st.sampled_from([None, 1.5]),
    window=st.sampled_from([None, 1, 4]),
    alibi=st.booleans(),
    relative=st.booleans(),
    scores_per_block=st.sampled_from([1, 50, 400, 10**6]),
)
def test_attention_follows_its_specification_in_blocks_of_any_size(
    length, kv_heads, group, kind, scale, soft_cap, window, alibi, relative, scores_per_block
):
    rng = np.random.default_rng(length)
    heads = kv_heads * group
    op = Attention(
        heads=heads,
        kv_heads=kv_heads,
        head_size=4,
        kind=kind,
        scale=scale,
        soft_cap=soft_cap,
        window=window,
        alibi_slopes=rng.random(heads) if alibi else None,
        relative_bias=rng.normal(size=(heads, 5)) if relative else None,
    )
    q, k, v = (rng.normal(size=(length, 4 * count)) for count in (heads, kv_heads, kv_heads))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_attention, "_SCORES_PER_BLOCK", scores_per_block)
        actual = evaluate(lambda g, *inputs: g.attention(*inputs, op), q, k, v)
    assert_allclose(actual, plain_attention(op, q, k, v), atol=1e-5)


def through_q8_0(values):
    import gguf

    kind = gguf.GGMLQuantizationType.Q8_0
    return gguf.dequantize(gguf.quantize(values, kind), kind)


ROUNDINGS = {"f32": np.float32, "f16": np.float16, "q8_0": through_q8_0}


@pytest.mark.parametrize(
    ("key_type", "value_type"), [("f32", "f16"), ("f16", "q8_0"), ("q8_0", "f32")]
)
def test_cache_rounds_as_its_type_says_and_survives_growth_and_copies(key_type, value_type, rng):
    op = Attention(heads=2, kv_heads=1, head_size=32, window=35)
    q, k, v = (rng.standard_normal((40, 32 * count), np.float32) for count in (2, 1, 1))
    k[3] = v[4] = 0
    types = {"key_type": key_type, "value_type": value_type}
    program = compiled(lambda g, *inputs: g.attention(*inputs, op), q, k, v, **types)
    pages = program.pages_of_kind("window")
    pages.reserve(2)
    first = program.run(DECODER, batch(0, 33, pages=[1, 0])).values
    pages.reserve(9)
    pages.copy([(0, 4), (4, 8)])
    rest = program.run(DECODER, batch(33, 40, pages=[1, 8])).values

    expected = plain_attention(op, q, ROUNDINGS[key_type](k), ROUNDINGS[value_type](v))
    assert_allclose(np.concatenate([first, rest]), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("silu", lambda x: x * (1 + math.tanh(x / 2)) / 2),
        ("relu", lambda x: max(x, 0)),
        ("tanh", math.tanh),
        ("gelu_erf", lambda x: x * math.erfc(-x / math.sqrt(2)) / 2),
        ("gelu_tanh", lambda x: x * (1 + math.tanh(0.7978845608 * (x + 0.044715 * x**3))) / 2),
    ],
)
def test_activation_is_right_far_into_both_tails(name, function):
    x = np.concatenate([np.linspace(-9, 9, 40000), [-1e15, -200, 200, 1e15]]).reshape(-1, 4)
    actual = evaluate(lambda g, value: getattr(g, name)(value), x)
    assert_allclose(actual, np.vectorize(function, [float])(x), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(
    ("pairing", "first", "second"), [("adjacent", [0, 2], [1, 3]), ("halves", [0, 1], [2, 3])]
)
def test_rope_turns_its_pairs_and_leaves_the_rest_of_the_head(pairing, first, second, rng):
    rope = Rope(head_size=6, frequencies=[0.7, 0.1], pairing=pairing, magnitude=1.2)
    own_token = Attention(heads=2, kv_heads=2, head_size=6, window=1)
    x = rng.normal(size=(9, 2, 6))
    turned = (x[..., first] + 1j * x[..., second]) * 1.2
    turned *= np.exp(1j * np.arange(9)[:, None, None] * [0.7, 0.1])
    expected = x.copy()
    expected[..., first], expected[..., second] = turned.real, turned.imag
    actual = evaluate(lambda g, x: g.attention(x, x, g.rope(x, rope), own_token), x.reshape(9, 12))
    assert_allclose(actual, expected.reshape(9, 12), atol=1e-5)


def test_readouts_take_the_first_maximum_and_flag_nan():
    logits = [[1, 3, 3], [0, np.nan, 9], [-np.inf, 1000, 1000]]
    step = batch(0, 3, readout=Readout.LOGPROBS, targets=ints([0, 0, 2]))
    result = compiled(lambda g, x: x, logits).run(STATES, step)
    assert_array_equal(result.argmax, [1, -1, 1])
    assert_allclose(result.logprobs, [-math.log(1 + 2 * math.e**2), np.nan, -math.log(2)], 1e-6)


def test_abort_flag_stops_the_step_before_the_next_op():
    step, calls = batch(0, 1), []

    def abort(x):
        calls.append(x)
        step.abort[0] = 1
        return x

    op = Op(name="abort", compute=abort)
    with pytest.raises(Aborted):
        compiled(lambda g, x: g.apply(op, g.apply(op, x)), [[1.0]]).run(STATES, step)
    assert len(calls) == 1


def test_weights_past_the_budget_are_dequantized_anew_in_slices(monkeypatch, rng):
    rows_asked = []

    def dequantize(raw):
        rows_asked.append(len(raw))
        return raw.view(np.int8).astype(np.float32)

    whole_numbers = WeightType(name="I8", block_size=1, block_bytes=1, dequantize=dequantize)
    codes = rng.integers(-5, 5, (5000, 1024), np.int8)
    raw = codes.view(np.uint8)
    weight = Tensor(name="w", shape=raw.shape, type=whole_numbers, read=lambda a, b: raw[a:b])
    x = rng.integers(-5, 5, (3, 1024))

    for budget, passes in [(4 * codes.size, 1), (4 * codes.size - 1, 2)]:
        monkeypatch.setattr(_matrices, "FLOAT_COPY_BYTES", budget)
        rows_asked.clear()
        program = compiled(lambda g, x: g.linear(x, weight), x)
        for _ in range(2):
            assert_array_equal(program.run(STATES, batch(0, 3)).values, x @ codes.T)
        assert sum(rows_asked) == passes * len(codes)
        assert max(rows_asked) < len(codes) / 2


def test_values_are_freed_after_their_last_use():
    def long_chain(g, x):
        for _ in range(50):
            x = x + x * 0.01
        return x

    megabyte = np.ones((256, 1024), np.float32)
    program = compiled(long_chain, megabyte)
    tracemalloc.start()
    program.run(STATES, batch(0, 256))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 6 * megabyte.nbytes


def test_step_without_output_rows_gives_an_empty_result():
    weight = Tensor.from_array("w", np.ones((3, 2)))
    norm = Tensor.from_array("norm", np.ones(2))
    program = compiled(lambda g, x: g.silu(g.linear(g.layer_norm(x, norm, 0.1), weight)), [[1, 2]])
    step = attrs.evolve(batch(0, 1), output_rows=ints([]))
    assert program.run(STATES, step).values.shape == (0, 3)
    assert program.run(STATES, attrs.evolve(step, readout=Readout.LOGPROBS)).logprobs.size == 0


def test_device_other_than_the_processor_is_refused():
    with pytest.raises(BackendError, match="not on 'cuda:0'"):
        compiled(lambda g, x: x, [[1.0]], device="cuda:0")

"""Every instruction set and weight type against NumPy, at sizes that end each loop awkwardly."""

import math

import numpy as np
import pytest

from inferloom import Graph, ops
from inferloom._graph.planning import DECODER, STATES
from inferloom.backend import Readout
from inferloom.registry import discover
from inferloom.tensor import Tensor
from inferloom_cpu import _native
from support.programs import driving, evaluate, given

# Where a block keeps its float16 fields. All its other bytes may hold anything.
HALVES = {
    **dict.fromkeys(["Q4_0", "Q5_0", "Q8_0", "IQ4_NL", "IQ4_XS", "Q1_0", "Q2_0"], (0,)),
    **dict.fromkeys(["IQ1_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"], (0,)),
    **dict.fromkeys(["Q4_1", "Q5_1", "Q4_K", "Q5_K"], (0, 2)),
    **{"Q2_K": (80, 82), "Q3_K": (108,), "Q6_K": (208,), "TQ1_0": (52,), "TQ2_0": (64,)},
    **dict.fromkeys(["IQ1_M", "MXFP4", "NVFP4"], ()),
}
FLOAT_TYPES = ["F32", "F16", "BF16", "F8_E4M3"]
GRID_TYPES = [name for name in HALVES if name.startswith(("IQ1", "IQ2", "IQ3"))]
every_type = pytest.mark.parametrize("type_name", [*FLOAT_TYPES, *HALVES])


def matrix_of(type_name, raw):
    kind = discover().weight_types[type_name]
    shape = (len(raw), raw.shape[1] // kind.block_bytes * kind.block_size)
    return Tensor(name="w", shape=shape, type=kind, read=lambda a, b: raw[a:b])


def random_matrix(rng, type_name, rows, columns, fill=None):
    weight_type = discover().weight_types[type_name]
    if type_name in FLOAT_TYPES and weight_type.quantize:
        values = rng.standard_normal((rows, columns), np.float32)
        return matrix_of(type_name, weight_type.quantize(values))
    shape = (rows, columns // weight_type.block_size, weight_type.block_bytes)
    blocks = rng.integers(256, size=shape, dtype=np.uint8)
    if fill is not None:
        blocks[:] = np.resize(fill, rows)[:, None, None]
    for at in HALVES.get(type_name, ()):
        halves = rng.uniform(-0.01, 0.01, (*shape[:2], 1)).astype(np.float16)
        blocks[..., at : at + 2] = halves.view(np.uint8)
    if type_name == "IQ1_M":
        blocks[..., 55] &= 0xBF  # the top bit of its scale's exponent
    elif type_name == "MXFP4":
        blocks[..., 0] = rng.integers(120, 128, shape[:2])
    elif type_name == "F8_E4M3":
        blocks[blocks & 0x7F == 0x7F] = 0  # NaNs
    return matrix_of(type_name, blocks.reshape(rows, -1))


def activation_limit(device, type_name):
    """Winograd's product adds a weight to an activation, within a byte."""
    limits = {"Q4_0": 120, "Q4_1": 120, "Q4_K": 120, "Q5_0": 112, "Q5_1": 112, "Q5_K": 112}
    return (limits | {"MXFP4": 115}).get(type_name, 127) if device == "avx512zen" else 127


def exactly_quantizable(rng, rows, columns, limit=127):
    """Each run of 32 is a power of two times integers up to `limit`, even when summed in pairs."""
    runs = rng.integers(-(limit // 2), limit // 2 + 1, (rows, columns // 32, 32)).astype(np.float32)
    runs[..., 6:8] = (limit, -9)
    return (runs * 2.0 ** rng.integers(-3, 4, (*runs.shape[:2], 1))).reshape(rows, columns)


def assert_product(actual, x, matrix, tolerance):
    weights = matrix.to_numpy().astype(np.float64)
    error = np.abs(actual - x @ weights.T)
    assert (error <= tolerance * (np.abs(x) @ np.abs(weights).T) + 1e-30).all()


def test_every_type_has_kernels_and_is_tested_here():
    assert {*FLOAT_TYPES, *HALVES} == set(_native.TYPES) == set(discover().weight_types)


@every_type
def test_a_product_is_exact_and_the_same_in_every_tile(rng, product_device, type_name):
    device = product_device
    # The rows make several streams and end inside a group,
    # and 2,304 columns inside a second panel.
    columns = 2307 if type_name in FLOAT_TYPES else 2304
    matrix = random_matrix(rng, type_name, 77 if device == "generic" else 301, columns)
    x = exactly_quantizable(rng, 43, 2336, activation_limit(device, type_name))[:, :columns]
    value = given(x)
    with driving(value.graph.linear(value, matrix), device=device, threads=2) as driver:
        whole = driver.values(STATES, {"a": np.arange(43)})
        # With 8-bit weights AVX2 may be off by 8 * 7 in a run whose terms add up to about 65,000.
        drops_bits = device == "avx2" and type_name in ("Q8_0", "IQ4_NL", "IQ4_XS")
        assert_product(whole, x, matrix, 1e-3 if drops_bits else 1e-6)
        # Runs on two rows, then on one, take the first read pattern that is yet to be timed.
        for first, count in enumerate((2, 1, 2, 1, 2, 1, *range(3, 10), 26)):
            rows = np.arange(first, first + count)
            np.testing.assert_array_equal(driver.values(STATES, {"a": rows}), whole[rows])


def test_8_bit_products_lose_little_more_than_plain_rounding_and_lean_no_way(rng, device):
    x = rng.standard_normal((40, 4096), np.float32)
    q8_0 = discover().weight_types["Q8_0"]
    matrix = Tensor.from_array("w", rng.standard_normal((64, 4096))).converted(q8_0)
    weights = matrix.to_numpy().astype(np.float64).T
    value = given(x)
    error = evaluate(value.graph.linear(value, matrix), 40, device=device) - x @ weights
    plain = (q8_0.dequantize(q8_0.quantize(x)) - x) @ weights
    assert error.std() < (1.4 if device == "avx2" else 1.05) * plain.std()
    assert abs(error.mean()) < 0.08 * error.std()


@pytest.mark.parametrize("type_name", HALVES)
def test_extreme_weights_and_activations_overflow_no_sum(rng, product_device, type_name):
    matrix = random_matrix(rng, type_name, 4, 256, fill=[0x00, 0x7F, 0x80, 0xFF])
    signs = [[1], [-1], [1, -1], [1, 1, -1, -1], [1, 0], [0]]
    x = np.array([np.resize(signs[row % len(signs)], 256) for row in range(30)], np.float32)
    value = given(x)
    product = value.graph.linear(value, matrix)
    for count in (6, 30):
        assert_product(evaluate(product, count, device=product_device), x[:count], matrix, 1e-2)


@every_type
def test_a_lookup_gives_the_dequantized_row(rng, device, type_name):
    matrix = random_matrix(rng, type_name, 37, 512)
    graph = Graph()
    expected = matrix.to_numpy()
    actual = evaluate(graph.lookup(graph.tokens, matrix), 37, device=device)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=3e-7 * np.abs(expected).max())


@pytest.mark.parametrize("type_name", GRID_TYPES)
def test_every_entry_of_a_grid_reads_exactly(rng, device, type_name):
    # Each entry of the largest grid comes up 32 times on average.
    matrix = random_matrix(rng, type_name, 32, 16384)
    graph = Graph()
    actual = evaluate(graph.lookup(graph.tokens, matrix), 32, device=device)
    np.testing.assert_array_equal(actual, matrix.to_numpy())


@pytest.mark.parametrize("type_name", GRID_TYPES)
def test_the_heaviest_entries_of_a_grid_overflow_no_sum(rng, device, type_name):
    # Activations that follow a row's signs give that row its largest sums.
    matrix = random_matrix(rng, type_name, 64, 1024)
    x = np.sign(matrix.to_numpy())
    value = given(x)
    actual = evaluate(value.graph.linear(value, matrix), 64, device=device)
    assert_product(actual, x, matrix, 1e-6)


@pytest.mark.parametrize(
    ("type_name", "rest"), [("F8_E4M3", []), ("MXFP4", [0x91] * 16), ("NVFP4", [0x91] * 35)]
)
def test_every_value_of_a_one_byte_float_reads_as_it_should(device, type_name, rest):
    matrix = matrix_of(type_name, np.array([[byte, *rest] for byte in range(256)], np.uint8))
    expected = matrix.to_numpy()
    graph = Graph()
    rows = evaluate(graph.lookup(graph.tokens, matrix), 256, device=device)
    first = given(np.eye(1, matrix.columns))
    (column,) = evaluate(first.graph.linear(first, matrix), 1, device=device)
    # MXFP4's two smallest scales are not normal floats, and count as zero.
    np.testing.assert_allclose(rows, expected, rtol=0, atol=1e-38)
    np.testing.assert_allclose(column, expected[:, 0], rtol=1e-5, atol=2e-38)


@pytest.mark.parametrize("type_name", ["F16", "Q4_0", "Q8_0", "MXFP4", "IQ2_S"])
def test_a_nan_reaches_its_own_row_and_no_other(rng, device, type_name):
    x = rng.standard_normal((5, 256), np.float32)
    x[2, 40] = np.nan
    value = given(x)
    product = value.graph.linear(value, random_matrix(rng, type_name, 9, 256))
    is_nan = np.isnan(evaluate(product, 5, device=device))
    assert is_nan[2].all() and is_nan.sum() == 9


@pytest.mark.parametrize("kind", ["silu", "relu", "tanh", "gelu_erf", "gelu_tanh", "sigmoid"])
def test_an_activation_holds_over_the_whole_range(device, kind):
    wide = np.geomspace(1e-30, 1e30, 200)
    x = np.concatenate([np.linspace(-12, 12, 1001), wide, -wide]).astype(np.float32)
    exact = x.astype(np.float64)
    expected = {
        "silu": exact * (1 + np.tanh(exact / 2)) / 2,
        "relu": np.maximum(exact, 0),
        "tanh": np.tanh(exact),
        "sigmoid": (1 + np.tanh(exact / 2)) / 2,
        "gelu_erf": exact * np.vectorize(math.erfc)(-exact / 2**0.5) / 2,
        "gelu_tanh": exact * (1 + np.tanh((2 / np.pi) ** 0.5 * (exact + 0.044715 * exact**3))) / 2,
    }[kind]
    value = given([x])
    actual = evaluate(getattr(value.graph, kind)(value), 1, device=device)[0]
    np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=5e-7)


@pytest.mark.parametrize("kind", ["softplus", "exp"])
def test_softplus_and_exp_keep_their_precision_near_zero(device, kind):
    x = np.linspace(-80, 80, 4001, dtype=np.float32)
    value = given([[*x, -1e30, np.inf, np.nan]])
    (actual,) = evaluate(getattr(value.graph, kind)(value), 1, device=device)
    exact = np.exp(x.astype(np.float64))
    expected = [*(exact if kind == "exp" else np.log1p(exact)), 0, np.inf, np.nan]
    np.testing.assert_allclose(actual, expected, rtol=6e-6)


@pytest.mark.parametrize("width", [1, 127, 128, 513, 1100])
def test_readouts_find_the_first_maximum_wherever_it_lies(rng, device, width):
    x = rng.standard_normal((7, width), np.float32)
    x[1, -1] = x[2, 0] = x[3, width // 2] = x[3, -1] = 50
    x[4, : width - 1] = -np.inf
    x[5, width // 3] = x[6, -1] = np.nan
    with driving(given(x), device=device) as driver:
        targets = np.full(7, width - 1)
        result = driver.step(STATES, {"a": range(7)}, readout=Readout.LOGPROBS, targets=targets)
    assert result.argmax.tolist() == [*x[:5].argmax(1), -1, -1]
    expected = x[:5, -1] - np.logaddexp.reduce(x[:5].astype(np.float64), axis=1)
    np.testing.assert_allclose(result.logprobs[:5], expected, rtol=1e-6, atol=1e-6)


def attention_over(rng, length, heads, kv_heads, head_size, **settings):
    x = given(rng.standard_normal((length, (heads + 2 * kv_heads) * head_size), np.float32))
    parts = x.graph.split(x, [count * head_size for count in (heads, kv_heads, kv_heads)])
    shape = {"heads": heads, "kv_heads": kv_heads, "head_size": head_size}
    return x.graph.attention(*parts, ops.Attention(**shape, **settings))


BIASES = {
    "alibi_slopes": np.array([0.5, 0.001]),
    "relative_bias": np.linspace(-2, 2, 2 * 61).reshape(2, 61) ** 3,
    "soft_cap": 3.0,
}


def sinks_for(heads):
    """Around the logarithm of the weights' sum, where a sink matters most."""
    return np.linspace(3, 8, heads)


with_and_without_sinks = pytest.mark.parametrize("has_sinks", [False, True], ids=["no", "sinks"])


@pytest.mark.parametrize("kind", ["causal", "bidirectional"])
@pytest.mark.parametrize(
    "settings",
    [{}, {"window": 70}, BIASES, {"sinks": sinks_for(2)}],
    ids=["plain", "window", "bias", "sinks"],
)
def test_attention_over_several_spans(rng, device, kind, settings):
    value = attention_over(rng, 531, 2, 1, 10, kind=kind, **settings)
    expected = evaluate(value, 531, backend="numpy")
    np.testing.assert_allclose(evaluate(value, 531, device=device), expected, atol=1e-5)


def test_sinks_far_from_the_scores_overflow_nothing(rng, device):
    value = attention_over(rng, 40, 4, 2, 8, sinks=np.array([-1e30, -200, 200, 1e30]))
    heads = evaluate(value, 40, device=device)
    np.testing.assert_allclose(heads, evaluate(value, 40, backend="numpy"), atol=1e-5)
    assert heads[:, :16].all() and not heads[:, 16:].any()


@with_and_without_sinks
@pytest.mark.parametrize(
    ("cache", "heads", "head_size", "window", "tolerance"),
    [
        (("f32", "f32"), 5, 9, None, 1e-5),
        (("f16", "f16"), 3, 40, None, 4e-3),
        (("q8_0", "f16"), 1, 64, 45, 4e-2),
        (("f32", "q8_0"), 2, 64, 300, 4e-2),
    ],
)
def test_cached_attention_is_the_same_in_any_chunks_on_any_threads(
    rng, device, cache, heads, head_size, window, tolerance, has_sinks
):
    sinks = sinks_for(heads) if has_sinks else None
    value = attention_over(rng, 530, heads, 1, head_size, window=window, sinks=sinks)
    settings = {"output": "logits", "device": device, "key_type": cache[0], "value_type": cache[1]}
    tokens = np.arange(530)
    with driving(value, **settings) as driver:
        whole = driver.values(DECODER, {"a": tokens})
    np.testing.assert_allclose(whole, evaluate(value, 530, backend="numpy"), atol=tolerance)

    cuts = [1, 3, 31, 33, 253, 255, 256, 257, 261, 510, 511, 514, 515, 520, 529]
    with driving(value, threads=3, **settings) as driver:
        for chunk in np.split(tokens, cuts):
            actual = driver.values(DECODER, {"a": chunk, "other": [7]})[:-1]
            np.testing.assert_array_equal(actual, whole[chunk])


@pytest.mark.parametrize(("cache", "tolerance"), [("f32", 1e-5), ("f16", 4e-3), ("q8_0", 4e-2)])
def test_latent_attention_is_the_same_in_any_chunks_on_any_threads(rng, device, cache, tolerance):
    x = given(rng.standard_normal((300, 4 * 96), np.float32))
    latent = ops.Attention(heads=3, kv_heads=1, head_size=96, value_size=40, is_latent=True)
    value = x.graph.attention(*x.graph.split(x, [3 * 96, 96]), None, latent)
    # The values are part of the keys, so their own type has no say.
    settings = {"output": "logits", "device": device, "key_type": cache, "value_type": "f32"}
    tokens = np.arange(300)
    with driving(value, **settings) as driver:
        whole = driver.values(DECODER, {"a": tokens})
    np.testing.assert_allclose(whole, evaluate(value, 300, backend="numpy"), atol=tolerance)
    with driving(value, threads=3, **settings) as driver:
        for chunk in np.split(tokens, [1, 17, 33, 255, 257, 258, 299]):
            np.testing.assert_array_equal(driver.values(DECODER, {"a": chunk}), whole[chunk])


@with_and_without_sinks
@pytest.mark.parametrize("window", [None, 300])
def test_sequences_of_unlike_lengths_are_the_same_on_any_threads(rng, device, window, has_sinks):
    sinks = sinks_for(4) if has_sinks else None
    value = attention_over(rng, 1100, 4, 2, 16, window=window, sinks=sinks)
    lengths = {"short": 3, "long": 1070, "middling": 520, "one span": 200}
    steps = [
        {name: np.arange(length) for name, length in lengths.items()},
        {"short": [5], "long": [9], "middling": [6, 7], "one span": [8]},
        {"short": np.arange(60), "long": np.arange(20), "middling": [1]},
    ]
    results = []
    for threads in (1, 5):
        with driving(value, output="logits", device=device, threads=threads) as driver:
            results.append(np.vstack([driver.values(DECODER, step) for step in steps]))
    np.testing.assert_array_equal(*results)


def test_uncached_attention_with_sinks_is_the_same_in_any_batch_on_any_threads(rng, device):
    value = attention_over(rng, 600, 4, 2, 16, kind="bidirectional", sinks=sinks_for(4))
    tokens = np.arange(600)
    with driving(value, device=device) as driver:
        alone = driver.values(STATES, {"a": tokens})
    with driving(value, device=device, threads=5) as driver:
        np.testing.assert_array_equal(driver.values(STATES, {"b": [7, 8], "a": tokens})[2:], alone)


def test_the_f16_cache_rounds_as_numpy_does(device):
    halves = np.arange(0x7BFF, dtype=np.uint16)[::7].view(np.float16)
    ties = (halves.astype(np.float32) + np.nextafter(halves, np.float16(np.inf))) / 2
    values = np.concatenate([halves, ties, -np.nextafter(ties, np.float32(np.inf)), [65519, 7e4]])
    v = given([values])
    nothing = v * 0.0
    single = ops.Attention(heads=1, kv_heads=1, head_size=len(values))
    with driving(
        v.graph.attention(nothing, nothing, v, single), output="logits", device=device
    ) as d:
        actual = d.values(DECODER, {"a": [0]})[0]
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(actual, values.astype(np.float16))


def quantized_attention(rng, rows, **attention):
    """With the cache "f16" beside a quantized matrix, which makes attention use integers."""
    q8_0 = discover().weight_types["Q8_0"]
    x = given(rows)
    g = x.graph
    idle = Tensor.from_array("w", rng.standard_normal((len(rows), 32))).converted(q8_0)
    size = rows.shape[1] // 7
    parts = g.split(x, [5 * size, size, size])
    found = g.attention(*parts, ops.Attention(heads=5, kv_heads=1, head_size=size, **attention))
    return g.concatenate(found, g.lookup(g.tokens, idle))


@pytest.mark.parametrize("size", [20, 64, 160])
@pytest.mark.parametrize("cache_type", ["f16", "q8_0", "q4_0"])
def test_integer_attention_has_the_same_bits_in_any_steps(rng, device, cache_type, size):
    size = size if cache_type == "f16" else -(-size // 32) * 32
    value = quantized_attention(rng, rng.standard_normal((300, 7 * size), np.float32), window=270)
    types = {"key_type": cache_type, "value_type": cache_type}
    with driving(value, output="logits", device=device, threads=2, **types) as driver:
        whole = driver.values(DECODER, {"whole": np.arange(300)})
        steps = np.split(np.arange(300), [1, 2, 17, 33, 34, 250, 257, 258, 299])
        parts = [driver.values(DECODER, {"parts": step}) for step in steps]
    np.testing.assert_array_equal(np.concatenate(parts), whole)


@pytest.mark.parametrize("kind", ["normal", "outliers", "constant", "zero"])
@pytest.mark.parametrize("size", [20, 128])
def test_16_bit_integer_attention_stays_near_float32(rng, device, size, kind):
    rows = rng.standard_normal((300, 7 * size), np.float32)
    if kind == "outliers":
        rows[:, 5 * size + 3] += 30
        rows[::7, 6 * size :] *= 100
    elif kind != "normal":  # every product is as large as it can be, or there is no scale
        rows[:] = 3 * (kind == "constant")
    value = quantized_attention(rng, rows)

    def run(cache_type):
        types = {"key_type": cache_type, "value_type": cache_type}
        with driving(value, output="logits", device=device, **types) as driver:
            return driver.values(DECODER, {"a": np.arange(300)})[:, : 5 * size]

    found, exact = run("f16"), run("f32")
    errors = np.linalg.norm(found - exact, axis=1)
    # A constant weight of 128 units is rounded the same way in every position.
    assert (errors <= (5e-3 if kind == "constant" else 2e-3) * np.linalg.norm(exact, axis=1)).all()
    assert errors.any() or kind == "zero"


@pytest.mark.parametrize("cache_type", ["f16", "q8_0", "q4_0"])
def test_integer_attention_passes_a_nan_on_but_not_to_a_pages_next_owner(rng, device, cache_type):
    rows = rng.standard_normal((40, 7 * 32), np.float32)
    rows[39, 5 * 32 :] = np.nan
    types = {"key_type": cache_type, "value_type": cache_type}
    with driving(quantized_attention(rng, rows), output="logits", device=device, **types) as driver:
        assert np.isnan(driver.values(DECODER, {"old": [39] * 64 + [0]})[-1, :160]).all()
        driver.release("old")
        assert np.isfinite(driver.values(DECODER, {"new": np.arange(35)})).all()


@pytest.mark.parametrize("tokens", [1, 2])
def test_a_wide_row_is_the_same_when_threads_share_its_columns(rng, device, tokens):
    x = given(rng.standard_normal((2, 32), np.float32))
    g, width = x.graph, 8224
    gate, up = (g.linear(x, Tensor.from_array("", rng.normal(size=(width, 32)))) for _ in "gu")
    gated = g.clamp(g.silu(gate) * up * rng.normal(size=width), high=9.0) + up
    down = Tensor.from_array("", rng.normal(size=(40, width))).converted(
        discover().weight_types["Q4_0"]
    )
    value = g.linear(gated, down)

    alone, shared = (evaluate(value, tokens, device=device, threads=n) for n in (1, 5))
    np.testing.assert_array_equal(shared, alone)

import subprocess
import sys

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from inferloom.errors import InvalidInput
from inferloom.registry import discover
from support import llama_cpp

WEIGHT_TYPES = discover().weight_types
LIKE_GGUF = ["F32", "F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1"]
K_QUANT_BITS = {"Q4_K": 4, "Q5_K": 5, "Q6_K": 6}
LOSSY = [*LIKE_GGUF[1:], *K_QUANT_BITS]
NEWER_THAN_GGUF = ["Q1_0", "Q2_0", "F8_E4M3"]
# The `gguf` in llama.cpp's source tree is ahead of the released package.
DEQUANTIZE_WITH_LLAMA_CPP = """
import sys
source, name, raw = sys.argv[1:]
sys.path.insert(0, source)
import gguf, numpy
rows = numpy.frombuffer(bytes.fromhex(raw), numpy.uint8).reshape(2, -1)
sys.stdout.buffer.write(gguf.dequantize(rows, gguf.GGMLQuantizationType[name]).tobytes())
"""

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning:inferloom_quants")


def round_trip(name, values):
    """Quantize with ours, and read back with `gguf`."""
    return gguf.dequantize(WEIGHT_TYPES[name].quantize(values), gguf.GGMLQuantizationType[name])


@pytest.mark.parametrize("kind", gguf.GGMLQuantizationType, ids=lambda kind: kind.name)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # random bytes include NaNs
def test_the_types_are_those_that_gguf_can_dequantize(kind, rng):
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    raw = rng.integers(256, size=(3, 2 * block_bytes), dtype=np.uint8)
    try:
        expected = gguf.dequantize(raw, kind)
    except NotImplementedError:
        assert (kind.name in WEIGHT_TYPES) == (kind.name in NEWER_THAN_GGUF)
        return

    ours = WEIGHT_TYPES[kind.name]
    unaligned = np.frombuffer(b"\0" + raw.tobytes(), np.uint8)[1:].reshape(raw.shape)
    assert (ours.gguf_id, ours.block_size, ours.block_bytes) == (kind, block_size, block_bytes)
    np.testing.assert_array_equal(ours.dequantize(unaligned), expected, strict=True)


@pytest.mark.reference
@pytest.mark.parametrize("name", NEWER_THAN_GGUF)
def test_the_newest_types_read_as_in_llama_cpp(name, rng):
    raw = rng.permutation(np.arange(18 * 256).astype(np.uint8)).reshape(2, -1)
    arguments = [llama_cpp.source() / "gguf-py", name, raw.tobytes().hex()]
    theirs = subprocess.check_output([sys.executable, "-c", DEQUANTIZE_WITH_LLAMA_CPP, *arguments])

    expected = np.frombuffer(theirs, np.float32).reshape(2, -1)
    with np.errstate(invalid="ignore"):  # some scales are NaNs
        np.testing.assert_array_equal(WEIGHT_TYPES[name].dequantize(raw), expected, strict=True)


@pytest.mark.parametrize("name", [*LIKE_GGUF, "MXFP4"])
@settings(max_examples=20)
@given(
    steps=arrays(np.int16, (2, 64), elements=st.integers(-300, 300)),  # so that ties are common
    scale=st.sampled_from([0.5, 1e-3, 0.1234567, 1e-9, 100.0]),
)
def test_awkward_blocks_get_the_bytes_that_gguf_gives_them(name, steps, scale):
    values = steps * np.float32(scale)

    expected = gguf.quantize(values, gguf.GGMLQuantizationType[name])

    assert WEIGHT_TYPES[name].quantize(values).tobytes() == expected.tobytes()


@pytest.mark.parametrize("name", LOSSY)
def test_a_row_is_stored_the_same_whatever_rows_come_with_it(name, rng):
    values = rng.standard_normal((515, 512), np.float32)  # more than is quantized at once
    quantize = WEIGHT_TYPES[name].quantize

    whole = quantize(np.asfortranarray(values))

    np.testing.assert_array_equal(whole[:3], quantize(values[:3]))
    np.testing.assert_array_equal(whole[-1:], quantize(values[-1:]))


@pytest.mark.parametrize(("name", "bits"), K_QUANT_BITS.items())
@settings(max_examples=30)
@given(
    steps=arrays(np.int16, (1, 256), elements=st.integers(-1000, 1000)),
    scale=st.sampled_from([1e-7, 1e-5, 1e-3, 1.0, 100.0]),
    shift=st.sampled_from([0, 1000, -1000]),
)
def test_a_k_quant_is_never_off_by_more_than_two_steps(name, bits, steps, scale, shift):
    values = (steps + shift) * np.float32(scale)
    step = 2 * np.abs(values).max() / 2**bits
    smallest_half = 2.0**-24

    assert np.abs(round_trip(name, values) - values).max() <= 2 * step + smallest_half


@pytest.mark.parametrize("name", LOSSY)
@pytest.mark.parametrize("value", [0, 1e-42])
def test_zeros_and_denormals_come_back_as_zeros(name, value):
    assert not round_trip(name, np.full((2, 256), value, np.float32)).any()


@pytest.mark.parametrize("name", LOSSY)
@pytest.mark.parametrize(
    ("value", "message"),
    [(np.nan, "not finite"), (-np.inf, "not finite"), (3.4e38, "range"), (-3.4e38, "range")],
)
def test_a_value_that_cannot_be_stored_is_an_error(name, value, message, rng):
    values = rng.standard_normal((2, 256), np.float32)
    values[1, 77] = value

    with pytest.raises(InvalidInput, match=message):
        WEIGHT_TYPES[name].quantize(values)


@pytest.mark.parametrize("name", LOSSY)
@pytest.mark.parametrize("exponent", range(3, 38, 2))
def test_a_huge_value_is_kept_or_refused_but_never_garbled(name, exponent, rng):
    values = rng.standard_normal((1, 256), np.float32)
    values[0, 77] = 10.0**exponent
    try:
        kept = round_trip(name, values)[0, 77]
    except InvalidInput:
        assert exponent >= 5  # 16-bit floats reach 65,504
    else:
        assert kept == pytest.approx(10.0**exponent, rel=0.05)

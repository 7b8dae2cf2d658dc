"""What the caches of integers hold, beside llama.cpp's own quantizers."""

import gguf
import numpy as np
import pytest

from inferloom import Graph, ops
from inferloom._graph.planning import DECODER
from inferloom.registry import discover
from inferloom.testing._trial import Trial, as_logits, given
from support.references import ALL_BACKENDS


@pytest.mark.parametrize("backend", ALL_BACKENDS)
@pytest.mark.parametrize("cache_type", ["q8_0", "q4_0"])
def test_values_are_rounded_as_llama_cpp_rounds_them(backend, cache_type, request):
    if backend == "cuda":
        request.getfixturevalue("gpu")
    trial, g = Trial(backend, discover(), device=None, threads=1), Graph()
    rows = trial.normal(9, 128)
    rows[0, :32], rows[1, :32] = 0, -np.abs(rows[1, :32])
    x = given(g, rows)
    # A sequence of one token attends to its own value alone.
    value = g.attention(x, x, x, ops.Attention(heads=2, kv_heads=2, head_size=64))
    with trial.drive(g, as_logits(value), key_type=cache_type, value_type=cache_type) as driver:
        found = driver.values(DECODER, {str(token): [token] for token in range(len(rows))})
    kind = gguf.GGMLQuantizationType[cache_type.upper()]
    expected = gguf.dequantize(gguf.quantize(rows, kind), kind)
    if backend == "cuda":  # whose tensor cores read the cache as float16
        expected = expected.astype(np.float16)
    np.testing.assert_allclose(found, expected, atol=1e-5)

"""Convolutions and scans give the same bits in any chunks and batches, on any threads."""

import numpy as np
import pytest

from inferloom import ops
from inferloom._graph.planning import DECODER
from inferloom.tensor import Tensor
from support.programs import driving, evaluate, given

LENGTH = 560  # more than a block of rows


def mixer(rng, *, taps, is_delta, value_size):
    """As in Qwen3.5, but with a row op before the convolution, as in LFM2."""
    scan = ops.Scan(heads=3, key_heads=1, key_size=20, value_size=value_size, is_delta=is_delta)
    widths = [20, 20, 3 * value_size, 3, 3]
    x = given(rng.standard_normal((LENGTH, sum(widths))))
    g = x.graph
    weight = Tensor.from_array("taps", rng.standard_normal((x.width, taps)) / taps)
    q, k, v, decay, rate = g.split(g.silu(g.convolve(g.tanh(x), weight)), widths)
    return g.scan(q, k, v, g.softplus(decay) * -0.1, g.sigmoid(rate), scan)


@pytest.mark.parametrize(
    ("taps", "is_delta", "value_size"), [(4, True, 64), (7, True, 40), (2, False, 45)]
)
def test_a_sequence_is_the_same_however_it_is_run(rng, device, taps, is_delta, value_size):
    value = mixer(rng, taps=taps, is_delta=is_delta, value_size=value_size)
    tokens = np.arange(LENGTH)
    whole = evaluate(value, LENGTH, device=device)
    np.testing.assert_allclose(whole, evaluate(value, LENGTH, backend="numpy"), atol=1e-5)

    with driving(value, output="logits", device=device, threads=3) as driver:
        for chunk in np.split(tokens, [1, 2, 5, 6, 7, 540, 541, 543]):
            step = {"before": [7, 8], "a": chunk, "after": [9]}
            np.testing.assert_array_equal(driver.values(DECODER, step)[2:-1], whole[chunk])


def test_sequences_that_end_in_different_blocks_all_keep_their_state(rng, device):
    value = mixer(rng, taps=4, is_delta=True, value_size=32)
    whole = evaluate(value, LENGTH, device=device)
    lengths = [300, 212, 511, 2, 40]  # the second ends with the first block
    with driving(value, output="logits", device=device, threads=2) as driver:
        driver.step(DECODER, {n: np.arange(n) for n in lengths}, output_rows=[])
        actual = driver.values(DECODER, {n: [n] for n in lengths})
    np.testing.assert_array_equal(actual, whole[lengths])

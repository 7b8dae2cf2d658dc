import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from inferloom import Logits, Tensor
from inferloom.sampling import largest


@given(
    size=st.sampled_from([1, 7, 2047, 2048, 5000]),
    count=st.integers(0, 1200),
    levels=st.sampled_from([2, 50, 10**6]),
    masked=st.sampled_from([0, 0.5, 0.999]),
)
def test_largest_equals_a_stable_sort(size, count, levels, masked):
    rng = np.random.default_rng(size + count)
    values = rng.integers(levels, size=size).astype(np.float32)
    values[rng.random(size) < masked] = -np.inf

    assert largest(values, count).tolist() == np.argsort(-values, kind="stable")[:count].tolist()


def test_narrowed_logits_still_know_their_tokens():
    logits = Logits(np.arange(10, dtype=np.float32) * 2)
    logits.keep(np.array([7, 2, 5]))
    logits.keep(logits.values > 4)

    indices, present = logits.locate([9, 7, 2])

    assert logits.tokens.tolist() == [5, 7]
    assert (logits.values[indices].tolist(), present.tolist()) == ([14], [False, True, False])


def test_tensor_views_equal_numpy_indexing(rng):
    array = rng.standard_normal((6, 4), np.float32)
    order = [4, 0, 5, 1]

    view = Tensor.from_array("w", array).take_rows(order).transposed().slice_rows(1, 3)

    np.testing.assert_array_equal(view.to_numpy(), array[order].T[1:3])
    np.testing.assert_array_equal(view.floats(1, 2), array[order].T[2:3])

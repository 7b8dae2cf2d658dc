"""The kernels that replace plain ones: their check on the GPU, and how they share work out."""

import itertools
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import inferloom
from inferloom import Attention, Graph, Tensor
from inferloom.backend import Batch
from inferloom.registry import discover
from inferloom.testing import _attention
from inferloom.testing._trial import Trial
from inferloom_cuda import _comparison
from inferloom_cuda._shares import Sharing
from support import programs
from support.conformance import CASES
from support.tiny_models import tiny_llama

FIND_FAULT = _comparison._find_fault
FAST_KERNELS = {
    "vector_product.cu for Q4_0": {"multiply_vector"},
    "tensor_product.cu for Q4_0": {"multiply_narrow_tiles", "multiply_wide_tiles"},
    "tensor_attention.cu for heads of 16": {"attend_shares"},
    "top_k.cu": {"top_k"},
}
VECTOR, TENSOR, ATTENTION, TOP_K = FAST_KERNELS


@pytest.fixture
def compare_only(gpu, monkeypatch):
    """The others pass unseen, which saves time."""

    def choose(*names):
        def find_fault(module, *rest):
            return FIND_FAULT(module, *rest) if _comparison._name_of(module) in names else None

        monkeypatch.setattr(_comparison, "_find_fault", find_fault)

    return choose


def load(backend="cuda"):
    checkpoint, q4_0 = tiny_llama(layers=1), discover().weight_types["Q4_0"]
    matrices = {k: v.converted(q4_0) for k, v in checkpoint.tensors.items() if len(v.shape) == 2}
    return inferloom.load(checkpoint.with_tensors(matrices), backend=backend)


def job(model):
    tokens = model.generate([1, 2], max_tokens=3, seed=0, top_k=2, temperature=0.01).tokens
    return tokens, model.logits(range(20))


def test_sound_kernels_are_compared_once_and_used(gpu, compare_only, caplog):
    compare_only(*FAST_KERNELS)
    load().close()
    assert set().union(*FAST_KERNELS.values(), {"multiply_several", "attend"}) <= set(gpu.calls)
    gpu.calls.clear()
    with load() as model:
        assert set(gpu.calls) == {"compile"}
        job(model)
    assert set().union(*FAST_KERNELS.values()) <= set(gpu.calls)
    assert not caplog.records


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        (VECTOR, "vector.sums[half][chunk] = scale * sum", "vector.sums[half][chunk] = 0"),
        (VECTOR, "expert = product.expert_of(pair);", "expert = 0;"),
        (TENSOR, "a[f][1], {b.z, b.w}", "a[f][1], {b.w, b.z}"),
        (TENSOR, "factor = previous / largest", "factor = 1"),
        (TENSOR, "split < gridDim.y", "split < gridDim.y - 1"),
        (TENSOR, "count < PAIRS && tile", "count < 16 && tile"),
        (TENSOR, "constexpr int FRAGMENTS", "#error no such instruction\nconstexpr int FRAGMENTS"),
        (ATTENTION, "load_transposed_fragments(&", "load_fragments(&"),
        (ATTENTION, "weight_sums[side] *= rescale", ""),
        (ATTENTION, "sums[j] * rescale + values", "sums[j] + values"),
        (ATTENTION, "share.index == share.count - 1", "share.index == share.count"),
        (ATTENTION, "wait_for_copies();\n        __syncthreads(); // the v", "__syncthreads(); //"),
        (TOP_K, "own = next;", ""),
    ],
    ids=lambda text: re.sub(r"\W+", "-", text)[:24],
)
def test_a_planted_fault_is_caught_and_plain_kernels_take_over(
    gpu, compare_only, edit_kernels, caplog, name, old, new
):
    compare_only(name)
    edit_kernels(old, new)
    with load() as model, load("numpy") as reference:
        gpu.calls.clear()
        (tokens, logits), (expected_tokens, expected) = job(model), job(reference)

    (record,) = caplog.records
    assert re.search(f"On cuda:0, {name} (disagrees|cannot run)", record.message)
    unused = {each for each, kernels in FAST_KERNELS.items() if not kernels & set(gpu.calls)}
    assert unused == {name}
    assert tokens == expected_tokens
    assert np.abs(logits - expected).max() < 0.02 * expected.std()


@pytest.mark.parametrize("dead", [0.0, 1e-7])
@pytest.mark.parametrize("is_sound", [True, False])
def test_dead_weights_neither_hide_a_fault_nor_pass_for_one(
    gpu, compare_only, edit_kernels, caplog, rng, dead, is_sound
):
    """Float16 cannot hold the tiny ones, and with zeros any kernel agrees."""
    compare_only("tensor_product.cu for BF16")
    if not is_sound:
        edit_kernels("a[f][1], {b.z, b.w}", "a[f][1], {b.w, b.z}")
    large, small = rng.standard_normal((64, 32)), dead * rng.standard_normal((4, 64))
    large[32:48] *= dead
    x = programs.given(np.ones((1, 32), np.float32))
    for values in (large, small):
        matrix = Tensor.from_array("matrix", values).converted(discover().weight_types["BF16"])
        x = x.graph.linear(x, matrix)
    with programs.driving(x, backend="cuda"):
        assert len(caplog.records) == (0 if is_sound else 1)


@pytest.mark.parametrize(
    "case",
    [
        *("weights/Q4_K/linear", "weights/F16/linear", "experts/products/Q4_0"),
        *("block/gated_feed_forward/Q4_0", "cache/q4_0", "attention/cross/sinks"),
        *("cache/q8_0_keys_f16_values", "step/top_k/256_of_300"),
    ],
)
def test_the_plain_kernels_pass_the_suite_alone(gpu, monkeypatch, case):
    monkeypatch.setattr(_comparison, "_find_fault", lambda *_: "is left out")
    CASES[case].run("cuda")
    assert not set().union(*FAST_KERNELS.values()) & set(gpu.calls)


def test_products_split_their_columns_on_a_large_gpu(gpu):
    gpu.properties["multiProcessorCount"] = 132
    CASES["weights/Q4_K/linear"].run("cuda")
    assert (1, 5, 1) in gpu.grids


@pytest.mark.parametrize("multiprocessors", [1, 132])
@pytest.mark.parametrize(
    ("shape", "cache_type"),
    [
        ({"heads": 8, "kv_heads": 2, "head_size": 128}, "f16"),
        ({"heads": 3, "kv_heads": 1, "head_size": 256, "window": 70}, "q8_0"),
        ({"heads": 70, "kv_heads": 1, "head_size": 8, "window": 40}, "f16"),
    ],
    ids=["128", "256", "70 heads"],
)
def test_attention_by_shares(gpu, multiprocessors, shape, cache_type):
    gpu.properties["multiProcessorCount"] = multiprocessors
    trial = Trial("cuda", discover(), device=None, threads=1)
    steps = [{"a": 135}, {"a": 1, "b": 1}, {"b": 5, "a": 1}, {"a": 1, "b": 1}]
    value = _attention._attend(trial, Graph(), **shape)
    _attention._compare_steps(trial, value, trial.steps(*steps), cache_type, cache_type)
    assert gpu.calls["attend_shares"] and not gpu.calls["attend"]


def batch_of(sequences):
    """Each has the tokens before the step, and those in it."""
    positions = np.concatenate([np.arange(before, before + new) for before, new in sequences])
    none = np.zeros(0, np.int32)
    return Batch(
        **dict.fromkeys(("segments", "page_tables", "source_tables", "output_rows"), none),
        tokens=positions,
        positions=positions.astype(np.int32),
        starts=np.cumsum([0, *(new for _, new in sequences)], dtype=np.int32),
        source_lengths=np.array([1 + 3 * before for before, _ in sequences], np.int32),
    )


def test_a_deep_sequence_beside_a_prompt_is_shared_by_its_length(gpu):
    from inferloom_cuda._attention import sharing_of
    from inferloom_cuda._device import Device

    gpu.properties["multiProcessorCount"] = 132
    sharing = sharing_of(Attention(heads=32, kv_heads=8, head_size=128), Device(None))
    rows, first_keys, key_limits, *_ = sharing.shares(batch_of([(32_767, 1), (0, 256)])).T
    assert np.count_nonzero((rows == 0) & (key_limits > 0)) > 50
    assert (key_limits - first_keys).max() < 600


@given(
    st.lists(st.tuples(st.integers(0, 3000), st.integers(1, 40)), min_size=1, max_size=5),
    st.sampled_from(["causal", "bidirectional", "cross"]),
    st.sampled_from([1, 50, 1 << 30]),
    st.integers(1, 20),
    st.integers(1, 70),
)
def test_shares_hold_each_visible_key_once(sequences, kind, window, tokens_per_block, wanted):
    window = 1 << 30 if kind == "cross" else window
    sharing = Sharing(
        kind=kind, window=window, tokens_per_block=tokens_per_block, tile_keys=64, wanted=wanted
    )
    batch = batch_of(sequences)
    shares = [share for share in sharing.shares(batch).tolist() if share[4]]
    partials = [first + index for *_, index, count, first in shares if count > 1]
    assert len(set(partials)) == len(partials) and max(partials, default=0) < sharing.most_partials

    for (before, new), start in zip(sequences, batch.starts, strict=False):
        for token in range(new):
            position = before + token
            length = {"causal": position + 1, "cross": 1 + 3 * before}.get(kind, before + new)
            own = sorted(s[1:] for s in shares if s[0] == start + token - token % tokens_per_block)
            assert [s[2:4] for s in own] == [[index, len(own)] for index in range(len(own))]
            assert all(a[1] == b[0] < b[1] for a, b in itertools.pairwise(own))
            assert own[0][0] % 32 == 0 and own[0][0] <= max(0, position - window + 1)
            assert own[-1][1] >= min(length, position + window)

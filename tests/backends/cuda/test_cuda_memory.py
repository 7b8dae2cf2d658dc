"""Pages of each kind, and the ops that read them, on an emulated GPU."""

import numpy as np
import pytest

from inferloom import Graph
from inferloom._graph.planning import DECODER, STATES
from inferloom.backend import Plan, Settings, Slot
from inferloom.errors import BackendError
from inferloom.registry import discover
from inferloom.testing import _attention, _memory
from inferloom.testing._trial import SIXTEEN_BITS, Trial, as_logits
from support.programs import driving, given

MIB = 1 << 20
# Pages of 4.5 MiB, which the driver would round up to 6.
WIDE = (Slot(kv_heads=8, head_size=128),) * 36


@pytest.fixture
def trial(gpu):
    return Trial("cuda", discover(), device=None, threads=1)


def compiled(slots=(), states=()):
    plan = Plan(routines={}, slots=slots, states=states)
    return discover().backends["cuda"].compile(plan, Settings())


def test_two_graphs_serve_a_hybrid_however_its_rows_are_divided(trial, gpu, monkeypatch):
    """One is for steps in which each sequence has one row."""
    monkeypatch.setattr("inferloom_cuda._cache._SMALLEST_ALLOCATION", 1)
    g = Graph()
    latent = _attention._attend(trial, g, head_size=32, value_size=20, is_latent=True)
    outputs = as_logits(g.concatenate(_memory._hybrid(trial, g), latent))
    divisions = [{"a": 1, "b": 1, "c": 1}, {"a": 3}, {"b": 2, "d": 1}, {"c": 1, "a": 2}] * 3
    prompts, *steps = trial.steps({"a": 60, "b": 29, "c": 2}, *divisions)

    def script(driver):
        driver.step(DECODER, prompts)
        gpu.calls.clear()
        return [driver.values(DECODER, step) for step in steps]

    trial.compare(g, outputs, script, SIXTEEN_BITS)
    assert (gpu.calls["graph"], gpu.calls["scan"]) == (len(steps) - 2, 4)


@pytest.mark.parametrize(("size", "cache_type"), [(128, "f32"), (512, "q8_0")])
def test_real_heads_with_their_keys_split_as_on_a_large_gpu(trial, gpu, size, cache_type):
    gpu.properties["multiProcessorCount"] = 132
    value = _attention._attend(trial, Graph(), heads=2, kv_heads=1, head_size=size, window=40)
    steps = trial.steps({"a": 70}, {"a": 1, "b": 2})
    _attention._compare_steps(trial, value, steps, cache_type, cache_type)
    assert max(splits for _, _, splits in gpu.grids) == 32


def test_a_scan_whose_keys_take_a_whole_warp(trial):
    def build(key_size):
        return lambda *both: _memory._scan(*both, is_delta=True, key_size=key_size, value_size=1)

    _memory._cached(trial, build=build(135), tolerance=_memory._ALONG_A_SEQUENCE)
    with pytest.raises(BackendError, match=r"keys of up to 512 values.* have 513"):
        _memory._cached(trial, build=build(513))


@pytest.mark.parametrize("kind", ["full", "window", "state"])
def test_a_pool_that_cannot_grow_stays_as_it_was(gpu, rng, kind):
    slots = tuple(Slot(kv_heads=8, head_size=1024, kind=each) for each in ("full", "window"))
    pages = compiled(slots, states=(MIB // 4,)).pages_of_kind(kind)
    content = rng.integers(256, size=MIB, dtype=np.uint8)
    pages.reserve(2)
    pages.write(1, content)
    gpu.total_bytes = 5 * MIB

    with pytest.raises(BackendError, match=f"out of memory.* growing the cache's {kind} pages"):
        pages.reserve(6)

    assert gpu.used_bytes == 2 * MIB
    pages.reserve(4)
    pages.copy([(1, 3)])
    np.testing.assert_array_equal(pages.read(3), content)
    with pytest.raises(BackendError, match="1,048,576 bytes, not 5"):
        pages.write(0, content[:5])


def test_free_memory_leaves_out_what_a_full_step_has_yet_to_take(gpu):
    with driving(given(np.ones((1024, 32), np.float32)), backend="cuda") as driver:
        program = driver.program
        gpu.total_bytes = gpu.used_bytes + 9 * MIB
        assert program.free_memory() == 9 * MIB - 2 * 1024 * 32 * 4  # with a margin
        driver.step(STATES, {"a": range(1024)}, output_rows=[])
        assert program.free_memory() == gpu.total_bytes - gpu.used_bytes < 9 * MIB


def test_a_step_that_fits_only_without_a_margin_runs(gpu):
    table = np.ones((1024, 32), np.float32)
    with driving(given(table), backend="cuda") as driver:
        driver.values(STATES, {"a": range(1024)})
        needed = gpu.used_bytes
    gpu.total_bytes = needed - table.nbytes
    with driving(given(table), backend="cuda") as driver:
        np.testing.assert_array_equal(driver.values(STATES, {"a": range(1024)}), table)


def test_a_large_pool_grows_by_several_pages_while_there_is_room(gpu):
    program = compiled(WIDE)
    program.reserve_pages(48)
    program.reserve_pages(49)
    assert gpu.used_bytes == 51 * 4.5 * MIB
    gpu.total_bytes = gpu.used_bytes + 5 * MIB
    program.reserve_pages(52)
    assert gpu.used_bytes == 52 * 4.5 * MIB

"""What the program promises besides arithmetic: checked input, threads, memory and messages."""

import logging
import os
import subprocess
import sys
import threading
import time

import attrs
import numpy as np
import psutil
import pytest

import inferloom
from inferloom import ops
from inferloom._graph.planning import DECODER, STATES
from inferloom.backend import Aborted, Readout
from inferloom.errors import BackendError, InvalidInput, ModelClosed
from inferloom.tensor import F32, Tensor
from inferloom_cpu import _native
from inferloom_cpu._threads import count_for_linux
from support.programs import driving, evaluate, given
from support.tiny_models import tiny_llama
from support.waiting import wait_for


def self_attention(width=32, kind="causal"):
    x = given(np.random.default_rng(0).standard_normal((50, width)))
    return x.graph.attention(
        x, x, x, ops.Attention(heads=1, kv_heads=1, head_size=width, kind=kind)
    )


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"tokens": [1, 50, 2]}, "token id 50 is out of range: it must be from 0 to 49"),
        ({"tokens": [1, -1, 2]}, "token id -1"),
        ({"positions": [0, 1]}, "a position for each"),
        ({"positions": [0, 2, 3]}, "consecutive"),
        ({"positions": [-1, 0, 1]}, "position -1"),
        ({"positions": [40, 41, 42]}, "page table is too short"),
        ({"starts": [0, 2]}, "from 0 to its 3 rows"),
        ({"starts": [0, 9, 3]}, "ascend"),
        ({"starts": []}, "from 0 to its 3 rows"),
        ({"page_tables": [[3]]}, "page 3 is out of range"),
        ({"page_tables": [[-1]]}, "page -1"),
        ({"output_rows": [3]}, "output row 3"),
        ({"output_rows": [0, 0, 0, 0]}, "more output rows"),
        ({"abort": []}, "abort flag"),
        ({"readout": Readout.LOGPROBS, "targets": [0, 0]}, "a target for each"),
        ({"readout": Readout.LOGPROBS, "targets": [0, 0, 32]}, "target token id 32"),
    ],
)
def test_a_wrong_batch_is_refused_and_the_next_one_runs(fields, message):
    with driving(self_attention(), output="logits") as driver:
        with pytest.raises(InvalidInput, match=message):
            driver.step(DECODER, {"a": [1, 2, 3]}, **fields)
        assert np.isfinite(driver.values(DECODER, {"b": [1, 2, 3]})).all()


ROW = (_native.BATCH, 0, 128, 32)
ROW_TO_ROW = {"x": ROW, "out": ROW}
NORM = {**ROW_TO_ROW, "bias": None, "epsilon": 0.1, "is_centered": False}
ATTEND = {
    **{**ROW_TO_ROW, "heads": 2, "kv_heads": 1, "head_size": 16, "value_size": 16},
    **{"is_causal": True, "window": 0, "scale": 1.0, "soft_cap": 0.0, "bias_radius": 0},
    **{"alibi_slopes": None, "relative_bias": None},
}
ONE = (_native.BATCH, 0, 128, 1)
SCAN = {
    **{**ROW_TO_ROW, "y": ROW, "values": ROW, "log_decays": ONE, "rates": ONE, "is_tiled": False},
    **{"heads": 1, "key_heads": 1, "key_size": 32, "value_size": 32, "is_delta": True},
}
CONVOLVE = {**ROW_TO_ROW, "taps": 2, "bias": None}


def ones(count):
    return np.ones(count, np.float32)


@pytest.mark.parametrize(
    ("opcode", "fields", "message"),
    [
        (99, {}, "'opcode' is out of range"),
        (_native.ADD, ROW_TO_ROW, "do not fit"),
        (_native.ADD, {"x": ROW, "y": ROW, "out": (_native.BATCH, 0, 64, 32)}, "do not fit"),
        (_native.ADD, {"x": ROW, "y": ROW, "out": (_native.BATCH, -64, 128, 32)}, "impossible"),
        (_native.ADD, {**ROW_TO_ROW, "y": ROW, "bias": None}, "does not take"),
        (_native.COPY, {**ROW_TO_ROW, "x_column": 1, "out_column": 0, "count": 32}, "do not fit"),
        (_native.COPY, {**ROW_TO_ROW, "x_column": 0, "count": 32}, "lacks its field 'out_column'"),
        (_native.LINEAR, {**ROW_TO_ROW, "matrix": 0, "bias": None}, "do not fit"),
        (_native.LOOKUP, {"out": ROW, "table": 1, "ids": 0}, "'table' is out of range"),
        (_native.NORM, {**NORM, "weight": ones(12)}, "do not fit"),
        (_native.NORM, {**NORM, "weight": None}, "do not fit"),
        (_native.AFFINE, {**ROW_TO_ROW, "scale": np.ones(32), "shift": ones(32)}, "32-bit"),
        (_native.AFFINE, {**ROW_TO_ROW, "scale": ones(32), "shift": None}, "do not fit"),
        (_native.STORE, {"x": ROW, "y": ROW, "slot": 0}, "'slot' is out of range"),
        (_native.ATTEND, {**ATTEND, "sinks": ones(1)}, "'sinks' has the wrong size"),
        (_native.SCAN, {**SCAN, "state": 1}, "'state' is out of range"),
        (_native.SCAN, SCAN, "all rows at once"),
        (_native.CONVOLVE, {**CONVOLVE, "weight": ones(63)}, "do not fit"),
        (_native.CONVOLVE, {**CONVOLVE, "weight": ones(64), "state": 0}, "do not fit"),
    ],
)
def test_the_extension_refuses_an_instruction_that_does_not_fit(opcode, fields, message):
    f32 = _native.TYPES["F32"]
    machine = _native.create("generic", 1, [(f32, 40, 32)], [], [33], f32, f32)
    with pytest.raises(ValueError, match=message):
        _native.add_section(machine, False, 1, [[{"opcode": opcode, **fields}]])


def test_the_extension_refuses_rows_that_do_not_fit():
    f32 = _native.TYPES["F32"]
    machine = _native.create("generic", 1, [(f32, 40, 32)], [], [], f32, f32)
    for first, count, size in [(0, 40, 39), (32, 9, 9), (1, 1, 1), (-32, 1, 1)]:
        with pytest.raises(ValueError, match="do not fit"):
            _native.fill(machine, 0, first, count, np.zeros((size, 32), np.float32))


def test_an_unknown_device_lists_those_that_run_here():
    with pytest.raises(BackendError, match=r"'cuda:0'.*generic"):
        inferloom.load(tiny_llama(), backend="cpu", device="cuda:0")
    with inferloom.load(tiny_llama(), device="cpu", threads=2) as model:
        assert model.info.device == f"{_native.instruction_sets()[0]}, 2 threads"


def test_without_the_extension_auto_falls_back_and_says_how_to_get_it():
    script = """
import logging, sys
sys.modules["inferloom_cpu._native"] = None
logging.basicConfig()
import inferloom
from support.tiny_models import tiny_llama
print(inferloom.load(tiny_llama()).info.backend)
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", script]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert done.stdout == "numpy\n"
    assert done.stderr.count("install a C compiler") == 1


def test_a_type_without_kernels_runs_with_one_notice(rng, caplog):
    x, weights = rng.standard_normal((2, 5, 7), np.float32)
    rare = attrs.evolve(F32, name="RARE")
    value = given(x)
    first, second = (attrs.evolve(Tensor.from_array(name, weights), type=rare) for name in "ab")
    total = value.graph.linear(value, first) + value.graph.linear(value, second)
    with caplog.at_level(logging.WARNING):
        np.testing.assert_allclose(evaluate(total, 5), 2 * x @ weights.T, atol=2e-2)
    (notice,) = caplog.messages
    assert "RARE" in notice and "slower" in notice


def test_rows_beyond_one_block_give_what_they_give_alone(rng):
    x = given(rng.standard_normal((1100, 40)))
    matrix = Tensor.from_array("w", rng.standard_normal((40, 40)))
    value = x.graph.linear(x.graph.silu(x.graph.linear(x, matrix)), matrix) + x
    with driving(value, threads=2) as driver:
        whole = driver.values(STATES, {"a": np.arange(1100)})
        for rows in np.split(np.arange(1100), [500, 1000]):
            np.testing.assert_array_equal(driver.values(STATES, {"a": rows}), whole[rows])


def test_abort_ends_a_long_attention_from_another_thread():
    flag = np.zeros(1, np.int32)
    with driving(self_attention(width=64, kind="bidirectional"), threads=2) as driver:
        began = time.process_time()
        driver.step(STATES, {"a": np.zeros(10_000)}, output_rows=[0])
        hundredth = time.process_time() - began  # of the work below

        threading.Timer(0.05, flag.fill, [1]).start()
        with pytest.raises(Aborted):
            driver.step(STATES, {"b": np.zeros(100_000)}, abort=flag, output_rows=[0])
        assert time.process_time() - began < 30 * hundredth


def test_many_more_threads_than_cores_lose_no_task():
    prompt = list(range(70))
    with inferloom.load(tiny_llama(), backend="cpu", threads=1) as model:
        expected = model.logits(prompt)
    with inferloom.load(tiny_llama(), backend="cpu", threads=4 * os.cpu_count() + 1) as model:
        for round in range(60):
            np.testing.assert_array_equal(model.logits(prompt), expected)
            time.sleep(0.001 * (round % 4))  # around the moment at which workers fall asleep


def test_an_idle_program_costs_no_time_and_a_closed_one_has_no_threads():
    process = psutil.Process()
    before = {thread.id for thread in process.threads()}

    def workers():
        return {t.id: t.user_time + t.system_time for t in process.threads() if t.id not in before}

    with driving(self_attention(), threads=4) as driver:
        driver.values(STATES, {"a": np.zeros(400)})
        wait_for(lambda: all(psutil.Process(id).status() == "sleeping" for id in workers()))
        spent = sum(workers().values())
        time.sleep(0.3)
        assert len(workers()) == 3
        assert sum(workers().values()) <= spent + 0.011
    with pytest.raises(ModelClosed):
        driver.values(STATES, {"a": [0]})
    wait_for(lambda: not workers())


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 4),
        ({"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/b/cpu.max": "max 100000"}, 4),
        ({"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/cpu.max": "250000 100000"}, 2),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "50000 100000"}, 1),
        (
            {
                "proc/self/cgroup": "5:memory:/x\n4:cpu,cpuacct:/docker/1f",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "300000",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
            },
            3,
        ),
    ],
)
def test_the_default_is_a_thread_for_each_physical_core_within_the_quota(tmp_path, files, expected):
    siblings = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    topology = {siblings.format(cpu): f"{cpu % 8},{cpu % 8 + 8}" for cpu in range(16)}
    for name, text in (topology | files).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert count_for_linux({0, 1, 2, 3, 8, 9}, tmp_path) == expected

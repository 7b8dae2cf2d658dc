"""The launches and the bytes of a decode step, on an emulated GPU with an H100's multiprocessors.

With `-s`, the slow tests print the figures of docs/performance.md.
"""

import runpy
from collections import Counter

import numpy as np
import pytest

import inferloom
from backends.cuda.emulation.gpu import Queue
from backends.cuda.emulation.host_build import machine
from support.assets import ROOT

BENCHMARK = runpy.run_path(ROOT / "benchmarks" / "gpu_decode.py")
LLAMA_3_8B = BENCHMARK["Shape"]()
SMALL = LLAMA_3_8B._replace(width=512, feed_forward=768, heads=4, kv_heads=2)
SEQUENCES = (1, 8, 33, 64)


def load(gpu, shape):
    gpu.properties["multiProcessorCount"] = 132
    checkpoint = BENCHMARK["random_model"](shape, "Q4_K_M")
    tensors = checkpoint.tensors
    matrices = [t for k, t in tensors.items() if len(t.shape) == 2 and "token_embd" not in k]
    return inferloom.load(checkpoint, backend="cuda"), sum(each.nbytes for each in matrices)


def step(model, sequences):
    steps = model.stats.steps
    model.generate([[1]] * sequences, max_tokens=1, temperature=0, reuse_prefix=False)
    assert model.stats.steps == steps + 1


@pytest.mark.parametrize("shape", [SMALL, pytest.param(LLAMA_3_8B, marks=pytest.mark.slow)])
def test_the_kernels_of_a_layer_read_each_weight_once(gpu, monkeypatch, shape):
    """The emulation counts each 32-byte sector once for each block that reads it."""
    from inferloom_cuda._device import Device

    allocate, purposes = Device.allocate, {}

    def noted(device, size, purpose):
        purposes[int(address := allocate(device, size, purpose))] = purpose
        return address

    monkeypatch.setattr(Device, "allocate", noted)
    model, weight_bytes = load(gpu, shape._replace(layers=1, tokens=128))
    with model:
        for sequences in SEQUENCES:
            machine().count_reads(True)
            step(model, sequences)
            machine().count_reads(False)
            read = Counter()
            for address, size in gpu.allocations.items():
                is_matrix = purposes[address].startswith(("blk.", "output."))
                read[is_matrix] += machine().take_bytes_read(address, size)
            print(f"{sequences}: weights {read[True] / weight_bytes:.3f} times,", end=" ")
            print(f"{weight_bytes / 1e6:.1f} MB; all else {read[False] / 1e6:.1f} MB")
            assert 1 <= read[True] / weight_bytes < 1.2


@pytest.mark.parametrize(
    "shape", [SMALL._replace(tokens=128), pytest.param(LLAMA_3_8B, marks=pytest.mark.slow)]
)
def test_a_step_is_one_graph_of_about_five_launches_a_layer(gpu, monkeypatch, shape):
    monkeypatch.setattr(Queue, "drain", lambda queue: queue.pending.clear())  # counted, not run
    model, weight_bytes = load(gpu, shape)
    monkeypatch.setattr(
        "inferloom_cuda._device.Device.download", lambda _, __, *array: np.zeros(*array)
    )
    monkeypatch.setattr("inferloom_cuda._device.Device.timed", lambda *_: lambda: 0.0)
    with model:
        for sequences in SEQUENCES:
            with model.program.profile() as ops:
                step(model, sequences)
            launches = sum(op.calls for op in ops)
            read = sum(op.weight_bytes for op in ops)
            step(model, sequences)
            gpu.calls.clear()
            gpu.copied.clear()
            step(model, sequences)
            print(f"{sequences}: {launches} launches, {read:,} bytes of weights, {gpu.copied}")

            assert gpu.calls == {"graph": 1}
            # In half of the layers the values' matrix has another type, and a launch of its own.
            assert launches == 1 + 5 * 32 + 16 + 4
            assert read == pytest.approx(weight_bytes, rel=0.01)

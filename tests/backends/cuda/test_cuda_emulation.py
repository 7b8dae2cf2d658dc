"""The emulation is worth only what it catches, so here the backend is broken on purpose."""

import ctypes

import numpy as np
import pytest

from backends.cuda.emulation.gpu import CudaViolation
from backends.cuda.emulation.host_build import machine
from support.conformance import CASES


@pytest.fixture
def run(gpu):
    return lambda case: CASES[case].run("cuda")


@pytest.mark.parametrize(
    ("case", "old", "new"),
    [
        ("weights/Q4_K/linear", "header.z >> shift & 63", "header.z >> shift & 31"),
        ("attention/cached/plain", "key < count; key++", "key < count - 1; key++"),
        ("weights/BF16/long_step", "(bits >> 16 & 1)) >> 16", "(bits >> 16 & 1)) >> 17"),
        ("block/gated_feed_forward/F32/long_step", "second * factors[token]", "second"),
        ("block/gated_feed_forward/F32", "second * factor)", "second)"),
    ],
)
def test_a_wrong_kernel_fails_the_suite(run, edit_kernels, case, old, new):
    edit_kernels(old, new)
    with pytest.raises(AssertionError, match="wrong rows"):
        run(case)


@pytest.mark.parametrize(
    ("case", "old", "new", "fault"),
    [
        ("attention/cached/plain", "__syncthreads(); // every warp", "//", "race in shared memory"),
        ("op/rms_norm/row", "lane < blockDim.x / WARP ?", "true ?", "has not written"),
        ("weights/Q8_0/lookup", "block * Format::BODY_BYTES;", "block * 8;", "misaligned"),
        (
            "weights/F32/linear",
            "2 * twin + side, rows - 1)",
            "2 * twin + side, rows)",
            "outside allocated",
        ),
        (
            "weights/F32/linear",
            "if (twin >= product.twin_count()",
            "if (lane == 9",
            "part of a warp",
        ),
        ("weights/F16/linear", "__syncthreads(); // every warp", "//", "race in shared memory"),
        ("cache/stale_pages", "__syncthreads(); // the keys", "//", "race in shared memory"),
        ("step/argmax/70001", "if (targets)", "if (threadIdx.x < 32)", "part of a block"),
    ],
)
def test_what_would_fault_on_a_gpu_is_caught(run, edit_kernels, case, old, new, fault):
    edit_kernels(old, new)
    with pytest.raises(CudaViolation, match=fault):
        run(case)


def test_a_graph_that_outlives_its_buffers_is_caught(run, monkeypatch):
    monkeypatch.setattr(
        "inferloom_cuda._program.CudaProgram._forget_stale_launches", lambda _: None
    )
    with pytest.raises(CudaViolation, match="outside allocated memory"):
        run("step/long_decode")


def test_cublas_during_capture_is_caught(run, monkeypatch):
    monkeypatch.setattr("inferloom_cuda._multiplying.MOST_OWN_ROWS", 0)
    with pytest.raises(CudaViolation, match="cuBLAS is not allowed during capture"):
        run("step/long_decode")


def test_a_missing_synchronization_is_caught(run, monkeypatch):
    monkeypatch.setattr("inferloom_cuda._device.Device.synchronize", lambda _: None)
    with pytest.raises(AssertionError, match="wrong rows"):
        run("op/relu")


def test_an_argument_of_the_wrong_width_is_caught(run, monkeypatch):
    monkeypatch.setattr("inferloom_cuda._device.as_kernel_argument", lambda value: value)
    with pytest.raises(CudaViolation, match="but was given"):
        run("op/relu")


def test_a_struct_of_the_wrong_size_is_caught(run, edit_kernels):
    edit_kernels("int is_adjacent;", "int is_adjacent, more[2];")
    with pytest.raises(CudaViolation, match="but was given"):
        run("cache/stale_pages")


@pytest.mark.parametrize(
    ("grid", "threads"), [((1, 65_536), 32), ((1, 1, 65_536), 32), ((0,), 32), ((1,), 512)]
)
def test_launch_limits_are_enforced(gpu, grid, threads):
    from inferloom_cuda._device import Device
    from inferloom_cuda._sources import ROW_KERNELS

    device = Device(None)
    with device.active(), pytest.raises(CudaViolation, match="affine: invalid"):
        device.load(ROW_KERNELS)
        device.bind(ROW_KERNELS, "affine", grid, threads, [])()


def test_calls_are_checked_against_the_installed_cupy(gpu):
    import cupy

    with pytest.raises(TypeError, match="missing a required argument: 'stream'"):
        cupy.cuda.runtime.memcpyAsync(1, 2, 3, cupy.cuda.runtime.memcpyDeviceToDevice)
    with pytest.raises(TypeError, match="takes size_t size"):
        cupy.cuda.Memory(-1)
    with pytest.raises(TypeError, match="unexpected keyword argument 'flags'"):
        cupy.RawModule(code="", flags=())


def test_its_float16_is_numpys(rng):
    to_half, to_float = machine().float_to_half, machine().half_to_float
    to_half.argtypes, to_half.restype = [ctypes.c_float], ctypes.c_uint16
    to_float.argtypes, to_float.restype = [ctypes.c_uint16], ctypes.c_float
    bits = np.arange(1 << 16, dtype=np.uint16)
    floats = bits.view(np.float16).astype(np.float32)
    np.testing.assert_array_equal([to_float(each) for each in bits.tolist()], floats)

    finite = np.sort(floats[np.isfinite(floats)])
    ties = (finite[1:] + finite[:-1]) / 2
    values = np.concatenate(
        [ties[::7], rng.choice(ties, 5000) * 1.0003, [65520, -np.inf]], dtype="f"
    )
    with np.errstate(over="ignore"):
        expected = values.astype(np.float16).view(np.uint16)
    np.testing.assert_array_equal([to_half(each) for each in values.tolist()], expected)

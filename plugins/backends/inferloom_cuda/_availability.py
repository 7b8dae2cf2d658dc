"""Finds what keeps the backend from running, trying the cheapest checks first."""

import contextlib
import ctypes
import functools
import importlib.util
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from inferloom.backend import Backend
from inferloom.errors import BackendError, install_hint

if TYPE_CHECKING:
    from inferloom.testing import Case

_DRIVER = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
_EXTRAS = f'{install_hint("cuda")}, or ".[cuda13]" for CUDA 13.'
_GET_DRIVER = "Install it from NVIDIA or your distribution; `nvidia-smi` shows whether it works."
_CUDA_ERROR_INSUFFICIENT_DRIVER = 35
_CUDA_ERROR_NO_DEVICE = 100

_SELF_CHECKS = (
    "block/projections_into_attention/Q5_0+F16+Q8_0",
    "block/gated_feed_forward/Q4_0",
    "block/gated_feed_forward/Q4_0/long_step",
    "weights/BF16/long_step",
    "step/abort",
    "step/logprobs/5",
)
"""Conformance cases that between them use plain products, cuBLAS, attention, the KV cache and a
replayed graph. The suite may rename its cases, so tests/backends/test_conformance.py checks these.
"""


def find_missing_software() -> str | None:
    """This does not import CuPy, so it is quick."""
    if importlib.util.find_spec("cupy") is None:
        return f"CuPy is not installed. {_EXTRAS}"
    if not _has_driver():
        return f"No NVIDIA driver was found. {_GET_DRIVER} A container needs `--gpus all`."
    return None


def find_obstacle() -> str | None:
    """This touches no GPU, since the one to use is not known yet."""
    if missing := find_missing_software():
        return missing
    try:
        with _explained():
            _count_devices()
    except BackendError as error:
        return str(error)
    return None


@functools.cache  # a failure raises, so only success is remembered
def check_kernels(device: int) -> None:
    from inferloom_cuda._program import CudaProgram

    with _explained():
        for case in self_check_cases():
            case.run(Backend(name="cuda", compile=CudaProgram), device=f"cuda:{device}")


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except BackendError:
        raise
    except AssertionError as error:
        raise BackendError(
            f"The cuda backend's kernels failed their self-check against NumPy. {error} "
            "Choose another backend, and please report this with the name of your GPU."
        ) from error
    except ImportError as error:
        if error.name == "gguf":
            raise BackendError("The package gguf is missing. Reinstall inferloom.") from error
        raise BackendError(
            f"CuPy or a CUDA library that it needs does not load: {error} {_EXTRAS}"
        ) from error
    except Exception as error:  # NVRTC, cuBLAS and the driver each have their own
        raise BackendError(
            f"CuPy cannot run a kernel here. {type(error).__name__}: {error} It needs a folder "
            f"that it may write to, which CUPY_CACHE_DIR names, and CUDA's headers. {_EXTRAS}"
        ) from error


def _has_driver() -> bool:
    try:
        ctypes.CDLL(_DRIVER)
    except OSError:
        return False
    return True


def _count_devices() -> None:
    import cupy

    try:
        count = cupy.cuda.runtime.getDeviceCount()
    except cupy.cuda.runtime.CUDARuntimeError as error:
        if error.status == _CUDA_ERROR_INSUFFICIENT_DRIVER:
            raise BackendError(f"This CuPy needs a newer NVIDIA driver. {_GET_DRIVER}") from None
        if error.status != _CUDA_ERROR_NO_DEVICE:
            raise BackendError(
                f"The NVIDIA driver does not start: {error}. {_GET_DRIVER}"
            ) from None
        count = 0
    if not count:
        raise BackendError(
            "No CUDA device was found. Check that `nvidia-smi` lists a GPU, and that "
            "CUDA_VISIBLE_DEVICES does not hide it."
        )


def self_check_cases() -> list["Case"]:
    """A missing case is an error of its own: neither passed over, nor blamed on the GPU."""
    from inferloom.testing import cases

    by_name = {case.name: case for case in cases()}
    if missing := [name for name in _SELF_CHECKS if name not in by_name]:
        raise BackendError(
            f"The self-check needs the conformance cases {', '.join(missing)}, which this "
            "installation lacks. Reinstall inferloom, and please report it if that does not help."
        )
    return [by_name[name] for name in _SELF_CHECKS]

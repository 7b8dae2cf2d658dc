"""A GPU and one stream on it. All of the backend's work goes through here to CuPy."""

import contextlib
import ctypes
import functools
import math
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import cupy
import numpy as np
from numpy.typing import DTypeLike, NDArray

from inferloom.errors import BackendError, DeviceFailed
from inferloom_cuda._arguments import as_kernel_argument
from inferloom_cuda._sources import COMPILER_OPTIONS, Module, source_of

Address: TypeAlias = np.uint64
"""A type of its own, so that a launch can tell a pointer from a 32-bit number."""

NULL = Address(0)
WARP = 32

_OLDEST_CAPABILITY = (7, 5)
# CuPy's errors, by their class's name and their status. Naming cuBLAS's class would load cuBLAS.
_OUT_OF_MEMORY = {("CUDARuntimeError", 2), ("CUDADriverError", 2), ("CUBLASError", 3)}
_SPOILT_CAPTURE = {("CUDARuntimeError", 901), ("CUDADriverError", 901)}
_CUBLAS_BYTES = 32 << 20  # the workspace that it allocates for itself on recent GPUs
_PINNED_BYTES = 4 << 20
_ONE_AND_ZERO = np.array([1, 0], np.float32)

# Freeing, loading and cuBLAS's handles synchronize the whole device, which spoils any capture.
_NO_CAPTURE = threading.RLock()


class Operand(NamedTuple):
    """A row-major matrix for cuBLAS. The stride counts elements."""

    address: Address
    rows: int
    stride: int


class Device:
    """Every method but `close` is called inside `with device.active()`."""

    def __init__(self, name: str | None):
        self._index = device_index(name)
        properties = cupy.cuda.runtime.getDeviceProperties(self._index)
        self.name = f"cuda:{self._index} ({properties['name'].decode()})"
        self.multiprocessors: int = properties["multiProcessorCount"]
        if (properties["major"], properties["minor"]) < _OLDEST_CAPABILITY:
            raise BackendError(
                f"{self.name} has compute capability {properties['major']}.{properties['minor']}, "
                "and the cuda backend needs 7.5 or more. Use the backend 'torch' or 'cpu'."
            )
        self.has_bfloat: bool = properties["major"] >= 8
        with self._current(), _NO_CAPTURE:
            self._stream = cupy.cuda.Stream(non_blocking=True)
            self._pinned_memory = cupy.cuda.PinnedMemory(_PINNED_BYTES)
        self._pinned_used = 0
        self._allocations: dict[Address, Any] = {}
        self._modules: dict[Module, Any] = {}
        self._kernels: dict[tuple[Module, str], Any] = {}
        self._uploading: list[NDArray[Any]] = []
        self._cublas_handle: int | None = None

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Make the device and stream this thread's current ones, and leave no work pending."""
        with self._current(), self._stream:
            try:
                yield
            finally:
                self._finish()

    def synchronize(self) -> None:
        self._stream.synchronize()
        self._uploading.clear()
        self._pinned_used = 0

    def close(self) -> None:
        with contextlib.suppress(DeviceFailed), _NO_CAPTURE, self.active():
            self._allocations.clear()
            self._kernels.clear()
            self._modules.clear()
            self.synchronize()
            self._pinned_memory = None
            handle, self._cublas_handle = self._cublas_handle, None
            if handle is not None:
                cupy.cuda.cublas.destroy(handle)

    def free_bytes(self) -> int:
        return int(cupy.cuda.runtime.memGetInfo()[0])

    def require_memory(self, size: int, purpose: str) -> None:
        if size > self.free_bytes():
            raise self._out_of_memory(_needed(size, purpose))

    def allocate(self, size: int, purpose: str) -> Address:
        """This bypasses CuPy's memory pool, which frees nothing when the model is closed."""
        try:
            with _NO_CAPTURE:
                memory = cupy.cuda.Memory(size)
        except cupy.cuda.runtime.CUDARuntimeError as error:
            if _kind_of(error) not in _OUT_OF_MEMORY:
                raise
            raise self._out_of_memory(_needed(size, purpose)) from None
        self._allocations[Address(memory.ptr)] = memory
        return Address(memory.ptr)

    def allocate_up_to(self, ample: int, needed: int, purpose: str) -> tuple[Address, int]:
        """Take `ample` bytes if there is room for them, or else `needed`, and say which."""
        if ample > needed:
            with contextlib.suppress(BackendError):
                return self.allocate(ample, purpose), ample
        return self.allocate(needed, purpose), needed

    def free(self, address: Address) -> None:
        self.synchronize()
        with _NO_CAPTURE:
            del self._allocations[address]

    def upload(self, address: Address, array: NDArray[Any]) -> None:
        """`array` must not change until the next `synchronize`."""
        source = self._pinned(array.shape, array.dtype)
        if source is None:
            self._uploading.append(source := np.ascontiguousarray(array))
        else:
            source[...] = array
        self._copy(address, source.ctypes.data, array.nbytes, cupy.cuda.runtime.memcpyHostToDevice)

    def download(self, address: Address, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        pinned = self._pinned(shape, np.dtype(dtype))
        array = np.empty(shape, dtype) if pinned is None else pinned
        self._copy(array.ctypes.data, address, array.nbytes, cupy.cuda.runtime.memcpyDeviceToHost)
        self.synchronize()
        return array if pinned is None else array.copy()

    def copy(self, destination: Address, source: Address, size: int) -> None:
        self._copy(destination, source, size, cupy.cuda.runtime.memcpyDeviceToDevice)

    def from_any_array(self, array: Any) -> Any:
        """CuPy's arrays take no values from NumPy's."""
        return cupy.asarray(array)

    def as_array(self, address: Address, rows: int, columns: int) -> Any:
        """A CuPy view of float32 rows."""
        memory = cupy.cuda.UnownedMemory(int(address), 4 * rows * columns, self, self._index)
        return cupy.ndarray((rows, columns), np.float32, cupy.cuda.MemoryPointer(memory, 0))

    def load(self, module: Module) -> None:
        """Compile a module, or take it from CuPy's cache on disk, before its first launch."""
        if module not in self._modules:
            loaded = cupy.RawModule(code=source_of(module), options=COMPILER_OPTIONS)
            with _NO_CAPTURE:
                loaded.compile()
            self._modules[module] = loaded

    def bind(
        self,
        module: Module,
        kernel: str,
        grid: tuple[int, ...],
        threads: int,
        arguments: Sequence[Any],
    ) -> Callable[[], None]:
        """What launches the kernel. An argument is an address, a number or a struct's tuple."""
        if (module, kernel) not in self._kernels:
            with _NO_CAPTURE:
                self._kernels[module, kernel] = self._modules[module].get_function(kernel)
        packed = tuple(map(as_kernel_argument, arguments))
        return functools.partial(self._kernels[module, kernel], grid, (threads,), packed)

    def timed(self, enqueue: Callable[[], None]) -> Callable[[], float]:
        """What gives the seconds that the work took on the device, after the next `synchronize`."""
        start, end = cupy.cuda.Event(), cupy.cuda.Event()
        start.record(self._stream)
        enqueue()
        end.record(self._stream)
        return lambda: float(cupy.cuda.get_elapsed_time(start, end)) / 1000

    def multiply(
        self, x: Operand, weights: Operand, out: Operand, columns: int, type_name: str
    ) -> None:
        """Set float32 `out` to `x @ weights.T`, from F32, F16 or BF16, summing in float32."""
        cublas, runtime = cupy.cuda.cublas, cupy.cuda.runtime
        if self._cublas_handle is None:
            self.require_memory(_CUBLAS_BYTES, "cuBLAS")
            with _NO_CAPTURE:
                self._cublas_handle = cublas.create()
        elements = {
            "F32": runtime.CUDA_R_32F,
            "F16": runtime.CUDA_R_16F,
            "BF16": runtime.CUDA_R_16BF,
        }
        element = elements[type_name]
        one = _ONE_AND_ZERO.ctypes.data
        zero = one + _ONE_AND_ZERO.itemsize
        # cuBLAS reads by columns, so it sees each matrix transposed: out' = weights @ x'.
        # CuPy runs it on the current stream, and refuses it while that is being captured.
        cublas.gemmEx(
            self._cublas_handle,
            *(cublas.CUBLAS_OP_T, cublas.CUBLAS_OP_N),
            *(weights.rows, x.rows, columns),
            one,
            *(int(weights.address), element, weights.stride),
            *(int(x.address), element, x.stride),
            zero,
            *(int(out.address), runtime.CUDA_R_32F, out.stride),
            cublas.CUBLAS_COMPUTE_32F,
            cublas.CUBLAS_GEMM_DEFAULT,
        )

    def capture(self, enqueue: Callable[[], None]) -> Any:
        """Record launches, with their addresses and numbers as they are now, and run none.

        Returns None if the graph finds no memory, or if other code in the process spoilt the
        capture by synchronizing the device.
        """
        try:
            with _NO_CAPTURE:
                self._stream.begin_capture()
                try:
                    enqueue()
                finally:
                    graph = self._stream.end_capture()
        except Exception as error:
            if _kind_of(error) not in _SPOILT_CAPTURE | _OUT_OF_MEMORY:
                raise
            return None
        return graph

    def replay(self, graph: Any) -> None:
        graph.launch(self._stream)

    def _pinned(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any] | None:
        """Memory that the GPU copies without the driver's help, until the next `synchronize`."""
        size = math.prod(shape) * dtype.itemsize
        if self._pinned_used + size > _PINNED_BYTES:
            return None
        memory = (ctypes.c_char * size).from_address(self._pinned_memory.ptr + self._pinned_used)
        self._pinned_used += round_up(size, 16)
        return np.ndarray(shape, dtype, memoryview(memory))

    def _copy(
        self, destination: Address | int, source: Address | int, size: int, kind: int
    ) -> None:
        if size:
            stream = self._stream.ptr
            cupy.cuda.runtime.memcpyAsync(int(destination), int(source), size, kind, stream)

    @contextlib.contextmanager
    def _current(self) -> Iterator[None]:
        """Choosing a GPU takes hundreds of megabytes on it, so an unused one is not restored."""
        runtime = cupy.cuda.runtime
        previous, was_used = runtime.getDevice(), cupy.cuda.driver.ctxGetCurrent()
        try:
            runtime.setDevice(self._index)
            yield
        except Exception as error:
            if _kind_of(error) not in _OUT_OF_MEMORY:
                raise
            raise self._out_of_memory(f"CUDA needs more for itself ({error})") from None
        finally:
            if was_used and previous != self._index:
                runtime.setDevice(previous)

    def _finish(self) -> None:
        """A fault such as an illegal address makes every later call fail too."""
        failure = cupy.cuda.runtime.CUDARuntimeError
        try:
            self.synchronize()
        except failure:
            try:
                self.synchronize()
            except failure as error:
                raise DeviceFailed(
                    f"{self.name} has failed, and stays so until the process ends: {error}."
                ) from error
            raise

    def _out_of_memory(self, need: str) -> BackendError:
        room = ""
        with contextlib.suppress(cupy.cuda.runtime.CUDARuntimeError):  # without room for a context
            free, total = cupy.cuda.runtime.memGetInfo()
            room = f", and {free / 2**20:,.1f} of its {total / 2**20:,.0f} MiB are free"
        return BackendError(
            f"{self.name} is out of memory: {need}{room}. Quantize the model, "
            "lower cache_tokens or step_tokens, or use the backend 'cpu'."
        )


def _needed(size: int, purpose: str) -> str:
    return f"{size / 2**20:,.1f} MiB are needed for {purpose}"


def _kind_of(error: Exception) -> tuple[str, int | None]:
    return type(error).__name__, getattr(error, "status", None)


def device_index(name: str | None) -> int:
    count = cupy.cuda.runtime.getDeviceCount()
    match = re.fullmatch(r"cuda|(?:cuda:)?([0-9]{1,4})", "cuda" if name is None else str(name))
    if not match or int(match[1] or 0) >= count:
        known = ", ".join(f"'cuda:{index}'" for index in range(count))
        raise BackendError(f"The cuda backend has no device {name!r}. It has {known}.")
    return int(match[1] or 0)


def round_up(count: int, multiple: int) -> int:
    return divide_up(count, multiple) * multiple


def divide_up(count: int, size: int) -> int:
    return -(-count // size)

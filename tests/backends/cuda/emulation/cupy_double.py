"""Puts an emulated GPU behind the installed CuPy, one name at a time.

Each replacement must exist in CuPy, and every call is checked against the real signature. Names
that are not replaced reach CuPy itself, and fail there for want of a driver.
"""

import ctypes
import functools
import importlib
import os
import sys
import time
import weakref
from types import SimpleNamespace

import numpy as np

from backends.cuda.emulation.gpu import Gpu, Queue, bytes_at, require, require_allocated
from backends.cuda.emulation.host_build import find_kernel, machine
from backends.cuda.emulation.signatures import check_call, parameter_names
from inferloom.registry import discover

_CUDA_ERROR_MEMORY_ALLOCATION = 2
_CUDA_ERROR_NO_DEVICE = 100
_CUDA_ERROR_STREAM_CAPTURE_INVALIDATED = 901


class DeviceArray(np.ndarray):
    """NumPy stands in for CuPy's arrays."""

    def __setitem__(self, key, value):
        require(isinstance(value, DeviceArray) or not np.ndim(value), "CuPy takes no NumPy array")
        super().__setitem__(key, value)


def install(monkeypatch):
    import cupy

    gpu = Gpu()
    discover()  # what plugins register is kept, so they must register on the real machine
    monkeypatch.setattr("inferloom_cuda._availability._has_driver", lambda: True)
    # Only the tests of the self-check want its launches among their own.
    monkeypatch.setattr("inferloom_cuda.check_kernels", lambda device: None)
    monkeypatch.setattr("inferloom_cuda._comparison._find_fault", lambda *_: None)
    monkeypatch.setattr("inferloom_cuda._comparison._passed", set())
    monkeypatch.setitem(vars(cupy.cuda), "cublas", _cublas_bindings())
    for owner, doubles in (
        (cupy, _kernels_and_arrays(gpu, cupy)),
        (cupy.cuda, _streams(gpu, cupy) | _memory(gpu, cupy)),
        (cupy.cuda.driver, {"ctxGetCurrent": lambda: int(gpu.current.device is not None)}),
        (cupy.cuda.runtime, _runtime(gpu, cupy.cuda.runtime)),
        (cupy.cuda.cublas, _cublas(gpu, cupy.cuda.cublas, cupy.cuda.runtime)),
    ):
        for name, double in doubles.items():
            monkeypatch.setattr(owner, name, _checked(getattr(owner, name), double))
    return gpu


def _checked(real, double):
    def call(*arguments, **keywords):
        check_call(real, arguments, keywords)
        return double(*arguments, **keywords)

    return call


@functools.cache
def _cublas_bindings():
    """CuPy's module loads without the 800 MB library as long as none of its calls is bound."""
    flags = sys.getdlopenflags()
    sys.setdlopenflags(os.RTLD_LAZY)
    try:
        return importlib.import_module("cupy_backends.cuda.libs.cublas")
    finally:
        sys.setdlopenflags(flags)


def _streams(gpu, cupy):
    real_stream, real_graph, real_event = cupy.cuda.Stream, cupy.cuda.Graph, cupy.cuda.Event

    class Graph:
        def __init__(self, works):
            self.works = works

        @functools.partial(_checked, real_graph.launch)
        def launch(self, stream):
            gpu.forbid_during_capture("launching a graph")
            gpu.calls["graph"] += 1
            stream.queue.pending += self.works

    class Stream:
        def __init__(self, non_blocking):
            self.device_id = gpu.current.device
            self.ptr = len(gpu.queues) + 1
            self.queue = gpu.queues[self.ptr] = Queue()

        def __enter__(self):
            require(gpu.current.device == self.device_id, "the stream belongs to another device")
            self.previous, gpu.current.queue = gpu.current.queue, self.queue

        def __exit__(self, *error):
            gpu.current.queue = self.previous

        @functools.partial(_checked, real_stream.synchronize)
        def synchronize(self):
            if gpu.fault:
                raise cupy.cuda.runtime.CUDARuntimeError(gpu.fault)
            self.queue.drain()

        @functools.partial(_checked, real_stream.begin_capture)
        def begin_capture(self):
            gpu.forbid_during_capture("another capture")
            self.queue.captured = []

        @functools.partial(_checked, real_stream.end_capture)
        def end_capture(self):
            works, self.queue.captured = self.queue.captured, None
            if self.queue.is_spoilt:
                self.queue.is_spoilt = False
                raise cupy.cuda.runtime.CUDARuntimeError(_CUDA_ERROR_STREAM_CAPTURE_INVALIDATED)
            return Graph(works)

    class Event:
        time = None

        @functools.partial(_checked, real_event.record)
        def record(self, stream):
            gpu.forbid_during_capture("timing")
            stream.queue.add(lambda: setattr(self, "time", time.perf_counter()))

    def get_elapsed_time(start, end):
        require(start.time and end.time, "an event has not happened yet")
        return 1000 * (end.time - start.time)

    return {"Stream": Stream, "Event": Event, "get_elapsed_time": get_elapsed_time}


def _memory(gpu, cupy):
    def release(address, size):
        gpu.synchronize()
        gpu.used_bytes -= gpu.allocations.pop(address)
        machine().release(address, size)

    class Memory:
        def __init__(self, size):
            gpu.forbid_during_capture("allocating")
            require(gpu.current.device is not None and size > 0, "invalid allocation")
            if gpu.used_bytes + size > gpu.total_bytes:
                raise cupy.cuda.runtime.CUDARuntimeError(_CUDA_ERROR_MEMORY_ALLOCATION)
            gpu.used_bytes += size
            self.ptr = machine().allocate(size)
            require(self.ptr, "the emulation has used up its addresses")
            gpu.allocations[self.ptr] = size
            weakref.finalize(self, release, self.ptr, size)

    class PinnedMemory:
        def __init__(self, size):
            gpu.forbid_during_capture("allocating")
            self.bytes = np.empty(size, np.uint8)
            self.ptr = self.bytes.ctypes.data
            gpu.pinned[self.ptr] = size
            weakref.finalize(self, lambda ptr: (gpu.synchronize(), gpu.pinned.pop(ptr)), self.ptr)

    def unowned_memory(ptr, size, owner, device_id):
        require_allocated(ptr, size)
        return bytes_at(ptr, size)

    return {
        "Memory": Memory,
        "PinnedMemory": PinnedMemory,
        "UnownedMemory": unowned_memory,
        "MemoryPointer": lambda memory, offset: memory[offset:],
    }


def _kernels_and_arrays(gpu, cupy):
    real_module, real_kernel = cupy.RawModule, cupy.RawKernel

    def raw_module(*, code, options):
        def get_function(module, name):
            gpu.forbid_during_capture("loading a kernel")
            launch = functools.partial(gpu.launch, name, find_kernel(code, name))
            checked = _checked(real_kernel.__call__, lambda kernel, *rest: launch(*rest))
            return functools.partial(checked, None)

        def compile_module(module):
            gpu.forbid_during_capture("loading a module")
            gpu.calls["compile"] += 1

        doubles = {"get_function": get_function, "compile": compile_module}
        checked = {name: _checked(getattr(real_module, name), f) for name, f in doubles.items()}
        return SimpleNamespace(**{name: functools.partial(f, None) for name, f in checked.items()})

    def ndarray(shape, dtype, memptr):
        """NumPy computes at once, so the stream has to catch up."""
        gpu.queue.drain()
        return DeviceArray(shape, dtype, memptr)

    return {
        "RawModule": raw_module,
        "ndarray": ndarray,
        "asarray": lambda a: np.asarray(a).view(DeviceArray),
    }


def _runtime(gpu, runtime):
    def device_count():
        if not gpu.count:
            raise runtime.CUDARuntimeError(_CUDA_ERROR_NO_DEVICE)
        return gpu.count

    def set_device(device):
        require(0 <= device < gpu.count, "invalid device")
        gpu.contexts.add(device)
        gpu.current.device = device

    def memcpy_async(destination, source, size, kind, stream):
        from_host, to_host = kind == runtime.memcpyHostToDevice, kind == runtime.memcpyDeviceToHost
        gpu.copy(destination, source, size, stream, from_host=from_host, to_host=to_host)

    attributes = {
        runtime.cudaDevAttrMemoryClockRate: 1_000_000,
        runtime.cudaDevAttrGlobalMemoryBusWidth: 256,
    }
    return {
        "deviceGetAttribute": lambda attribute, device: attributes[attribute],
        "getDevice": lambda: gpu.current.device or 0,
        "setDevice": set_device,
        "getDeviceCount": device_count,
        "getDeviceProperties": lambda device: gpu.properties,
        "memGetInfo": lambda: (gpu.total_bytes - gpu.used_bytes, gpu.total_bytes),
        "memcpyAsync": memcpy_async,
    }


def _cublas(gpu, cublas, runtime):
    dtypes = {
        runtime.CUDA_R_16F: np.float16,
        runtime.CUDA_R_16BF: np.uint16,
        runtime.CUDA_R_32F: np.float32,
    }
    transposes = {cublas.CUBLAS_OP_N: False, cublas.CUBLAS_OP_T: True}
    names = parameter_names(cublas.gemmEx)
    handles = set()

    def create():
        handles.add(handle := max(handles, default=0) + 1)
        return handle

    def destroy(handle):
        gpu.synchronize()
        handles.remove(handle)

    def gemm(*arguments):
        # Named as CuPy names them, so that an argument in the wrong place is misread here too.
        p = SimpleNamespace(**dict(zip(names, arguments, strict=True)))
        require(p.handle in handles, "cuBLAS: invalid handle")
        is_supported = (p.Atype, p.Ctype) == (p.Btype, runtime.CUDA_R_32F)
        require(
            is_supported and p.computeType == cublas.CUBLAS_COMPUTE_32F, "cuBLAS: invalid types"
        )
        has_bfloat = gpu.properties["major"] >= 8
        require(has_bfloat or p.Atype != runtime.CUDA_R_16BF, "cuBLAS: no bfloat16 on this GPU")
        gpu.multiply(
            ctypes.c_float.from_address(p.alpha).value,
            (p.A, dtypes[p.Atype], p.lda, p.m, p.k, transposes[p.transa]),
            (p.B, dtypes[p.Btype], p.ldb, p.k, p.n, transposes[p.transb]),
            ctypes.c_float.from_address(p.beta).value,
            (p.C, np.float32, p.ldc, p.m, p.n, False),
        )

    return {"create": create, "destroy": destroy, "gemmEx": gemm}

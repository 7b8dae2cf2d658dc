"""An emulated GPU: memory, a stream, launches and cuBLAS, with CUDA's rules enforced.

Work runs as late as CUDA allows, at the next synchronization, so a missing one gives wrong results.
"""

import ctypes
import threading
from collections import Counter

import numpy as np

from backends.cuda.emulation.host_build import machine

GRID_LIMITS = (2**31 - 1, 65_535, 65_535)
MOST_THREADS = 1024
SHARED_BYTES = 48 << 10


class CudaViolation(Exception):
    """On a GPU this would be an error, a crash or undefined."""


def require(condition, rule):
    if not condition:
        raise CudaViolation(rule)


def require_allocated(address, size):
    require(machine().is_allocated(address, size), "access outside allocated memory")


def bytes_at(address, size):
    return np.frombuffer((ctypes.c_char * size).from_address(address), np.uint8)


class Queue:
    """What a stream has yet to do, and what it is capturing."""

    def __init__(self):
        self.pending = []
        self.captured = None
        self.is_spoilt = False

    def add(self, work):
        (self.pending if self.captured is None else self.captured).append(work)

    def drain(self):
        require(self.captured is None, "a stream cannot be synchronized during capture")
        pending, self.pending = self.pending, []
        for work in pending:
            work()


class _Current(threading.local):
    device = None
    queue = None


class Gpu:
    """Tests may change its properties, and read what it has been asked to do."""

    def __init__(self):
        self.count = 1
        self.properties = {"name": b"Emulated", "major": 8, "minor": 0, "multiProcessorCount": 2}
        self.total_bytes = 8 << 30
        self.used_bytes = 0
        self.current = _Current()
        self.queues = {}
        self.calls = Counter()
        self.grids = []
        self.allocations = {}
        self.pinned = {}
        """Both have sizes by address."""
        self.copied = Counter()
        """Bytes by direction, and those that came from or went to "pageable" memory."""
        self.contexts = set()
        """The devices that were ever chosen."""
        self.fault = None
        """The status with which every synchronization fails."""

    @property
    def queue(self):
        require(self.current.device is not None, "the thread has not chosen a device")
        require(self.current.queue, "work on the default stream is not ordered with our own")
        return self.current.queue

    def forbid_during_capture(self, what):
        capturing = any(queue.captured is not None for queue in self.queues.values())
        require(not capturing, f"{what} is not allowed during capture")

    def synchronize(self):
        """Of the whole device, as freeing memory or destroying a cuBLAS handle does."""
        for queue in self.queues.values():
            queue.is_spoilt = queue.captured is not None

    def launch(self, name, kernel, grid, block, arguments):
        grid = (*grid, 1, 1)[:3]
        (threads,) = block
        limits = zip(grid, GRID_LIMITS, strict=True)
        require(all(1 <= size <= limit for size, limit in limits), f"{name}: invalid grid {grid}")
        most = min(MOST_THREADS, kernel.max_threads)
        require(0 < threads <= most and threads % 32 == 0, f"{name}: invalid block {block}")
        shared_bytes = kernel.shared_stop - kernel.shared_start
        require(shared_bytes <= SHARED_BYTES, f"{name}: too much shared memory")
        given = [*map(_type_of, arguments)]
        codes = kernel.types.decode()
        declared = [f"{code}{size}" for code, size in zip(codes, kernel.sizes, strict=False)]
        require(given == declared, f"{name}: takes {declared}, but was given {given}")
        slots = b"".join(each.tobytes() + bytes(-each.nbytes % 8) for each in arguments)

        def run():
            if failure := machine().launch(kernel, slots, *grid, threads):
                raise CudaViolation(f"{name}: {failure.decode()}")

        self.queue.add(run)
        self.calls[name] += 1
        self.grids.append(grid)

    def copy(self, destination, source, size, stream, *, from_host, to_host):
        if from_host or to_host:
            self.forbid_during_capture("a copy to or from the host")
            self.copied["to device" if from_host else "to host"] += size
            address = source if from_host else destination
            if not any(0 <= address - first <= room - size for first, room in self.pinned.items()):
                self.copied["pageable"] += size
        promised = bytes_at(source, size).copy() if from_host else None

        def run():
            for address, is_on_host in ((source, from_host), (destination, to_host)):
                if not is_on_host:
                    require_allocated(address, size)
            if from_host:
                unchanged = np.array_equal(promised, bytes_at(source, size))
                require(unchanged, "host memory changed before it was copied")
            ctypes.memmove(destination, source, size)

        self.queues[stream].add(run)

    def multiply(self, alpha, a, b, beta, c):
        """Each matrix is (address, dtype, leading dimension, rows, columns, is transposed)."""
        self.forbid_during_capture("cuBLAS")
        self.calls["gemmEx"] += 1

        def run():
            left, right, out = (_column_major(*matrix) for matrix in (a, b, c))
            product = alpha * (_as_float32(left) @ _as_float32(right))
            out[...] = product + beta * out if beta else product

        self.queue.add(run)


def _type_of(argument):
    if isinstance(argument, np.generic | np.ndarray) and argument.size == 1:
        return f"{argument.dtype.char}{argument.nbytes}"
    return type(argument).__name__


def _as_float32(matrix):
    """NumPy has no bfloat16, so that comes as uint16."""
    if matrix.dtype == np.uint16:
        return (matrix.astype(np.uint32) << 16).view(np.float32)
    return matrix.astype(np.float32)


def _column_major(address, dtype, leading, rows, columns, is_transposed):
    """`op(A)` of the cuBLAS manual, as an array of `rows` by `columns`."""
    if is_transposed:
        return _column_major(address, dtype, leading, columns, rows, False).T
    item = np.dtype(dtype).itemsize
    require(leading >= rows, "cuBLAS: a leading dimension is too small")
    require(address % item == 0, "cuBLAS: misaligned matrix")
    size = (leading * (columns - 1) + rows) * item
    require_allocated(address, size)
    return np.ndarray((rows, columns), dtype, bytes_at(address, size), 0, (item, leading * item))

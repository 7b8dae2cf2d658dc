"""Writes a checkpoint as GGUF, a few megabytes at a time.

`gguf.GGUFWriter` (0.19) takes only whole tensors, so it would hold the largest in memory: 1 GB for
Llama 3 8B's embedding in F16. It also opens its file by name, and cannot write an empty array.
"""

import collections
import struct
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, BinaryIO

import numpy as np

from inferloom.arrays import Bytes
from inferloom.errors import UnsupportedModel
from inferloom.loader import Progress
from inferloom.tensor import Tensor
from inferloom_gguf._format import ARRAY, DEFAULT_ALIGNMENT, MAGIC, NUMBER_FORMATS, STRING

_VERSION = 3
_TYPE_IDS = {np.dtype(layout): kind for kind, layout in NUMBER_FORMATS.items()}


def write_gguf(
    stream: BinaryIO,
    metadata: Mapping[str, Any],
    tensors: Mapping[str, Tensor],
    *,
    threads: int,
    progress: Progress,
) -> None:
    """`metadata` must not set an alignment of its own."""
    stream.write(header_of(metadata, tensors))
    total = sum(tensor.nbytes + len(_padding(tensor.nbytes)) for tensor in tensors.values())
    done = 0
    for rows, ends_tensor in _read_ahead(tensors.values(), threads):
        done += stream.write(np.ascontiguousarray(rows).data)
        if ends_tensor:
            done += stream.write(_padding(done))
        progress("Converting", done, total)


def header_of(metadata: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> bytes:
    """With its padding. Its size does not depend on the tensors' types."""
    header = [MAGIC, struct.pack("<IQQ", _VERSION, len(tensors), len(metadata))]
    header += (_string(key) + _value(key, value) for key, value in metadata.items())
    offset = 0
    for name, tensor in tensors.items():
        header.append(_tensor_info(name, tensor, offset=offset))
        offset += tensor.nbytes + len(_padding(tensor.nbytes))
    return b"".join([*header, _padding(sum(map(len, header)))])


def _read_ahead(tensors: Iterable[Tensor], threads: int) -> Iterator[tuple[Bytes, bool]]:
    """Yield ranges of rows in order, each with whether it ends its tensor.

    Reading is what quantizes them, so the next few are read on other threads.
    """
    pending: collections.deque[Future[tuple[Bytes, bool]]] = collections.deque()

    def read(tensor: Tensor, start: int, stop: int) -> tuple[Bytes, bool]:
        return tensor.read(start, stop), stop == tensor.row_count

    with ThreadPoolExecutor(threads) as pool:
        for tensor in tensors:
            for start, stop in tensor.row_ranges():
                pending.append(pool.submit(read, tensor, start, stop))
                if len(pending) > threads:
                    yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _padding(size: int) -> bytes:
    return bytes(-size % DEFAULT_ALIGNMENT)


def _string(text: str) -> bytes:
    encoded = text.encode("utf-8", "surrogateescape")
    return struct.pack("<Q", len(encoded)) + encoded


def _tensor_info(name: str, tensor: Tensor, *, offset: int) -> bytes:
    if tensor.type.gguf_id is None:
        raise UnsupportedModel(
            f"GGUF has no type {tensor.type.name}, which {name!r} has. Choose one with --quantize."
        )
    rank = len(tensor.shape)
    fields = rank, *reversed(tensor.shape), tensor.type.gguf_id, offset
    return _string(name) + struct.pack(f"<I{rank}qIQ", *fields)


def _value(key: str, value: Any) -> bytes:
    if isinstance(value, str):
        return struct.pack("<I", STRING) + _string(value)
    if isinstance(value, list | tuple) and all(isinstance(item, str) for item in value):
        return struct.pack("<IIQ", ARRAY, STRING, len(value)) + b"".join(map(_string, value))
    numbers = _typed_numbers(value)
    if numbers.dtype not in _TYPE_IDS or numbers.ndim > 1:
        raise UnsupportedModel(f"GGUF cannot hold {value!r:.80} as the value of {key!r}.")
    kind = _TYPE_IDS[numbers.dtype]
    if numbers.ndim == 0:
        return struct.pack("<I", kind) + numbers.tobytes()
    return struct.pack("<IIQ", ARRAY, kind, len(numbers)) + numbers.tobytes()


def _typed_numbers(value: Any) -> np.ndarray:
    """Narrow to the types that llama.cpp insists on: u32 for a count, i32 in a list, f32."""
    if isinstance(value, bytes):
        return np.frombuffer(value, np.uint8)
    numbers = np.asarray(value)
    if numbers.dtype == np.float64:
        return numbers.astype(np.float32)
    if numbers.dtype == np.int64:
        for narrow in (np.int32,) if numbers.ndim else (np.uint32, np.int32):
            if np.array_equal(numbers.astype(narrow), numbers):
                return numbers.astype(narrow)
    return numbers

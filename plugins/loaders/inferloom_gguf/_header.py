"""Reads a GGUF header, checking every count and length before anything is allocated for it.

`gguf.GGUFReader` takes over 100 times as long on GPT-2's vocabulary (gguf 0.19), which would add
seconds to every start.
"""

import struct
from typing import Any

import attrs
import numpy as np

from inferloom.errors import ModelFileError
from inferloom_files import MappedFile
from inferloom_gguf._format import (
    ALIGNMENT_KEY,
    ARRAY,
    DEFAULT_ALIGNMENT,
    MAGIC,
    NUMBER_FORMATS,
    STRING,
)
from inferloom_gguf._strings import leading_strings

MAX_HEADER_BYTES = 1 << 28
MAX_ENTRIES = 1 << 16
MAX_STRINGS = 1 << 22
MAX_NAME_BYTES = (1 << 16) - 1
MAX_RANK = 4
MAX_DIMENSION = (1 << 31) - 1

_WINDOW_BYTES = 1 << 18
_MIN_STRINGS_PER_WINDOW = 1024  # with fewer, reading them one by one is quicker

_LENGTH = struct.Struct("<Q")
_GGML_MAGICS = (b"lmgg", b"fmgg", b"tjgg")


@attrs.frozen(kw_only=True)
class TensorInfo:
    name: str
    shape: tuple[int, ...]
    """As in PyTorch, which is the reverse of the file's order."""
    type_id: int
    offset: int
    """From the start of the data."""


@attrs.frozen(kw_only=True)
class Header:
    metadata: dict[str, Any]
    tensors: list[TensorInfo]
    alignment: int
    data_start: int


def damaged(file: MappedFile, problem: str) -> ModelFileError:
    return ModelFileError(f"{file.path} is damaged: {problem}. Download or convert it again.")


def read_header(file: MappedFile) -> Header:
    reader = _Reader(file)
    _check_magic_and_version(reader)
    tensor_count = reader.count("the tensor count", MAX_ENTRIES)
    key_count = reader.count("the key count", MAX_ENTRIES)

    metadata: dict[str, Any] = {}
    for index in range(key_count):
        key = reader.string(f"the name of key {index}", MAX_NAME_BYTES)
        if key in metadata:
            raise damaged(file, f"the key {key!r:.80} occurs twice")
        metadata[key] = reader.value(f"{key!r:.80}")

    alignment = metadata.get(ALIGNMENT_KEY, DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment < 1:
        raise damaged(file, f"{ALIGNMENT_KEY!r} is {alignment!r:.80}, not a positive number")

    tensors = [_read_tensor_info(reader, index) for index in range(tensor_count)]
    data_start = reader.position + -reader.position % alignment
    return Header(metadata=metadata, tensors=tensors, alignment=alignment, data_start=data_start)


class _Reader:
    """Each method takes the name of the field that it reads, to use in errors."""

    def __init__(self, file: MappedFile):
        self.file = file
        self.position = 0
        self._string_count = 0

    def take(self, size: int, field: str) -> bytes:
        if self.position + size > MAX_HEADER_BYTES:
            problem = f"{field} takes the header past the limit of {MAX_HEADER_BYTES:,} bytes"
            raise damaged(self.file, problem)
        self.file.require(self.position + size, field)
        self.position += size
        return self.file.stream.read(size)

    def number(self, layout: str, field: str) -> Any:
        return struct.unpack(layout, self.take(struct.calcsize(layout), field))[0]

    def count(self, field: str, limit: int, layout: str = "<Q") -> int:
        count: int = self.number(layout, field)
        if count > limit:
            raise damaged(self.file, f"{field} is {count:,}, over the limit of {limit:,}")
        return count

    def string(self, field: str, limit: int = MAX_HEADER_BYTES) -> str:
        size = self.count(f"the string length of {field}", limit)
        return self.take(size, field).decode("utf-8", "surrogateescape")

    def value(self, field: str) -> Any:
        kind = self.number("<I", f"the type of {field}")
        if kind == STRING:
            return self.string(field)
        if kind == ARRAY:
            return self._array(field)
        return self.number(self._layout(kind, field), field)

    def _array(self, field: str) -> Any:
        kind = self.number("<I", f"the element type of {field}")
        if kind == ARRAY:
            raise damaged(self.file, f"{field} is an array of arrays, which no model uses")
        limit = MAX_STRINGS if kind == STRING else MAX_HEADER_BYTES
        count = self.count(f"the array length of {field}", limit)
        if kind == STRING:
            self._string_count += count
            if self._string_count > MAX_STRINGS:
                problem = f"{field} takes the strings in all arrays past the limit of {limit:,}"
                raise damaged(self.file, problem)
            return self._strings(count, field)
        element = np.dtype(self._layout(kind, field))
        return np.frombuffer(self.take(count * element.itemsize, field), element)

    def _strings(self, count: int, field: str) -> list[str]:
        stream, end = self.file.stream, min(self.file.size, MAX_HEADER_BYTES)
        strings: list[str] = []
        while count - len(strings) >= _MIN_STRINGS_PER_WINDOW:
            window = stream.read(min(_WINDOW_BYTES, end - self.position))
            found, size = leading_strings(window, count - len(strings))
            strings += found
            self.position = stream.seek(self.position + size)
            if len(found) < _MIN_STRINGS_PER_WINDOW:
                break
        strings += self._strings_one_by_one(count - len(strings), end)
        if len(strings) < count:
            self.string(f"item {len(strings):,} of {field}")  # raises the precise error
        return strings

    def _strings_one_by_one(self, count: int, end: int) -> list[str]:
        """A loop over `string`, inlined for speed. It stops at a string that runs past `end`."""
        read, unpack = self.file.stream.read, _LENGTH.unpack
        position = self.position
        strings = []
        for _ in range(count):
            size = unpack(read(8))[0] if position + 8 <= end else 0
            if position + 8 + size > end:
                break
            position += 8 + size
            strings.append(read(size).decode("utf-8", "surrogateescape"))
        self.position = self.file.stream.seek(position)
        return strings

    def _layout(self, kind: int, field: str) -> str:
        if kind not in NUMBER_FORMATS:
            raise damaged(self.file, f"{field} has the unknown value type {kind}")
        return NUMBER_FORMATS[kind]


def _check_magic_and_version(reader: _Reader) -> None:
    path = reader.file.path
    magic = reader.take(len(MAGIC), "a GGUF header")
    if magic in _GGML_MAGICS:
        raise ModelFileError(f"{path} has the GGML format that GGUF replaced. Get a GGUF of it.")
    if magic != MAGIC:
        raise ModelFileError(f"{path} is not a GGUF file: it starts with {magic!r}, not {MAGIC!r}.")
    version = reader.number("<I", "the version")
    if version and not version & 0xFFFF:
        raise ModelFileError(f"{path} is a big-endian GGUF file. Get a little-endian one.")
    if version not in (2, 3):
        raise ModelFileError(
            f"{path} has GGUF version {version}, but only versions 2 and 3 can be read. "
            "Convert the model again."
        )


def _read_tensor_info(reader: _Reader, index: int) -> TensorInfo:
    name = reader.string(f"the name of tensor {index}", MAX_NAME_BYTES)
    tensor = f"the tensor {name!r:.80}"
    rank = reader.count(f"the rank of {tensor}", MAX_RANK, "<I")
    dimensions = [reader.number("<q", f"the shape of {tensor}") for _ in range(rank)]
    if not all(1 <= size <= MAX_DIMENSION for size in dimensions):
        raise damaged(reader.file, f"{tensor} has the impossible shape {dimensions}")
    return TensorInfo(
        name=name,
        shape=tuple(reversed(dimensions)) or (1,),
        type_id=reader.number("<I", f"the type of {tensor}"),
        offset=reader.number("<Q", f"the offset of {tensor}"),
    )

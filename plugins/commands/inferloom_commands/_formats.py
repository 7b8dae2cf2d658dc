"""The file formats of a bulk run. In each, the records of an interrupted run can be counted."""

import io
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO, Literal, Protocol, TypeAlias

import attrs
import numpy as np

from inferloom.results import ModelInfo
from inferloom_command_kit import json_line, one_line

FormatName: TypeAlias = Literal["json", "text", "npy"]


class Format(Protocol):
    name: str

    def header(self, count: int) -> bytes:
        """What comes before `count` records."""

    def encode(self, record: Mapping[str, Any]) -> bytes: ...

    def whole_records(self, stream: BinaryIO) -> Iterator[bytes]:
        """Yield the complete records from the stream's position on."""


class _Lines:
    def header(self, count: int) -> bytes:
        return b""

    def whole_records(self, stream: BinaryIO) -> Iterator[bytes]:
        for line in stream:
            # No record holds a NUL, but a power cut can leave them in place of data.
            if not line.endswith(b"\n") or b"\0" in line:
                break
            yield line


class TextLines(_Lines):
    name = "text"

    def encode(self, record: Mapping[str, Any]) -> bytes:
        return f"{one_line(record['text'])}\n".encode()


class JsonLines(_Lines):
    name = "json"

    def encode(self, record: Mapping[str, Any]) -> bytes:
        return f"{json_line(record)}\n".encode()


@attrs.define
class NpyRows:
    """A float32 matrix, with a row of NaN for an input that failed."""

    width: int
    name = "npy"

    def header(self, count: int) -> bytes:
        stream = io.BytesIO()
        layout = {"descr": "<f4", "fortran_order": False, "shape": (count, self.width)}
        np.lib.format.write_array_header_1_0(stream, layout)
        return stream.getvalue()

    def encode(self, record: Mapping[str, Any]) -> bytes:
        row = record["embedding"]
        return np.asarray(np.full(self.width, np.nan) if row is None else row, "<f4").tobytes()

    def whole_records(self, stream: BinaryIO) -> Iterator[bytes]:
        while len(row := stream.read(4 * self.width)) == 4 * self.width:
            yield row


def format_named(name: FormatName, info: ModelInfo) -> Format:
    formats: list[Format] = [JsonLines(), TextLines(), NpyRows(info.embedding_width or 0)]
    return {each.name: each for each in formats}[name]

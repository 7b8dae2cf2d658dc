"""The file formats of a bulk run. In each, the records of an interrupted run can be counted."""

import codecs
import csv
import io
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, BinaryIO, Literal, Protocol, Self, TypeAlias

import attrs
import numpy as np

from inferloom_command_kit import json_line, one_line
from inferloom_commands._inputs import Inputs, Item

FormatName: TypeAlias = Literal["json", "text", "npy"]

# What a spreadsheet would take for a formula. Some read the full-width signs as these.
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_CONTROL_CODE = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f]")


class Format(Protocol):
    name: str

    def header(self, count: int) -> bytes:
        """What comes before `count` records."""

    def encode(self, item: Item, record: Mapping[Any, Any]) -> bytes: ...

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

    def encode(self, item: Item, record: Mapping[Any, Any]) -> bytes:
        return f"{one_line(record['text'])}\n".encode()


class JsonLines(_Lines):
    name = "json"

    def encode(self, item: Item, record: Mapping[Any, Any]) -> bytes:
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

    def encode(self, item: Item, record: Mapping[Any, Any]) -> bytes:
        row = record["embedding"]
        return np.asarray(np.full(self.width, np.nan) if row is None else row, "<f4").tobytes()

    def whole_records(self, stream: BinaryIO) -> Iterator[bytes]:
        while len(row := stream.read(4 * self.width)) == 4 * self.width:
            yield row


@attrs.define
class CsvRows:
    """The input's columns, and then the `columns`, each with the record's key for it."""

    given: list[str]
    columns: Mapping[str, Any]
    delimiter: str = ","
    has_ids: bool = False
    name = "csv"

    @classmethod
    def of(cls, inputs: Inputs, columns: Mapping[str, Any]) -> Self:
        if inputs.kind == "csv":
            table = inputs.table()
            return cls(table.header, columns, table.delimiter)
        has_ids = inputs.kind == "jsonl"
        return cls(["id", "text"] if has_ids else ["text"], columns, has_ids=has_ids)

    def header(self, count: int) -> bytes:
        names, taken = list(self.given), {name.strip().casefold() for name in self.given}
        for wanted in self.columns:
            name, number = wanted, 1
            while name in taken:
                name = f"{wanted}_{(number := number + 1)}"
            names.append(name)
        return codecs.BOM_UTF8 + self._row(names)  # without the mark, Excel garbles accents

    def encode(self, item: Item, record: Mapping[Any, Any]) -> bytes:
        own = [item.passed.get("id")] * self.has_ids + [item.messages or item.bare_text]
        results = map(record.get, self.columns.values())
        return self._row([*(item.cells or map(_cell, own)), *map(_cell, results)])

    def whole_records(self, stream: BinaryIO) -> Iterator[bytes]:
        lines, quotes = [], 0
        for line in _Lines().whole_records(stream):
            lines.append(line)
            if (quotes := quotes + line.count(b'"')) % 2 == 0:
                yield b"".join(lines)
                lines.clear()

    def _row(self, cells: Iterable[str]) -> bytes:
        # All in quotes, so that a program that also splits at other signs starts no new cell.
        text = io.StringIO()
        csv.writer(text, delimiter=self.delimiter, quoting=csv.QUOTE_ALL).writerow(cells)
        return text.getvalue().encode(errors="backslashreplace")


def _cell(value: Any) -> str:
    if not isinstance(value, str):
        return "" if value is None else json_line(value)
    text = _CONTROL_CODE.sub(lambda match: one_line(match[0]), value)
    return f"'{text}" if _FORMULA.match(text) else text


def format_named(name: FormatName, width: int) -> Format:
    formats: list[Format] = [JsonLines(), TextLines(), NpyRows(width)]
    return {each.name: each for each in formats}[name]

"""The inputs of a bulk run: texts from arguments, the lines of a file, JSON lines or a table."""

import contextlib
import hashlib
import json
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypeAlias

import attrs

import inferloom_files as files
from inferloom.errors import InvalidInput
from inferloom_command_kit import note, standard_input
from inferloom_commands._prompts import STANDARD_INPUT
from inferloom_commands._tables import Table, places_of

TEXT_FIELDS = ("text", "prompt", "input")
MAX_ID_CHARACTERS = 4096

Kind: TypeAlias = Literal["lines", "jsonl", "csv"]

_JSON_ARRAY = re.compile(r'\s*\[\s*($|[{"\]])')


@attrs.frozen(kw_only=True)
class Item:
    """One input: a text, a conversation, or the reason why its line is neither."""

    index: int
    line: int = 0
    text: str = ""
    messages: list[Any] | None = None
    error: InvalidInput | None = None

    is_blank: bool = False
    """Whether its line has only whitespace."""

    passed: Mapping[str, Any] = attrs.field(factory=dict)
    """Fields that are copied to its output line, such as `id`."""

    bare_text: str = ""
    """Its text without the template."""

    pair: str | None = None
    """The second text, from `Inputs.pair_field`."""

    cells: Sequence[str] = ()
    """Its row of a table, as wide as the header."""


@attrs.frozen(kw_only=True)
class Inputs:
    """The `texts` of the arguments, or else the lines of the file at `path`."""

    texts: Sequence[str] = ()
    path: str | None = None
    copy: str | None = None
    """Where a pipe's lines were saved."""

    kind: Kind = "lines"
    field: str | None = None
    pair_field: str | None = None
    template: str = "{}"
    takes_messages: bool = False

    keeps_blank_json: bool = False
    """Whether a blank JSON line is an input, as in a run whose journal has version 1."""

    @property
    def name(self) -> str:
        return "Standard input" if self.path == STANDARD_INPUT else str(self.path)

    def table(self) -> Table:
        return Table(_lines(self), [self.field] if self.field else TEXT_FIELDS, self.name)

    def items(
        self, wanted: Callable[[int], bool] = lambda index: True, *, quiet: bool = False
    ) -> Iterator[Item]:
        """Yield the inputs whose index is `wanted`. Unless `quiet`, note what may surprise."""
        tell = (lambda text: None) if quiet or self.path is None else note
        if self.kind == "csv":
            yield from self._table_items(wanted, tell)
            return
        last_blanks = 0
        for index, (number, line) in enumerate(_input_lines(self)):
            last_blanks = 0 if line.strip() else last_blanks + 1
            if wanted(index) and self.kind == "jsonl" and line.strip():
                yield self._from_json(line, index=index, line=number)
            elif wanted(index):
                yield self._from_text(line, index=index, line=number)
        if last_blanks:
            tell(f"The input ends with blank lines ({last_blanks:,}), and each gets a result.")

    def _table_items(
        self, wanted: Callable[[int], bool], tell: Callable[[str], None]
    ) -> Iterator[Item]:
        table = self.table()
        if table.has_title:
            tell(f"The header is on line {table.header_line}. What is above it is left out.")
        width, ids, blanks = len(table.header), places_of(["id"], table.header), 0
        pairs = self._pair_columns(table)
        for index, (line, row) in enumerate(table.rows()):
            cells = row[:width] + [""] * (width - len(row))
            blanks += not cells[table.column].strip()
            if not wanted(index):
                continue
            known: dict[str, Any] = {"index": index, "line": line, "cells": cells}
            known["pair"] = cells[pairs[0]] if pairs else None
            try:
                known["passed"] = _id_of({"id": cells[ids[0]]} if ids else {})
                if any(map(str.strip, row[width:])):
                    raise InvalidInput(
                        f"The row has {len(row):,} cells, and the header {width:,}. "
                        f"A text that holds {table.delimiter!r} must be in quotes."
                    )
            except InvalidInput as error:
                yield Item(error=error, **known)
            else:
                yield self._from_text(cells[table.column], **known)
        if blanks:
            column = table.header[table.column]
            tell(f"Some rows ({blanks:,}) are blank under {column!r}, and each gets a result.")

    def _pair_columns(self, table: Table) -> list[int]:
        places = places_of([self.pair_field], table.header) if self.pair_field else []
        if self.pair_field and len(places) != 1:
            raise InvalidInput(
                f"{self.name} needs one column named {self.pair_field!r:.80}, and has "
                f"{', '.join(map(repr, table.header)):.200}."
            )
        return places

    def _from_text(self, text: str, /, **known: Any) -> Item:
        is_blank = self.path is not None and not text.strip()
        templated = self.template.replace("{}", text)
        return Item(text=templated, bare_text=text, is_blank=is_blank, **known)

    def _from_json(self, text: str, /, **known: Any) -> Item:
        try:
            content = _decoded(text)
            if isinstance(content, dict):
                known["passed"] = _id_of(content)
                if self.pair_field:
                    known["pair"] = attrs.evolve(self, field=self.pair_field)._content_of(content)
                content = self._content_of(content)
            elif self.pair_field:
                raise InvalidInput("The line must be a JSON object, with both texts of a pair.")
            elif not isinstance(content, str):
                raise InvalidInput("The line must be a JSON object or string.")
        except InvalidInput as error:
            return Item(error=error, **known)
        if isinstance(content, str):
            return self._from_text(content, **known)
        return Item(messages=content, **known)

    def _content_of(self, record: Mapping[str, Any]) -> str | list[Any]:
        usual = [*TEXT_FIELDS, "messages"] if self.takes_messages else TEXT_FIELDS
        known = [self.field] if self.field else usual
        found = [name for name in known if name in record]
        if len(found) != 1:
            raise InvalidInput(
                f"The line needs exactly one of the keys {', '.join(map(repr, known))}, and has "
                f"{', '.join(map(repr, record)) or 'none':.200}. Choose a key with --field."
            )
        content = record[found[0]]
        if isinstance(content, str):
            return content
        if not (self.takes_messages and isinstance(content, list)):
            raise InvalidInput(f"The value of {found[0]!r} must be a string.")
        if self.template != "{}":
            raise InvalidInput("--template applies to texts, but this line holds messages.")
        return content


def can_be_read_twice(inputs: Inputs) -> bool:
    path = inputs.copy or inputs.path
    return path is None or (path != STANDARD_INPUT and Path(path).is_file())


@contextlib.contextmanager
def rereadable(inputs: Inputs) -> Iterator[Inputs]:
    """The same inputs in a form that can be read twice: a pipe's go to a temporary file."""
    if can_be_read_twice(inputs):
        yield inputs
        return
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "inputs")
        with files.write_whole(copy) as stream:
            stream.writelines(f"{line}\n".encode() for line in _lines(inputs))
        yield attrs.evolve(inputs, copy=str(copy))


def count_and_hash(inputs: Inputs) -> tuple[int, str]:
    """This pass also finds a bad encoding or an open quote before any work is done."""
    count, digest = 0, hashlib.sha256()
    if inputs.kind == "csv":
        table = inputs.table()
        digest.update(json.dumps(table.header).encode())
        texts = (json.dumps(cells) for _, cells in table.rows())
    else:
        texts = (line for _, line in _input_lines(inputs))
    for text in texts:
        count += 1
        digest.update(f"{len(text)}:{text}".encode())
    return count, digest.hexdigest()


def _input_lines(inputs: Inputs) -> Iterator[tuple[int, str]]:
    """The lines that are inputs, with their numbers."""
    numbered = enumerate(_lines(inputs), 1)
    if inputs.kind != "jsonl" or inputs.keeps_blank_json:
        yield from numbered
        return
    for index, (number, line) in enumerate(each for each in numbered if each[1].strip()):
        if index == 0 and _JSON_ARRAY.match(line):
            raise InvalidInput(
                f"{inputs.name} holds a JSON array, but --jsonl takes one object on each line. "
                "Convert it with: jq -c '.[]'"
            )
        yield number, line


def _lines(inputs: Inputs) -> Iterator[str]:
    if inputs.path is None:
        yield from inputs.texts
    elif inputs.path == STANDARD_INPUT and inputs.copy is None:
        yield from standard_input().lines()
    else:
        with files.open_text(inputs.copy or inputs.path) as reader:
            yield from reader.lines()


def _decoded(line: str) -> Any:
    try:
        # Files that were joined with `cat` have a byte order mark where each began.
        return json.loads(line.removeprefix("\ufeff"))
    except RecursionError:
        raise InvalidInput("The line is nested too deeply to be read as JSON.") from None
    except json.JSONDecodeError as error:
        raise InvalidInput(
            f"The line is not JSON: {error.msg} at column {error.colno}. "
            "--jsonl takes one object on each line; --lines takes plain text."
        ) from None
    except ValueError as error:
        raise InvalidInput(f"The line cannot be read as JSON: {error}.") from None


def _id_of(record: Mapping[str, Any]) -> dict[str, Any]:
    if "id" not in record:
        return {}
    with contextlib.suppress(RecursionError, ValueError):
        if len(json.dumps(record["id"], allow_nan=False)) <= MAX_ID_CHARACTERS:
            return {"id": record["id"]}
    raise InvalidInput(f"The id must be valid JSON of at most {MAX_ID_CHARACTERS:,} characters.")

"""The journal from which an interrupted run resumes: JSON lines in a file that only grows.

The first line is a header that identifies the run, and each further line is one record. A kill
can tear only the last line, which is then ignored. Version 1 has two layouts of the header:

    {"format": NAME, "version": 1, "run": {...}}    a journal that the user names
    {"version": 1, ...}                             the hidden journal of an output file

The bare word `finished` on the last line marks a complete run.
"""

import contextlib
import json
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any, TypeVar

from inferloom.errors import InvalidInput
from inferloom_command_kit._appending import append_bytes, open_to_append, writing

Record = TypeVar("Record")

VERSION = 1

_FINISHED = b"finished"
_DAMAGED = "the journal is damaged"


class JournalFile:
    """`run` holds all that decides the results: hashes by name, and a mapping of `settings`."""

    def __init__(
        self,
        path: Path,
        run: Mapping[str, Any],
        refusal: Callable[[str], InvalidInput],
        *,
        format: str | None = None,
        nouns: Mapping[str, str] = {},
    ):
        self.path, self.refusal = path, refusal
        self._format, self._nouns = format, nouns
        # As it will be read back, so that a tuple equals the list that it was stored as.
        self._run = json.loads(json.dumps(run, default=repr))
        self._line_ends: list[int] = []
        self.records: list[Any] = []

    def read(self, data: bytes) -> None:
        """Take the records from the file's bytes, or refuse them if they are another run's."""
        lines, position = [], 0
        for line in data.split(b"\n")[:-1]:
            position += len(line) + 1
            if line.strip() not in (b"", _FINISHED):
                lines.append(line)
                self._line_ends.append(position)
        try:
            header, *self.records = map(json.loads, lines)
            problem = self._mismatch(dict(header))
        except (AttributeError, KeyError, TypeError, ValueError, RecursionError):
            problem = _DAMAGED
        if problem:
            raise self.refusal(problem)

    def parsed(
        self, parse: Callable[[Any], Record], start: int = 0, stop: int | None = None
    ) -> list[Record]:
        try:
            return [parse(record) for record in self.records[start:stop]]
        except (KeyError, TypeError, ValueError):
            raise self.refusal(_DAMAGED) from None

    def begin(self, file: IO[bytes], kept: int) -> None:
        """Cut the file after `kept` of the records that were read. If unread, it starts anew."""
        self._file = file
        with writing(self.path):
            file.truncate(self._line_ends[kept] if self._line_ends else 0)
            if not self._line_ends:
                self.add(self._header())
            os.fsync(file.fileno())

    def add(self, record: Any) -> None:
        append_bytes(self._file, json.dumps(record).encode() + b"\n", self.path)

    def finish(self) -> None:
        append_bytes(self._file, _FINISHED + b"\n", self.path)

    def is_unfinished(self) -> bool:
        ending = b"\n" + _FINISHED + b"\n"
        return self.path.exists() and not self.path.read_bytes().endswith(ending)

    def _header(self) -> dict[str, Any]:
        if self._format is None:
            return {"version": VERSION, **self._run}
        return {"format": self._format, "version": VERSION, "run": self._run}

    def _mismatch(self, header: dict[str, Any]) -> str | None:
        if (version := header.pop("version")) != VERSION:
            return f"the journal has version {version!r:.20}, and this inferloom reads {VERSION}"
        earlier = header if self._format is None else header["run"]
        if earlier.keys() != self._run.keys():
            return _DAMAGED
        for key, value in self._run.items():
            if key == "settings":
                if changes := _changed_settings(earlier[key], value):
                    return f"it was made with different settings: {changes}"
            elif earlier[key] != value:
                return f"it was made with a different {self._nouns.get(key, key)}"
        return None


def _changed_settings(earlier: Mapping[str, object], now: Mapping[str, object]) -> str:
    def shown(value: object) -> str:
        return "not set" if value is None else f"{value!r:.60}"

    return "; ".join(
        f"{name} was {shown(earlier.get(name))} and is now {shown(now.get(name))}"
        for name in sorted({*earlier, *now})
        if earlier.get(name) != now.get(name)
    )


class Journal:
    """What `open_journal` gives. A bare `Journal()` has no records and saves none."""

    def __init__(self, file: JournalFile | None = None):
        self._file = file

    def records(
        self, parse: Callable[[Any], Record], start: int = 0, stop: int | None = None
    ) -> list[Record]:
        """Parse a slice of the records that earlier runs left.

        A `KeyError`, `TypeError` or `ValueError` from `parse` refuses the journal as damaged.
        """
        return [] if self._file is None else self._file.parsed(parse, start, stop)

    def add(self, record: Any) -> None:
        if self._file is not None:
            self._file.add(record)


@contextlib.contextmanager
def open_journal(
    path: Path, run: Mapping[str, Any], *, format: str, nouns: Mapping[str, str] = {}
) -> Iterator[Journal]:
    """Create a journal or resume one of the same `run`. `nouns` name its keys in a refusal."""

    def refusal(reason: str) -> InvalidInput:
        return InvalidInput(
            f"Cannot resume from {path}: {reason}. "
            "To start again, name another checkpoint or delete this one."
        )

    journal = JournalFile(path, run, refusal, format=format, nouns=nouns)
    signature = json.dumps({"format": format}).removesuffix("}").encode()
    with open_to_append(path) as file:
        file.seek(0)
        if not signature.startswith(start := file.read(len(signature))):
            raise InvalidInput(f"{path} is no checkpoint. Name a file that does not exist.")
        # Without a whole line, the earlier run was killed while it wrote the header.
        if b"\n" in (data := start + file.read()):
            journal.read(data)
        journal.begin(file, kept=len(journal.records))
        yield Journal(journal)

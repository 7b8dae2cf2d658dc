"""A checkpoint: a file of JSON lines that only grows, so a kill can tear only its last line.

The first line has the format's name and version, and all that decides the results. Each further
line is one record.
"""

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any, TypeVar

import attrs

from inferloom.errors import InvalidInput
from inferloom_perplexity._appending import append, open_to_append
from inferloom_perplexity._identity import Identity

Record = TypeVar("Record")

FORMAT = "inferloom-perplexity"
VERSION = 1

_OPENING = json.dumps({"format": FORMAT}).removesuffix("}").encode()


class Journal:
    """Without a file it has no records and keeps none."""

    def __init__(self, file: IO[bytes] | None = None, path: Path | None = None):
        self._file, self._path = file, path
        self._records: list[Any] = []

    def records(
        self, parse: Callable[[Any], Record], start: int = 0, stop: int | None = None
    ) -> list[Record]:
        """A slice of those that earlier runs left."""
        try:
            return [parse(record) for record in self._records[start:stop]]
        except (KeyError, TypeError, ValueError):
            raise self.refusal("it is damaged") from None

    def add(self, record: Mapping[str, Any]) -> None:
        if self._file is not None:
            append(self._file, json.dumps(record).encode() + b"\n", self._path)

    def refusal(self, reason: str) -> InvalidInput:
        return InvalidInput(
            f"Cannot resume from {self._path}: {reason}. "
            "To start again, name another checkpoint or delete this one."
        )

    def resume(self, identity: Identity) -> None:
        assert self._file is not None
        self._file.seek(0)
        if not _OPENING.startswith(opening := self._file.read(len(_OPENING))):
            raise InvalidInput(f"{self._path} is no checkpoint. Name a file that does not exist.")
        *lines, torn = (opening + self._file.read()).split(b"\n")
        if lines:
            self._read(lines, identity)
        self._file.truncate(self._file.tell() - len(torn))
        if not lines:
            self.add({"format": FORMAT, "version": VERSION, "run": attrs.asdict(identity)})

    def _read(self, lines: list[bytes], identity: Identity) -> None:
        try:
            header, *self._records = map(json.loads, filter(bytes.strip, lines))
            if header["version"] != VERSION:
                problem = f"it has version {header['version']!r:.20}, and this reads {VERSION}"
            else:
                difference = identity.difference(Identity(**header["run"]))
                problem = f"it was made with {difference}" if difference else ""
        except (AttributeError, KeyError, TypeError, ValueError, RecursionError):
            problem = "it is damaged"
        if problem:
            raise self.refusal(problem)


@contextlib.contextmanager
def open_journal(path: Path, identity: Identity) -> Iterator[Journal]:
    with open_to_append(path) as file:
        journal = Journal(file, path)
        journal.resume(identity)
        yield journal

"""A checkpoint: a file of JSON lines that only grows, so a kill can tear only its last line.

The first line has the format's name and version, and all that decides the results. Each further
line is one record.
"""

import contextlib
import json
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any, TypeVar

import attrs

from inferloom import InferloomError
from inferloom.errors import InvalidInput

Record = TypeVar("Record")

FORMAT = "inferloom-perplexity"
VERSION = 1

_OPENING = json.dumps({"format": FORMAT}).removesuffix("}").encode()


@attrs.frozen(kw_only=True)
class Identity:
    """Hashes of the weights, the text and its ids, and the settings by their names."""

    model: str
    text: str
    ids: str
    settings: Mapping[str, Any]

    def difference(self, earlier: "Identity") -> str | None:
        if self.model != earlier.model:
            return "a different model"
        if self.text != earlier.text:
            return "a different text"
        changes = [
            f"{name} was {was or 'not set'} and is now {now or 'not set'}"
            for name in sorted({*self.settings, *earlier.settings})
            if (was := _spelled(earlier.settings.get(name)))
            != (now := _spelled(self.settings.get(name)))
        ]
        if changes:
            return f"different settings: {'; '.join(changes)}"
        return "a different tokenizer" if self.ids != earlier.ids else None


def _spelled(value: object) -> str:
    return "" if value is None else f"{value!r:.60}"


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
            header, *self._records = map(json.loads, lines)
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


@contextlib.contextmanager
def open_to_append(path: Path) -> Iterator[IO[bytes]]:
    """Open or make a plain file, unbuffered and for this run alone."""
    try:
        if path.exists() and not path.is_file():
            raise InvalidInput(f"{path} is not a plain file, so it cannot be a checkpoint.")
        file = path.open("a+b", buffering=0)
    except OSError as cause:
        raise InferloomError(f"Cannot write {path}: {cause.strerror}.") from None
    with file:
        if _is_in_use(file):
            raise InvalidInput(f"Another run is using {path} now.")
        yield file


def _is_in_use(file: IO[bytes]) -> bool:
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:  # any other error comes from a file system without locks
            return isinstance(error, BlockingIOError)
    return False


def append(file: IO[bytes], data: bytes, place: object) -> None:
    """Write all of `data` to an unbuffered file, which may take only a part at a time."""
    left = memoryview(data)
    try:
        while left:
            left = left[file.write(left) :]
    except OSError as cause:
        raise InferloomError(f"Cannot write to {place}: {cause.strerror}.") from None

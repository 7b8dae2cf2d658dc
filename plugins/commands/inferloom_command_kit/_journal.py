"""The journal from which an interrupted run resumes: JSON lines in a file that only grows.

The first line is a header that identifies the run, and each further line is one record. A kill
can tear only the last line, which is then ignored. The header has one of two layouts:

    {"format": NAME, "version": 1, "run": {...}}    a journal that the user names
    {"version": N, ...}                             the hidden journal of an output file

The bare word `finished` on a line is no record: it marks a complete run.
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

_DAMAGED = "the journal is damaged"


def read_journal(
    data: bytes,
    header: Mapping[str, Any],
    refusal: Callable[[str], InvalidInput],
    *,
    parse: Callable[[Any], Any] = lambda record: record,
    nouns: Mapping[str, str] = {},
) -> list[Any]:
    """Return the records in a journal's bytes. Raise `refusal(reason)` if it has another header."""
    # As it would be read back, so that a tuple equals the list that it was stored as.
    expected = json.loads(_line(header))
    lines = (line for line in data.split(b"\n")[:-1] if line.strip() not in (b"", b"finished"))
    try:
        found, *records = map(json.loads, lines)
        if not (problem := _mismatch(dict(found), expected, nouns)):
            return list(map(parse, records))
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError):
        problem = _DAMAGED
    raise refusal(problem)


def _line(value: Any) -> bytes:
    return json.dumps(value, default=repr).encode() + b"\n"


def _mismatch(
    found: dict[str, Any], expected: dict[str, Any], nouns: Mapping[str, str]
) -> str | None:
    if (version := found["version"]) != (known := expected["version"]):
        return f"the journal has version {version!r:.20}, and this inferloom reads {known}"
    earlier, run = (found["run"], expected["run"]) if "run" in expected else (found, expected)
    if earlier.keys() != run.keys():
        return _DAMAGED
    for key, value in run.items():
        if key == "settings":
            if changes := _changed_settings(earlier[key], value):
                return f"it was made with different settings: {changes}"
        elif earlier[key] != value:
            return f"it was made with a different {nouns.get(key, key)}"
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

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._path = Path()
        self._earlier: list[Any] = []

    def records(
        self, parse: Callable[[Any], Record], start: int = 0, stop: int | None = None
    ) -> list[Record]:
        """Parse a slice of the records that earlier runs left.

        A `KeyError`, `TypeError` or `ValueError` from `parse` refuses the journal as damaged.
        """
        try:
            return [parse(record) for record in self._earlier[start:stop]]
        except (KeyError, TypeError, ValueError):
            raise self._refusal(_DAMAGED) from None

    def add(self, record: Any) -> None:
        if self._file is not None:
            append_bytes(self._file, json.dumps(record).encode() + b"\n", self._path)

    def _refusal(self, reason: str) -> InvalidInput:
        return InvalidInput(
            f"Cannot resume from {self._path}: {reason}. "
            "To start again, name another checkpoint or delete this one."
        )


@contextlib.contextmanager
def open_journal(
    path: Path, run: Mapping[str, Any], *, format: str, nouns: Mapping[str, str] = {}
) -> Iterator[Journal]:
    """Create a journal or resume one of the same `run`. `nouns` name its keys in a refusal.

    `run` holds all that decides the results: hashes by name, and a mapping of `settings`.
    """
    header = {"format": format, "version": VERSION, "run": run}
    signature = json.dumps({"format": format}).removesuffix("}").encode()
    with open_to_append(path) as file:
        journal = Journal()
        journal._file, journal._path = file, path
        file.seek(0)
        if not signature.startswith(start := file.read(len(signature))):
            raise InvalidInput(f"{path} is no checkpoint. Name a file that does not exist.")
        data = start + file.read()
        # Without a whole line, the earlier run was killed while it wrote the header.
        if whole := data.rfind(b"\n") + 1:
            journal._earlier = read_journal(data, header, journal._refusal, nouns=nouns)
        with writing(path):
            file.truncate(whole)
            if not whole:
                append_bytes(file, _line(header), path)
            os.fsync(file.fileno())
        yield journal

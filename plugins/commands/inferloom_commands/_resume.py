"""An output file that grows record by record, and the journal that lets a later run finish it.

The journal of `out.jsonl` is `.out.jsonl.resume`. Its first line is a JSON object that says what
is being computed. Then comes the index of each input that failed, and at last `finished`. How far
the run came is read from the output itself, so that no kill can leave the two at odds.
"""

import contextlib
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import attrs

import inferloom_files as files
from inferloom import InferloomError
from inferloom.errors import InvalidInput, different_settings
from inferloom_commands._formats import Format

VERSION = 1

_FINISHED = "finished"
_START_AGAIN = "To start again, delete the output file."


def _as_stored(settings: Mapping[str, Any]) -> Mapping[str, Any]:
    return dict(json.loads(json.dumps(settings, default=repr)))


@attrs.frozen(kw_only=True)
class Run:
    """All that decides an output file."""

    model: str
    input: str
    count: int
    settings: Mapping[str, Any] = attrs.field(converter=_as_stored)

    def difference(self, earlier: "Run") -> str | None:
        if self.model != earlier.model:
            return "a different model"
        if self.input != earlier.input:
            return "different input"
        return different_settings(earlier.settings, self.settings)


def journal_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.resume")


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as cause:
        raise InferloomError(f"Cannot write {path}: {cause.strerror}.") from None


class OutputFile:
    """It starts with `done` records, `failed` of them failures.

    Nothing in it changes before the first new record, so a run that cannot start does no harm.
    """

    def __init__(self, path: Path, form: Format, run: Run, *, resume: bool):
        self._path, self._form, self._run, self._resume = path, form, run, resume
        self._journal = journal_of(path)
        self._header = form.header(run.count)
        self._kept_bytes = 0
        self._has_begun = False
        self.done = 0
        self.failed: list[int] = []

    def __enter__(self) -> Self:
        self._is_new = not self._path.exists()
        with writing(self._path), contextlib.ExitStack() as on_error:
            self._stream = on_error.enter_context(self._path.open("a+b"))
            files.lock(self._stream, self._path)
            if self._stream.seek(0, os.SEEK_END) > len(self._header):
                self._inspect()
            on_error.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        with contextlib.suppress(OSError):  # `append` has reported a full disk already
            self._stream.close()
            if self._is_new and not self._has_begun:
                self._path.unlink()

    def append(self, record: Mapping[str, Any]) -> None:
        with writing(self._path):
            self._begin()
            if "error" in record:
                self._add_to_journal(record["index"])
            self._stream.write(self._form.encode(record))
            self._stream.flush()

    def finish(self) -> None:
        with writing(self._path):
            self._begin()
            self._stream.flush()
            os.fsync(self._stream.fileno())
            self._add_to_journal(_FINISHED)

    def _inspect(self) -> None:
        """Decide what to do with the records that are there."""
        if not self._resume:
            ending = f"\n{_FINISHED}\n".encode()
            if self._journal.exists() and not self._journal.read_bytes().endswith(ending):
                raise InvalidInput(
                    f"{self._path} holds an unfinished run. Add --resume to finish it. "
                    + _START_AGAIN
                )
            return
        earlier, failed = self._read_journal()
        if difference := self._run.difference(earlier):
            raise self._cannot_resume(f"it was made with {difference}")
        self._stream.seek(0)
        header = self._stream.read(len(self._header))
        self.done, size = self._form.whole_records(self._stream)
        if header != self._header or self.done > self._run.count:
            raise self._cannot_resume("something else has written to it")
        self._kept_bytes = len(header) + size
        self.failed = sorted(index for index in failed if index < self.done)

    def _read_journal(self) -> tuple[Run, set[int]]:
        if not self._journal.exists():
            raise self._cannot_resume(f"{self._journal}, which says how it was made, is missing")
        first, *rest = files.read_text(self._journal).split("\n")
        try:
            fields = dict(json.loads(first))
            if (version := fields.pop("version")) != VERSION:
                raise self._cannot_resume(
                    f"its journal has version {version!r:.20}, and this inferloom reads {VERSION}"
                )
            # What follows the last newline is empty, or was torn.
            failed = {int(line) for line in rest[:-1] if line != _FINISHED}
            return Run(**fields), failed
        except InvalidInput:
            raise
        except (KeyError, TypeError, ValueError, RecursionError):
            raise self._cannot_resume(f"{self._journal} is damaged") from None

    def _cannot_resume(self, reason: str) -> InvalidInput:
        return InvalidInput(f"Cannot resume {self._path}: {reason}. {_START_AGAIN}")

    def _begin(self) -> None:
        if self._has_begun:
            return
        # The old records go first, so that the new journal can never vouch for them.
        self._stream.truncate(self._kept_bytes)
        lines = [json.dumps({"version": VERSION, **attrs.asdict(self._run)}), *self.failed]
        with files.write_whole(self._journal) as journal:
            journal.writelines(f"{line}\n".encode() for line in lines)
        self._has_begun = True
        if not self._kept_bytes:
            self._stream.write(self._header)

    def _add_to_journal(self, entry: object) -> None:
        with self._journal.open("ab") as journal:
            journal.write(f"{entry}\n".encode())

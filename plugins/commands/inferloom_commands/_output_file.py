"""An output file that grows record by record, and that a later run can finish.

The journal of `out.jsonl` is `.out.jsonl.resume`. Its records are the indices of the inputs that
failed. Progress is read from the output itself, so that no kill can make the two disagree.

In version 1 a blank JSON line had an index and a record, and no output was a table.
"""

import contextlib
import json
import operator
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import inferloom_files as files
from inferloom.errors import InvalidInput
from inferloom_command_kit import append_bytes, open_to_append, read_journal, writing
from inferloom_commands._formats import Format

VERSION = 2

_FINISHED = b"finished\n"
_START_AGAIN = "To start again, delete the output file."


def journal_path(output: Path) -> Path:
    return output.with_name(f".{output.name}.resume")


def version_to_resume(output: Path) -> int:
    """A resumed run keeps the format version that it began with."""
    with contextlib.suppress(OSError), journal_path(output).open("rb") as journal:
        if output.stat().st_size and journal.readline().startswith(b'{"version": 1,'):
            return 1
    return VERSION


class OutputFile:
    """A file for the `run["count"]` records of a run. `done` are there already.

    Nothing changes on disk before the first new record, so a run that cannot start does no harm.
    """

    def __init__(self, path: Path, format: Format, run: Mapping[str, Any], *, resume: bool):
        self._path, self._format, self._run, self._resume = path, format, run, resume
        self._journal_path = journal_path(path)
        self._header = format.header(run["count"])
        self._files = contextlib.ExitStack()
        self._kept_bytes = 0
        self._has_begun = False
        self.done = 0
        self.failed: list[int] = []
        """The indices of the failures that earlier runs left."""

    def __enter__(self) -> Self:
        with writing(self._path), contextlib.ExitStack() as on_error:
            self._is_new = not self._path.exists()
            on_error.push(self._files)
            self._open()
            if self._stream.seek(0, os.SEEK_END) > len(self._header):
                self._check_earlier_run()
            on_error.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        self._files.close()
        if self._is_new and not self._has_begun:
            with contextlib.suppress(OSError):
                self._path.resolve().unlink()

    def replace_failures(self, records: Iterable[tuple[int, bytes]]) -> None:
        """Put new records, by ascending index, in place of failures: all of them or none."""
        records = iter(records)
        if (upcoming := next(records, None)) is None:
            return
        replaced = set()
        with files.write_whole(self._path) as stream:
            stream.write(self._header)
            for index, stored in enumerate(self._stored_records()):
                if upcoming is not None and upcoming[0] == index:
                    stream.write(upcoming[1])
                    replaced.add(index)
                    upcoming = next(records, None)
                else:
                    stream.write(stored)
            self._kept_bytes = stream.tell()
            self._files.close()  # Windows replaces no file that is open
        self._open()
        # If the run is killed before the journal is rewritten, these inputs just run again.
        self.failed = [index for index in self.failed if index not in replaced]
        self._begin()

    def append(self, index: int, data: bytes, *, has_failed: bool) -> None:
        self._begin()
        if has_failed:
            append_bytes(self._journal, b"%d\n" % index, self._journal_path)
        append_bytes(self._stream, data, self._path)

    def finish(self) -> None:
        self._begin()
        with writing(self._path):
            os.fsync(self._stream.fileno())
        append_bytes(self._journal, _FINISHED, self._journal_path)

    def _open(self) -> None:
        self._stream = self._files.enter_context(open_to_append(self._path))

    def _check_earlier_run(self) -> None:
        """Resume after the records that are there, or make sure that they may be overwritten."""
        journal = self._journal_path.read_bytes() if self._journal_path.exists() else None
        if not self._resume:
            if journal is not None and not journal.endswith(b"\n" + _FINISHED):
                raise InvalidInput(
                    f"{self._path} holds an unfinished run. Add --resume to finish it. "
                    + _START_AGAIN
                )
            return
        if journal is None:
            raise self._refusal(f"{self._journal_path}, which says how it was made, is missing")
        failed = read_journal(journal, self._run, self._refusal, parse=operator.index)
        self._kept_bytes = len(self._header)
        for record in self._stored_records():
            self.done += 1
            self._kept_bytes += len(record)
        if self.done > self._run["count"]:
            raise self._refusal("something else has written to it")
        # Indices past `done` belong to records that were lost.
        self.failed = [index for index in failed if index < self.done]

    def _stored_records(self) -> Iterator[bytes]:
        with open(self._stream.fileno(), "rb", closefd=False) as stream:
            stream.seek(0)
            if stream.read(len(self._header)) != self._header:
                raise self._refusal("something else has written to it")
            yield from self._format.whole_records(stream)

    def _refusal(self, reason: str) -> InvalidInput:
        return InvalidInput(f"Cannot resume {self._path}: {reason}. {_START_AGAIN}")

    def _begin(self) -> None:
        if self._has_begun:
            return
        # Truncate after the new journal is written but before it replaces the old one, so that a
        # kill never leaves stale records beside a new journal.
        with files.write_whole(self._journal_path) as journal:
            lines = (json.dumps(each, default=repr) for each in (self._run, *self.failed))
            journal.writelines(f"{line}\n".encode() for line in lines)
            journal.flush()
            with writing(self._path):
                self._stream.truncate(self._kept_bytes)
        self._has_begun = True
        self._journal = self._files.enter_context(open_to_append(self._journal_path))
        if not self._kept_bytes:
            append_bytes(self._stream, self._header, self._path)

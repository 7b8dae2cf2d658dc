"""An output file that grows record by record, and that a later run can finish.

The journal of `out.jsonl` is `.out.jsonl.resume`. Its records are the indices of the inputs that
failed. Progress is read from the output itself, so that no kill can make the two disagree.
"""

import bisect
import contextlib
import operator
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from inferloom.errors import InvalidInput
from inferloom_command_kit._appending import lock, open_to_append, writing
from inferloom_command_kit._formats import Format
from inferloom_command_kit._journal import JournalFile

_START_AGAIN = "To start again, delete the output file."


def journal_path(output: Path) -> Path:
    return output.with_name(f".{output.name}.resume")


class OutputFile:
    """A file for the `run["count"]` records of a run. `done` are there already, `failed` of them.

    Nothing changes on disk before the first new record, so a run that cannot start does no harm.
    """

    def __init__(self, path: Path, format: Format, run: Mapping[str, Any], *, resume: bool):
        self._path, self._format, self._resume = path, format, resume
        self._count = run["count"]
        self._journal = JournalFile(journal_path(path), run, self._cannot_resume)
        self._header = format.header(self._count)
        self._journal_owner = contextlib.ExitStack()
        self._kept_bytes = 0
        self._has_begun = False
        self.done = self.failed = 0

    def __enter__(self) -> Self:
        self._is_new = not self._path.exists()
        with writing(self._path), contextlib.ExitStack() as on_error:
            self._stream = on_error.enter_context(self._path.open("a+b"))
            lock(self._stream, self._path)
            if self._stream.seek(0, os.SEEK_END) > len(self._header):
                self._check_earlier_run()
            on_error.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        self._journal_owner.close()
        with contextlib.suppress(OSError):  # `append` has reported a full disk already
            self._stream.close()
            if self._is_new and not self._has_begun:
                self._path.unlink()

    def append(self, record: Mapping[str, Any]) -> None:
        with writing(self._path):
            self._begin()
            if "error" in record:
                self._journal.add(record["index"])
            self._stream.write(self._format.encode(record))
            self._stream.flush()

    def finish(self) -> None:
        with writing(self._path):
            self._begin()
            self._stream.flush()
            os.fsync(self._stream.fileno())
            self._journal.finish()

    def _check_earlier_run(self) -> None:
        """Resume after the records that are there, or make sure that they may be overwritten."""
        journal = self._journal
        if not self._resume:
            if journal.is_unfinished():
                raise InvalidInput(
                    f"{self._path} holds an unfinished run. Add --resume to finish it. "
                    + _START_AGAIN
                )
            return
        if not journal.path.exists():
            raise self._cannot_resume(f"{journal.path}, which says how it was made, is missing")
        journal.read(journal.path.read_bytes())
        self._stream.seek(0)
        header = self._stream.read(len(self._header))
        self.done, size = self._format.whole_records(self._stream)
        if header != self._header or self.done > self._count:
            raise self._cannot_resume("something else has written to it")
        self._kept_bytes = len(header) + size
        # The indices ascend. Those past `done` belong to records that were lost.
        self.failed = bisect.bisect_left(journal.parsed(operator.index), self.done)

    def _cannot_resume(self, reason: str) -> InvalidInput:
        return InvalidInput(f"Cannot resume {self._path}: {reason}. {_START_AGAIN}")

    def _begin(self) -> None:
        if self._has_begun:
            return
        # Drop the old records first: a kill must never leave them beside a new run's journal.
        self._stream.truncate(self._kept_bytes)
        file = self._journal_owner.enter_context(open_to_append(self._journal.path))
        self._journal.begin(file, kept=self.failed)
        self._has_begun = True
        if not self._kept_bytes:
            self._stream.write(self._header)

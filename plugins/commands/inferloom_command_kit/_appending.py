"""Files that only grow. They are unbuffered, so a kill loses nothing that was written."""

import contextlib
import errno
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from inferloom import InferloomError
from inferloom.errors import InvalidInput

STDOUT = "to standard output"

_SECONDS_UNTIL_RETRY = 0.002


@contextlib.contextmanager
def writing(path: object) -> Iterator[None]:
    """Report the block's `OSError` as a failure to write `path`."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as cause:
        if sys.platform == "win32" and cause.errno == errno.EINVAL and path == STDOUT:
            raise BrokenPipeError from None  # how Windows reports a closed pipe
        raise InferloomError(f"Cannot write {path}: {cause.strerror}.") from None


@contextlib.contextmanager
def open_to_append(path: Path) -> Iterator[IO[bytes]]:
    """Open or create a plain file, and lock it against other runs until the block ends."""
    with writing(path):
        if path.exists() and not path.is_file():
            raise InvalidInput(f"{path} is not a plain file, so a run cannot be saved in it.")
        file = path.open("a+b", buffering=0)
    with file:
        _lock(file, path)
        yield file


def _lock(file: IO[bytes], path: Path) -> None:
    """Lock the open file itself, so that no lock file is left behind. Closing it unlocks it."""
    import filelock  # 60 ms, which most commands need not spend

    with contextlib.suppress(OSError):  # a file system without locks
        if not filelock.lock_descriptor(file.fileno(), blocking=False):
            raise InvalidInput(f"Another run is using {path} now.")


def append_bytes(file: IO[bytes], data: bytes, path: object) -> None:
    """Write all of `data` to an unbuffered file, which may take only a part at a time."""
    remaining = memoryview(data)
    with writing(path):
        while remaining:
            written: int | None = file.write(remaining)
            if written is None:  # a full pipe that does not block; Windows cannot `select` one
                time.sleep(_SECONDS_UNTIL_RETRY)
            remaining = remaining[written or 0 :]

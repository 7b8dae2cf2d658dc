"""Files that only grow, and are unbuffered so that a kill loses nothing that was written."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import inferloom_files as files
from inferloom import InferloomError
from inferloom.errors import InvalidInput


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
        files.lock(file, path)
        yield file


def append(file: IO[bytes], data: bytes, place: object) -> None:
    """Write all of `data` to an unbuffered file, which may take only a part at a time."""
    left = memoryview(data)
    try:
        while left:
            left = left[file.write(left) :]
    except OSError as cause:
        raise InferloomError(f"Cannot write to {place}: {cause.strerror}.") from None

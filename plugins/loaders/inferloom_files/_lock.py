"""Keeping two runs from writing one file."""

import os
import sys
from typing import IO

from inferloom.errors import InvalidInput


def lock(stream: IO[bytes], path: str | os.PathLike[str]) -> None:
    """Keep other runs off an open file until it is closed, where the system has locks."""
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InvalidInput(f"Another run is using {path} now.") from None
        except OSError:
            pass  # a file system without locks

"""Writing a file whole or not at all."""

import contextlib
import os
import secrets
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from inferloom.errors import InferloomError

# The temporary name ends as the file's does, and fits in 255 bytes at four bytes a character.
_KEPT_CHARACTERS = 59


@contextlib.contextmanager
def write_whole(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Write to a temporary file, which replaces `path` only if the block ends without error.

    As when a file is written in place, a link is followed and the permissions stay.
    """
    target = Path(os.path.realpath(path))
    partial = target.parent / f".{target.name[-_KEPT_CHARACTERS:]}.{secrets.token_hex(4)}.partial"
    try:
        if target.exists() and not target.is_file():  # renaming would replace a pipe or a device
            raise InferloomError(f"Cannot write {path}: it is not a regular file.")
        unnamed = _open_unnamed(target.parent)
        with unnamed or partial.open("xb") as stream:
            yield stream
            stream.flush()
            os.fsync(descriptor := stream.fileno())
            if unnamed:  # giving any `src_dir_fd` makes Python follow the link in /proc
                os.link(f"/proc/self/fd/{descriptor}", partial, src_dir_fd=descriptor)
        with contextlib.suppress(OSError):  # no earlier file, or a file system without modes
            partial.chmod(stat.S_IMODE(target.stat().st_mode))
        partial.replace(target)
    except OSError as cause:
        raise InferloomError(f"Cannot write {path}: {cause.strerror}.") from cause
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def _open_unnamed(folder: Path) -> BinaryIO | None:
    """Where Linux allows, open a file without a name, so that even `kill -9` leaves nothing."""
    if hasattr(os, "O_TMPFILE") and Path("/proc/self/fd").is_dir():
        with contextlib.suppress(OSError):
            return os.fdopen(os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666), "wb")
    return None

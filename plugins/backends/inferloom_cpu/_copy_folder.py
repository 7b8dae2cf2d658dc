"""The folder of packed copies: finds a model's, or writes it and removes those that are stale."""

import contextlib
import logging
import os
import shutil
import stat
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import attrs

from inferloom.errors import InferloomError
from inferloom.loader import SourceFile
from inferloom_cpu._copy_file import NewerVersion, Record, read_record, write_record, write_weights
from inferloom_cpu._messages import gigabytes
from inferloom_files import write_whole

_SUFFIX = ".packed"
_ELSEWHERE = "Set INFERLOOM_CACHE to another folder, or load without mapped=True."

_log = logging.getLogger("inferloom.cpu")


@attrs.frozen(kw_only=True)
class Contents:
    size: int
    pieces: Callable[[], Iterable[bytes]]


def open_copy(name: str, key: str, sources: tuple[SourceFile, ...], contents: Contents) -> BinaryIO:
    """Open the copy of that name, after writing it unless it is whole and has that key."""
    with _in_folder() as folder:
        path = folder / (name + _SUFFIX)
        if stream := _open_matching(path, key, contents.size):
            return stream
        with _locked(folder):
            if stream := _open_matching(path, key, contents.size):  # another process wrote it
                return stream
            path.unlink(missing_ok=True)
            _remove_stale(folder)
            _check_space(folder, contents.size)
            _log.warning(
                "Writing a packed copy of the weights (%s) to %s, for later starts to map. "
                "To remove it, delete that file.",
                gigabytes(contents.size),
                path,
            )
            # In the past, and even, because some file systems keep no odd seconds.
            record = Record(key=key, sources=sources, modified=int(time.time()) // 2 * 2 - 2)
            _write(path, record, contents)
            return path.open("rb")


def temporary_copy(contents: Contents) -> BinaryIO:
    """A copy without a name, which the system removes once it is neither open nor mapped."""
    with _in_folder() as folder, contextlib.ExitStack() as on_error:
        _check_space(folder, contents.size)
        stream = on_error.enter_context(tempfile.TemporaryFile(dir=folder))
        write_weights(stream, contents.pieces())
        stream.flush()
        on_error.pop_all()
        return stream


@contextlib.contextmanager
def _in_folder() -> Iterator[Path]:
    """Its errors are no `BackendError`, to which `auto` would answer with a slower backend."""
    cache = os.environ.get("INFERLOOM_CACHE") or Path(
        os.environ.get("XDG_CACHE_HOME") or "~/.cache", "inferloom"
    )
    folder = Path(os.path.expanduser(cache), "packed").absolute()  # noqa: PTH111 (never raises)
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        status = folder.stat()
        if not _is_ours(status):
            raise InferloomError(f"{folder} belongs to another user. {_ELSEWHERE}")
        if sys.platform != "win32" and status.st_mode & 0o077:
            folder.chmod(0o700)
        yield folder
    except OSError as cause:
        raise InferloomError(
            f"Cannot keep a packed copy in {folder}: {cause.strerror or cause}. {_ELSEWHERE}"
        ) from cause


def _is_ours(status: os.stat_result) -> bool:
    return sys.platform == "win32" or status.st_uid == os.geteuid()


def _open_matching(path: Path, key: str, size: int) -> BinaryIO | None:
    with contextlib.ExitStack() as on_mismatch, contextlib.suppress(OSError, NewerVersion):
        if not stat.S_ISREG(path.lstat().st_mode):
            return None
        stream = on_mismatch.enter_context(path.open("rb"))
        status = os.fstat(stream.fileno())
        if _is_ours(status) and (found := read_record(stream)):
            record, weight_bytes = found
            if (record.key, weight_bytes, record.modified) == (key, size, status.st_mtime):
                _log.info("Mapping the packed copy %s. To remove it, delete that file.", path)
                on_mismatch.pop_all()
                return stream
    return None


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """One process writes at a time. The system releases the lock of one that is killed."""
    import filelock  # slow to import, and not needed once the copy exists

    lock = filelock.FileLock(folder / ".lock", mode=0o600)
    try:
        lock.acquire(timeout=1)
    except filelock.Timeout:
        _log.warning("Waiting for another process, which is writing a packed copy to %s.", folder)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def _remove_stale(folder: Path) -> None:
    """A process that has one of them mapped keeps its pages."""
    partial = folder.glob(f".*{_SUFFIX}.*.partial")
    for path in [*partial, *filter(_is_stale, folder.glob(f"*{_SUFFIX}"))]:
        with contextlib.suppress(OSError):
            path.unlink()
            _log.info("Removed %s, which is unfinished or whose source has changed.", path)


def _is_stale(path: Path) -> bool:
    try:
        if not path.is_file():
            return False
        with path.open("rb") as stream:
            found = read_record(stream)
    except (OSError, NewerVersion):
        return False
    return found is None or not all(source.is_unchanged() for source in found[0].sources)


def _check_space(folder: Path, size: int) -> None:
    usage = shutil.disk_usage(folder)
    if usage.total and usage.free < size:  # some network file systems report only zeros
        raise InferloomError(
            f"A packed copy of the weights takes {gigabytes(size)}, but {folder} has "
            f"{gigabytes(usage.free)} free. {_ELSEWHERE}"
        )


def _write(path: Path, record: Record, contents: Contents) -> None:
    try:
        with write_whole(path) as stream:
            write_weights(stream, contents.pieces())
            write_record(stream, record)
    except InferloomError as error:
        raise error.__cause__ if isinstance(error.__cause__, OSError) else error from None
    path.chmod(0o600)
    os.utime(path, (record.modified, record.modified))

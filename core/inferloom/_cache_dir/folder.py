"""The folder of entries: private to its user, bounded in size, and shared by processes.

Reading takes no lock, because an entry appears by a rename and is checked as it is read. For the
same reason nothing is synced: what a power cut damages is a miss.
"""

import contextlib
import os
import shutil
import stat
import sys
from pathlib import Path

from inferloom._cache_dir.entry import entry_size, read_entry, write_entry
from inferloom.arrays import Bytes
from inferloom.errors import InvalidInput

_SUFFIX = ".page"
_BLOCK_BYTES = 4096
_LOCK_SECONDS = 0.02
_LEFT_FREE_BYTES = 1 << 30  # or a twentieth of a small disk
_SWEPT_SHARE = 7 / 8  # so that the folder is not listed for every entry
_NO_LINKS_OR_WAITING = getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_NONBLOCK", 0)


class Folder:
    """An entry's `rank` is kept as its time of modification, and the lowest is removed first."""

    def __init__(self, cache_dir: str | os.PathLike[str], limit: int):
        if not isinstance(cache_dir, str | os.PathLike) or not os.fspath(cache_dir):
            raise InvalidInput(f"cache_dir= is the path of a folder, not {cache_dir!r:.80}.")
        self._limit = limit
        self._has_counted = False
        try:
            self.path = Path(cache_dir, "prefixes").expanduser().absolute()
            self._make_private()
        except (OSError, RuntimeError, ValueError) as error:
            reason = getattr(error, "strerror", None) or error
            raise InvalidInput(f"Cannot keep a cache in {cache_dir}: {reason}.") from error

    def has(self, name: bytes) -> bool:
        return os.path.lexists(self._path_of(name))

    def read(self, name: bytes) -> Bytes | None:
        """An entry that is damaged or another user's is removed."""
        path = self._path_of(name)
        with contextlib.suppress(OSError), open(path, "rb", opener=_open_privately) as stream:
            status = os.fstat(stream.fileno())
            is_trusted = stat.S_ISREG(status.st_mode) and _is_ours(status)
            if is_trusted and (content := read_entry(stream, name)) is not None:
                return content
        with contextlib.suppress(OSError):
            path.unlink()
        return None

    def set_rank(self, name: bytes, rank: int) -> bool:
        """Return whether there is such an entry."""
        try:
            os.utime(self._path_of(name), ns=(rank, rank))
        except OSError:
            return False
        return True

    def write(self, name: bytes, content: Bytes, rank: int) -> None:
        """Raises `TimeoutError` while another process writes, and any other `OSError`."""
        import filelock  # slow to import

        self._make_private()
        # Only the holder of the lock writes, so one name serves, and a killed writer's is replaced.
        partial = self.path / ".partial"
        lock = filelock.FileLock(self.path / ".lock", mode=0o600)
        with lock.acquire(timeout=_LOCK_SECONDS, poll_interval=_LOCK_SECONDS / 10):
            partial.unlink(missing_ok=True)
            self._make_room(_in_blocks(entry_size(content)))
            try:
                with open(partial, "xb", opener=_open_privately) as stream:
                    write_entry(stream, name, content)
                os.utime(partial, ns=(rank, rank))
                partial.replace(self._path_of(name))
            finally:
                partial.unlink(missing_ok=True)

    def _make_private(self) -> None:
        self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
        self.path.mkdir(0o700, exist_ok=True)
        status = self.path.stat()
        if not _is_ours(status):
            raise PermissionError(f"{self.path} belongs to another user")
        if sys.platform != "win32" and status.st_mode & 0o077:
            self.path.chmod(0o700)

    def _make_room(self, size: int) -> None:
        """Add to the total that all processes keep. Counted before writing, it is never too low."""
        tally = self.path / ".size"
        tally.touch(0o600)
        with open(tally, "r+b", opener=_open_privately) as stream:
            stored = stream.read(9)
            total = int.from_bytes(stored, "little")
            if not self._has_counted or len(stored) != 8 or total + size > self._room(total):
                total = self._sweep(size)
                self._has_counted = True
            stream.seek(0)
            stream.write((total + size).to_bytes(8, "little"))
            stream.truncate()

    def _room(self, total: int) -> int:
        disk = shutil.disk_usage(self.path)
        if not disk.total:  # some network file systems report only zeros
            return self._limit
        return min(self._limit, total + disk.free - min(_LEFT_FREE_BYTES, disk.total // 20))

    def _sweep(self, wanted: int) -> int:
        """Remove entries if `wanted` more bytes do not fit, and return the size of the rest."""
        entries = []
        for path in self.path.glob(f"*{_SUFFIX}"):
            with contextlib.suppress(FileNotFoundError):
                if not stat.S_ISDIR((status := path.lstat()).st_mode):
                    entries.append((status.st_mtime_ns, _in_blocks(status.st_size), path))
        total = sum(size for _, size, _ in entries)
        room = self._room(total)
        if total + wanted > room:
            for _, size, path in sorted(entries):
                if total + (wanted if wanted <= room else 0) <= _SWEPT_SHARE * room:
                    break
                path.unlink(missing_ok=True)
                total -= size
        if wanted > room:
            cause = (
                "cache_dir_size is too small" if room == self._limit else "the disk is nearly full"
            )
            raise OSError(f"{cause} for an entry of {wanted:,} bytes")
        return total

    def _path_of(self, name: bytes) -> Path:
        return self.path / (name.hex() + _SUFFIX)


def _open_privately(path: str, flags: int) -> int:
    return os.open(path, flags | _NO_LINKS_OR_WAITING, 0o600)


def _is_ours(status: os.stat_result) -> bool:
    return sys.platform == "win32" or status.st_uid == os.geteuid()


def _in_blocks(size: int) -> int:
    return -(-size // _BLOCK_BYTES) * _BLOCK_BYTES

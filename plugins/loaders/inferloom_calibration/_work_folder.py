"""Holds what a calibration has finished, so that it takes no memory and a stopped run can go on.

Version 1: `run.json` has `version` and `run`, a digest of all that decides the results. For each
matrix, NAME.rows has its rows as stored, and NAME.npz, which is written last, its importance.
`text.npz` has windows that the model wrote, and `effects.npz` each matrix's measured effect.
"""

import contextlib
import json
import logging
import shutil
import zipfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote

import filelock
import numpy as np

from inferloom import InferloomError, Tensor
from inferloom.arrays import Bytes
from inferloom.errors import InvalidInput
from inferloom_calibration._moments import Importance
from inferloom_files import read_json_object, write_whole

_VERSION = 1
_RECORD = "run.json"

_log = logging.getLogger("inferloom.calibration")


class WorkFolder:
    def __init__(self, path: Path, prefix: str = ""):
        self._path, self._prefix = path, prefix

    def part(self, name: str) -> "WorkFolder":
        """For another set of the same matrices."""
        return WorkFolder(self._path, f"{name}+")

    def has(self, name: str) -> bool:
        return self._file(name, ".npz").exists()

    def save(self, name: str, rows: Iterable[Bytes], importance: Importance) -> None:
        with write_whole(self._file(name, ".rows")) as stream:
            stream.writelines(np.ascontiguousarray(part).data for part in rows)
        self._write(name, importance._asdict())

    def load(self, like: Tensor) -> tuple[Tensor, Importance]:
        path = self._file(like.name, ".rows")
        if not path.is_file() or path.stat().st_size != like.nbytes:
            raise self._damaged(path)

        def read(start: int, stop: int) -> Bytes:
            # Not kept open, since a model may have more matrices than a process may have files.
            size = like.row_bytes
            return np.fromfile(path, np.uint8, (stop - start) * size, offset=start * size).reshape(
                -1, size
            )

        stored = Tensor(name=like.name, shape=like.shape, type=like.type, read=read)
        return stored, Importance(**self._read(like.name))

    def kept(self, name: str, make: Callable[[], Any]) -> Any:
        """An array that is made only once."""
        if not self.has(name):
            self._write(name, {name: make()})
        return self._read(name)[name]

    def _write(self, name: str, arrays: dict[str, Any]) -> None:
        with write_whole(self._file(name, ".npz")) as stream:
            np.savez(stream, **arrays)

    def _read(self, name: str) -> dict[str, Any]:
        try:
            with np.load(self._file(name, ".npz")) as arrays:
                return dict(arrays)
        except (OSError, EOFError, ValueError, zipfile.BadZipFile):
            raise self._damaged(self._file(name, ".npz")) from None

    def _file(self, name: str, suffix: str) -> Path:
        return self._path / (self._prefix + quote(name, safe="") + suffix)

    def _damaged(self, path: Path) -> InferloomError:
        return InferloomError(f"{path} is damaged. Remove {self._path}, and start again.")


@contextlib.contextmanager
def opened(path: Path, run: str) -> Iterator[WorkFolder]:
    """It is removed once the block has ended without an error, and left for the next run if not."""
    record = {"version": _VERSION, "run": run}
    try:
        path.mkdir(exist_ok=True)
        is_foreign = not (path / _RECORD).exists() and any(f.name != "lock" for f in path.iterdir())
    except OSError as cause:
        raise InferloomError(f"Cannot make the folder {path}: {cause.strerror}.") from None
    if is_foreign:
        raise InvalidInput(f"{path} is not a calibration's folder, so it is left alone. Move it.")
    try:
        lock = filelock.FileLock(path / "lock").acquire(blocking=False)
    except filelock.Timeout:
        raise InvalidInput(f"Another calibration is at work in {path}.") from None
    with lock:
        if not (path / _RECORD).exists():
            with write_whole(path / _RECORD) as stream:
                stream.write(json.dumps(record).encode())
        elif read_json_object(path / _RECORD, InvalidInput) != record:
            raise InvalidInput(
                f"{path} holds an unfinished calibration with another model, text, type or size. "
                "Repeat that command to finish it, or remove the folder."
            )
        else:
            _log.warning("Going on with the unfinished calibration in %s.", path)
        try:
            yield WorkFolder(path)
        except BaseException:
            if not any(path.glob("*.npz")):
                shutil.rmtree(path, ignore_errors=True)
            raise
    shutil.rmtree(path, ignore_errors=True)

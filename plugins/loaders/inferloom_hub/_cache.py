"""One repository in huggingface_hub's cache, which other programs share."""

import json
import logging
from collections.abc import Collection
from pathlib import Path

import attrs

from inferloom.errors import InferloomError
from inferloom_files import read_json, read_text, write_whole

_log = logging.getLogger("inferloom.hub")


@attrs.frozen(kw_only=True)
class Snapshot:
    folder: Path
    names: Collection[str]
    has_all_names: bool
    """Whether `names` lists every file on the hub, rather than only those downloaded."""

    def missing(self, names: Collection[str]) -> list[str]:
        return [name for name in names if not (self.folder / name).is_file()]


class Cache:
    def __init__(self, repository: str):
        from huggingface_hub import constants

        self._root = Path(constants.HF_HUB_CACHE, "models--" + repository.replace("/", "--"))
        self._main_ref = self._root / "refs" / "main"
        self._listing = self._root / "inferloom-files-v1.json"

    def snapshot(self, commit: str, names: Collection[str]) -> Snapshot:
        return Snapshot(folder=self._root / "snapshots" / commit, names=names, has_all_names=True)

    def current(self) -> Snapshot | None:
        """The commit that the main branch was at when this or another program last looked."""
        try:
            commit = read_text(self._main_ref).strip()
        except InferloomError:
            return None
        if names := self._listed_names(commit):
            return self.snapshot(commit, names)
        folder = self.snapshot(commit, ()).folder
        present = [path.relative_to(folder).as_posix() for path in folder.rglob("*")]
        return Snapshot(folder=folder, names=present, has_all_names=False)

    def make_current(self, snapshot: Snapshot) -> None:
        commit = snapshot.folder.name
        try:
            self._main_ref.parent.mkdir(exist_ok=True)
            with write_whole(self._listing) as stream:
                stream.write(json.dumps({commit: sorted(snapshot.names)}).encode())
            with write_whole(self._main_ref) as stream:
                stream.write(commit.encode())
        except (OSError, InferloomError) as error:
            _log.info("The next start will ask the hub again, as the cache is read-only: %s", error)

    def _listed_names(self, commit: str) -> list[str] | None:
        try:
            return [str(name) for name in read_json(self._listing)[commit]]
        except (InferloomError, KeyError, TypeError):
            return None

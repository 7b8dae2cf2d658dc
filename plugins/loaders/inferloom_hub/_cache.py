"""One revision of a repository in huggingface_hub's cache, which other programs share."""

import contextlib
import json
import logging
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import attrs

from inferloom.errors import InferloomError
from inferloom_files import read_json_object, read_text, write_whole

_log = logging.getLogger("inferloom.hub")


def is_commit(revision: str) -> bool:
    return re.fullmatch(r"[0-9a-f]{40}", revision) is not None


def name_in_repository(path: Path) -> str:
    """The hub's name for a file in a snapshot."""
    return re.split(r"/snapshots/[0-9a-f]{40}/", path.as_posix(), maxsplit=1)[-1]


@attrs.frozen(kw_only=True)
class Snapshot:
    folder: Path
    names: Collection[str]
    has_all_names: bool
    """Whether `names` lists every file on the hub, rather than only those downloaded."""

    def missing(self, names: Collection[str]) -> list[str]:
        return [name for name in names if not (self.folder / name).is_file()]


class Cache:
    def __init__(self, repository: str, revision: str):
        from huggingface_hub import constants

        self._root = Path(constants.HF_HUB_CACHE, "models--" + repository.replace("/", "--"))
        self._revision = revision
        self._ref = f"refs/{revision}"
        # From each commit to its files, and from each ref to the commits that it has been at.
        self._listing = self._root / "inferloom-files-v1.json"

    def snapshot(self, commit: str, names: Collection[str]) -> Snapshot:
        return Snapshot(folder=self._root / "snapshots" / commit, names=names, has_all_names=True)

    def current(self) -> Snapshot | None:
        """The commit that the revision was at when this or another program last looked."""
        if is_commit(self._revision):
            return self._stored(self._revision)
        try:
            return self._stored(read_text(self._root / self._ref).strip())
        except InferloomError:
            return None

    def earlier(self) -> list[Snapshot]:
        """The commits that the revision has been at, latest first."""
        return [self._stored(commit) for commit in reversed(self._listed(self._ref))]

    def make_current(self, snapshot: Snapshot) -> None:
        commit = snapshot.folder.name
        listing = self._read_listing() | {commit: sorted(snapshot.names)}
        files = {}
        if not is_commit(self._revision):
            history = self._listed(self._ref)
            if current := self.current():
                history.append(current.folder.name)
            listing[self._ref] = list(dict.fromkeys([*history, commit]))
            files[self._root / self._ref] = commit
        try:
            for path, text in {self._listing: json.dumps(listing), **files}.items():
                path.parent.mkdir(parents=True, exist_ok=True)
                with write_whole(path) as stream:
                    stream.write(text.encode())
        except (OSError, InferloomError) as error:
            _log.info("The next start will ask the hub again, as the cache is read-only: %s", error)

    def _stored(self, commit: str) -> Snapshot:
        if names := self._listed(commit):
            return self.snapshot(commit, names)
        folder = self.snapshot(commit, ()).folder
        present = [path.relative_to(folder).as_posix() for path in folder.rglob("*")]
        return Snapshot(folder=folder, names=present, has_all_names=False)

    def _listed(self, key: str) -> list[str]:
        entries = self._read_listing().get(key)
        return [str(entry) for entry in entries] if isinstance(entries, list) else []

    def _read_listing(self) -> dict[str, Any]:
        with contextlib.suppress(InferloomError):
            return read_json_object(self._listing)
        return {}

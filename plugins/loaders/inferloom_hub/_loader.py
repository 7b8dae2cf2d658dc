"""Finds a hub model in the cache, or else downloads the files that it needs, and opens it."""

import logging
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TypeAlias

import attrs

from inferloom import Checkpoint
from inferloom.errors import InferloomError
from inferloom.loader import LoadRequest
from inferloom_files import existing_path
from inferloom_hub._cache import Cache, Snapshot
from inferloom_hub._remote import Remote, Unreachable
from inferloom_hub._selection import Fetch, fetch_folder, fetch_gguf

_WORD = r"\w(?:[\w.-]{0,94}\w)?"
_SOURCE = re.compile(rf"(?!.*(?:--|\.\.))({_WORD}/{_WORD})(?::(\S*))?", re.ASCII)
_FILE_SUFFIXES = (".gguf", ".safetensors", ".json", ".bin", ".model", ".tiktoken", ".git")

_log = logging.getLogger("inferloom.hub")

Selection: TypeAlias = Callable[[Collection[str], Fetch], Path]


class _NotCached(Exception):
    pass


def accepts(source: str) -> bool:
    match = _SOURCE.fullmatch(source)
    if match is None or existing_path(source):
        return False
    # Without a colon, what ends like a file's name is more likely a mistyped path.
    return match[2] is not None or not source.endswith(_FILE_SUFFIXES)


def load(request: LoadRequest) -> Checkpoint:
    repository, _, wanted = request.source.partition(":")

    def select(names: Collection[str], fetch: Fetch) -> Path:
        if wanted:
            return fetch_gguf(repository, wanted, names, fetch, request.vocabulary_only)
        return fetch_folder(repository, names, fetch, request.vocabulary_only)

    cache = Cache(repository)
    snapshot = cache.current()
    cached = _from_cache(snapshot, select) if snapshot else None
    # A GGUF's name tells whether all its parts are there. A folder that another program fetched
    # may lack a file, such as its pooling settings, and only the hub's list would show that.
    if snapshot and cached and (wanted or snapshot.has_all_names):
        return _open(cached, request)
    remote = Remote(repository, request.progress)
    try:
        commit, sizes = remote.list_files()
    except Unreachable:
        if cached is None:
            raise
        _log.warning(
            "The hub cannot be reached to check that the cache holds all of %s. "
            "Using the files that it has.",
            repository,
        )
        return _open(cached, request)
    latest = cache.snapshot(commit, sizes)

    def download(names: Collection[str]) -> Path:
        remote.download(commit, {name: sizes.get(name, 0) for name in latest.missing(names)})
        return latest.folder

    path = select(sizes, download)
    cache.make_current(latest)
    return _open(path, request)


def _from_cache(snapshot: Snapshot, select: Selection) -> Path | None:
    def fetch(names: Collection[str]) -> Path:
        if snapshot.missing(names):
            raise _NotCached
        return snapshot.folder

    try:
        return select(snapshot.names, fetch)
    except (_NotCached, InferloomError):  # the repository may have gained the file since
        return None


def _open(path: Path, request: LoadRequest) -> Checkpoint:
    checkpoint = request.open(str(path))
    vocabulary = checkpoint.vocabulary and attrs.evolve(
        checkpoint.vocabulary, source=request.source
    )
    return attrs.evolve(checkpoint, source=request.source, vocabulary=vocabulary)

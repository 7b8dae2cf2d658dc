"""Finds a hub model in the cache, or else downloads the files that it needs, and opens it."""

import logging
import re
import tempfile
from collections.abc import Collection
from pathlib import Path

import attrs

from inferloom import Checkpoint
from inferloom.errors import InferloomError, InvalidInput, ModelFileError
from inferloom.loader import LoadRequest
from inferloom_files import existing_path
from inferloom_hub._cache import Cache, Snapshot, name_in_repository
from inferloom_hub._gguf_choice import ANY_TYPE, type_of
from inferloom_hub._remote import Remote, Unreachable
from inferloom_hub._selection import Selection

_WORD = r"\w(?:[\w.-]{0,94}\w)?"
_SOURCE = re.compile(rf"(?!.*(?:--|\.\.))({_WORD}/{_WORD})(?:[:@](\S*))?", re.ASCII)
_FILE_SUFFIXES = (".gguf", ".safetensors", ".json", ".bin", ".model", ".tiktoken", ".git")
# Git's rules, in short. They also keep a ref's file inside the cache.
_REF_PART = r"(?!\.)[^\x00-\x20\x7f~^:?*\[\\/]{1,200}"
_REVISION = re.compile(rf"{_REF_PART}(?:/{_REF_PART})*")

# A header is mostly the vocabulary, of which the largest take a little less.
HEADER_BYTES = 1 << 24

_log = logging.getLogger("inferloom.hub")


class _NotCached(Exception):
    pass


def accepts(source: str) -> bool:
    match = _SOURCE.fullmatch(source)
    if match is None or existing_path(source):
        return False
    # Without a colon, what ends like a file's name is more likely a mistyped path.
    return ":" in source or not source.endswith(_FILE_SUFFIXES)


def load(request: LoadRequest) -> Checkpoint:
    repository, _, wanted = request.source.partition(":")
    if "@" in repository:
        raise InvalidInput(
            f"{request.source} does not exist. To pin a hub model, leave out what follows '@', "
            "and give that as revision=."
        )
    revision = "main" if request.revision is None else request.revision
    if not _REVISION.fullmatch(revision):
        raise InvalidInput(f"revision={revision!r:.80} is no commit, branch or tag.")
    selection = Selection(repository, wanted, request.vocabulary_only, request.adapter_only)
    path = _locate(selection, revision, request)
    source = request.source
    if wanted.upper() == ANY_TYPE and (chosen := type_of(name_in_repository(path))):
        source = f"{repository}:{chosen}"
    checkpoint = request.open(str(path))
    vocabulary = checkpoint.vocabulary and attrs.evolve(checkpoint.vocabulary, source=source)
    return attrs.evolve(checkpoint, source=source, vocabulary=vocabulary)


def _locate(selection: Selection, revision: str, request: LoadRequest) -> Path:
    cache = Cache(selection.repository, revision)
    snapshot = cache.current()
    cached = _from_cache(snapshot, selection) if snapshot else None
    if snapshot and cached and (snapshot.has_all_names or selection.is_settled_by(cached)):
        return cached
    remote = Remote(selection.repository, revision, request.progress)
    try:
        commit, sizes = remote.list_files()
    except ModelFileError as error:
        earlier = (_from_cache(each, selection) for each in cache.earlier())
        if (cached := cached or next(filter(None, earlier), None)) is None:
            raise
        _log.warning(
            "The hub %s to check that the cache holds all of %s. Using %s as it is.",
            "cannot be reached" if isinstance(error, Unreachable) else "gives no access",
            selection.repository,
            cached,
        )
        return cached
    latest = cache.snapshot(commit, sizes)

    def download(names: Collection[str]) -> Path:
        remote.download(commit, {name: sizes.get(name, 0) for name in latest.missing(names)})
        return latest.folder

    def check(path: Path, weights: Collection[str]) -> None:
        missing_sizes = [sizes.get(name, 0) for name in latest.missing(weights)]
        if not missing_sizes:
            return
        if path.exists():  # a folder's small files, or the first part of a GGUF
            request.check(str(path))
        elif not all(missing_sizes) or sum(missing_sizes) > 2 * HEADER_BYTES:
            name = name_in_repository(path)
            with tempfile.TemporaryDirectory() as scratch:
                header = Path(scratch, path.name)
                remote.download_start(commit, name, HEADER_BYTES, header)
                request.check(str(header))

    path = selection.fetch(sizes, download, check)
    cache.make_current(latest)
    return path


def _from_cache(snapshot: Snapshot, selection: Selection) -> Path | None:
    def fetch(names: Collection[str]) -> Path:
        if snapshot.missing(names):
            raise _NotCached
        return snapshot.folder

    try:
        return selection.fetch(snapshot.names, fetch, check=lambda path, weights: None)
    except (_NotCached, InferloomError):  # the repository may have gained the file since
        return None

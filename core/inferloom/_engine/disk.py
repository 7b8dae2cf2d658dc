"""Moves the prefix cache's pages to and from `cache_dir`, on the engine's thread between steps."""

import functools
import logging
import time
from collections import Counter, OrderedDict

from inferloom._cache_dir.entry import entry_name
from inferloom._cache_dir.folder import Folder
from inferloom._engine.groups import Group
from inferloom._engine.pages import Keep, PagePool
from inferloom._engine.sequence import Sequence
from inferloom.backend import Program

_SHARE_OF_STEPS = 1 / 32  # of a busy engine's time, the part that goes to writing
_PATIENCE_SECONDS = 5  # for another process to release the lock
_RANK_STEP_NS = 1000

_log = logging.getLogger("inferloom.cache")


class DiskCache:
    """A write-back cache, in which a failure only causes a later miss.

    Pages wait in a backlog. They are written while the engine is idle, in a small share of its
    time while it is busy, and at the latest before their memory is reused.
    """

    def __init__(self, folder: Folder, identity: bytes, program: Program, groups: list[Group]):
        """The first of the groups is that of full attention, and each has a pool of its own."""
        self._groups = groups
        self._folder = folder
        self._identity = identity
        self._program = program
        self._backlog = OrderedDict[tuple[PagePool, bytes], int]()  # with their ranks
        self._distrusted: set[bytes] = set()
        self._credit = 0.0
        self._blocked_since: float | None = None
        self._has_warned = False
        for group in groups:
            group.pool.before_reuse = functools.partial(self._save_if_waiting, group.pool)

    def is_cached(self, pool: PagePool, key: bytes) -> bool:
        """In memory, or in a file, which is checked only when it is read."""
        if pool.has(key):
            return True
        name = self._name(pool, key)
        return name not in self._distrusted and self._folder.has(name)

    def restore(self, sequence: Sequence, position: int, spare: int) -> bool:
        """Read what it takes to resume at `position`. Return False if the sequence has no room."""
        keep, pools = sequence.task.work.keep, [group.pool for group in self._groups]
        held: dict[PagePool, list[int]] = {}
        missing: list[tuple[PagePool, bytes]] = []
        for pool, group in zip(pools, self._groups, strict=True):
            keys = [sequence.page_key(i, pool.page_size) for i in group.pages_to_resume(position)]
            held[pool] = pool.reuse(filter(pool.has, keys), keep)
            missing += ((pool, key) for key in keys if not pool.has(key))
        needed = Counter(pool for pool, _ in missing)
        needed[pools[0]] += pools[0].pages_for(len(sequence.tokens) - position)
        is_alone = not self._groups[0].tables
        has_room = all(pool.make_available(needed[pool], spare, is_alone) for pool in pools)
        for number, (pool, key) in enumerate(missing if has_room else ()):
            held[pool].append(page := pool.allocate())
            if not self._read(pool, key, page):
                # The rest will be computed too, and may be as damaged, so they are written anew.
                self._distrusted.update(self._name(*each) for each in missing[number:])
                break
            pool.publish(page, key, keep)
        for pool, pages in held.items():
            pool.release(pages)
        return has_room

    def offer(self, sequence: Sequence) -> None:
        """Queue for writing the pages that a finished sequence has in the prefix cache."""
        now = time.time_ns()
        for group in self._groups if sequence.task.work.reuse_prefix else ():
            pool, first = group.pool, group.pages_to_resume(sequence.cached_tokens or 0).start
            for index in range(first, sequence.computed // pool.page_size):
                if pool.keep_of(key := sequence.page_key(index, pool.page_size)) is Keep.LONG:
                    # A page is of no use without those before it, so they outrank it.
                    self._backlog[pool, key] = now - index * _RANK_STEP_NS

    def save_after_step(self, seconds: float) -> None:
        self._credit = min(self._credit, 0) + seconds * _SHARE_OF_STEPS
        while self._credit > 0 and self._backlog:
            began = time.perf_counter()
            self.save_one()
            self._credit -= time.perf_counter() - began

    def save_one(self) -> bool:
        """Return False if there is nothing to save."""
        if not self._backlog:
            return False
        self._save(*next(iter(self._backlog)))
        return True

    def _read(self, pool: PagePool, key: bytes, page: int) -> bool:
        try:
            if (content := self._folder.read(self._name(pool, key))) is not None:
                self._program.pages_of_kind(pool.kind).write(page, content)
                return True
        except Exception as error:
            self._warn(error)
        return False

    def _save_if_waiting(self, pool: PagePool, key: bytes) -> None:
        if (pool, key) in self._backlog:
            self._save(pool, key)

    def _save(self, pool: PagePool, key: bytes) -> None:
        name, rank, page = self._name(pool, key), self._backlog[pool, key], pool.find(key)
        try:
            is_saved = name not in self._distrusted and self._folder.set_rank(name, rank)
            if not is_saved and page is not None:
                self._folder.write(name, self._program.pages_of_kind(pool.kind).read(page), rank)
                self._distrusted.discard(name)
        except TimeoutError:
            self._blocked_since = self._blocked_since or time.monotonic()
            if time.monotonic() - self._blocked_since < _PATIENCE_SECONDS:
                return
            self._give_up("another process keeps the lock")
        except Exception as error:
            self._give_up(error)
        else:
            del self._backlog[pool, key]
        self._blocked_since = None

    def _give_up(self, cause: object) -> None:
        """Drop the backlog. The next request tries again."""
        self._backlog.clear()
        self._warn(cause)

    def _warn(self, cause: object) -> None:
        level = logging.INFO if self._has_warned else logging.WARNING
        self._has_warned = True
        path = self._folder.path
        _log.log(
            level, "The cache in %s lacks some prompts, which will be computed: %s", path, cause
        )

    def _name(self, pool: PagePool, key: bytes) -> bytes:
        return entry_name(self._identity, pool.kind, key)

"""Accounting for cache pages. It sees only integers; the backend holds the memory."""

import abc
import enum
import hashlib
import heapq
from array import array
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence

from inferloom.backend import PageKind
from inferloom.errors import BackendError, DeviceFailed


def root_key(salt: bytes, encoder_input: Sequence[int]) -> bytes:
    """What a sequence's first page builds on: all that decides its content besides its tokens."""
    content = array("i", [len(encoder_input), *encoder_input]).tobytes() + salt
    return hashlib.blake2b(content, digest_size=32, person=b"root").digest()


def page_key(previous_key: bytes, tokens: Sequence[int]) -> bytes:
    """Name a full page by all the tokens up to its end, too strongly for two to collide."""
    return hashlib.blake2b(previous_key + array("i", tokens).tobytes(), digest_size=32).digest()


class Keep(enum.IntEnum):
    """How much a published page is worth keeping once it has no owner."""

    SPARE = enum.auto()
    """Only until its memory is wanted."""

    BRIEF = enum.auto()
    """For the requests that follow at once."""

    LONG = enum.auto()
    """For a conversation that may go on at any time."""


class Supply(abc.ABC):
    """Where a pool gets its memory."""

    most_pages: int
    """With and without an owner."""

    @abc.abstractmethod
    def reserve(self, count: int) -> None:
        """Grow to `count` pages, or raise `BackendError`."""

    @abc.abstractmethod
    def has_room(self, count: int) -> bool:
        """Whether `count` more pages would leave enough memory for everything else."""

    @abc.abstractmethod
    def idle_allowance(self, keep: Keep) -> int:
        """How many such idle pages are kept in preference to growing."""


class PagePool:
    """Hands out reference-counted pages, lowest first, so that memory grows only with use.

    A published page stays findable after its last owner releases it. Such idle pages are reused,
    the longest idle first, once there are more than their allowance or the pool cannot grow.
    At most `limit` pages have an owner.
    """

    def __init__(self, *, page_size: int, limit: int, supply: Supply, kind: PageKind = "full"):
        self.kind = kind
        self.page_size = page_size
        self.limit = limit
        self.used = 0
        self.failure: str | None = None
        """Why the backend last refused to grow."""
        self.before_reuse: Callable[[bytes], None] = lambda key: None
        """Called with the key of an idle page, while that can still be read."""
        self._supply = supply
        self._references: list[int] = []  # for each page that the backend has reserved
        self._free: list[int] = []
        self._idle = {keep: OrderedDict[int, None]() for keep in Keep}
        self._allowance = dict.fromkeys(Keep, 0)
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}
        self._keep_of: dict[int, Keep] = {}

    @property
    def reserved(self) -> int:
        return len(self._references)

    @property
    def idle_count(self) -> int:
        return self.reserved - self.used - len(self._free)

    def pages_for(self, token_count: int) -> int:
        return -(-token_count // self.page_size)

    def make_available(self, count: int, spare: int = 0, is_alone: bool = False) -> bool:
        """Make sure that `count` pages can be allocated, with `spare` more within the limit.

        For a sequence that `is_alone`, nobody can be preempted, so only the backend may refuse.
        """
        if self.used + count + spare > self.limit:
            return False
        lacking = count - len(self._free)
        if lacking <= 0:
            return True
        supply, surplus = self._supply, 0
        for keep, idle in self._idle.items():
            if idle:
                self._allowance[keep] = supply.idle_allowance(keep)
                surplus += max(0, len(idle) - self._allowance[keep])
        preferred = min(lacking - surplus, supply.most_pages - self.reserved)
        least = lacking - self.idle_count
        if preferred > max(0, least) and supply.has_room(preferred) and self._grow(preferred):
            return True
        return least <= 0 or ((is_alone or supply.has_room(least)) and self._grow(least))

    def allocate(self) -> int:
        """Take one of the pages that were made available."""
        if not self._free:
            present = [keep for keep, idle in self._idle.items() if idle]
            surplus = [keep for keep in present if len(self._idle[keep]) > self._allowance[keep]]
            oldest = next(iter(self._idle[min(surplus or present)]))
            self.before_reuse(self._key_of[oldest])
            self._evict(oldest)
        page = heapq.heappop(self._free)
        self.share([page])
        return page

    def share(self, pages: Sequence[int]) -> None:
        for page in pages:
            if self._references[page] == 0:
                self.used += 1
                if page in self._keep_of:
                    del self._idle[self._keep_of[page]][page]
            self._references[page] += 1

    def reuse(self, keys: Iterable[bytes], keep: Keep) -> list[int]:
        """Become an owner of published pages."""
        pages = [self._page_of[key] for key in keys]
        self.share(pages)
        for page in pages:
            self._keep_of[page] = max(keep, self._keep_of[page])
        return pages

    def release(self, pages: Sequence[int]) -> None:
        # Last page first: earlier ones are shared by more prompts, so they are evicted last.
        for page in reversed(pages):
            self._references[page] -= 1
            if self._references[page] == 0:
                self.used -= 1
                if page in self._keep_of:
                    self._idle[self._keep_of[page]][page] = None
                else:
                    heapq.heappush(self._free, page)

    def is_writable(self, page: int) -> bool:
        """Whether nobody but its one owner reads the page, now or through the prefix cache."""
        return self._references[page] == 1 and page not in self._key_of

    def publish(self, page: int, key: bytes, keep: Keep) -> None:
        """Make a page that has an owner findable, unless a duplicate of it is in use."""
        found = self._page_of.get(key, page)
        keep = max(keep, self._keep_of.get(found, keep))
        # An idle duplicate would be evicted before the pages that follow it, and strand them.
        if self._references[found] == 0:
            self._evict(found)
            found = page
        self._page_of[key], self._key_of[found], self._keep_of[found] = found, key, keep

    def has(self, key: bytes) -> bool:
        return key in self._page_of

    def find(self, key: bytes) -> int | None:
        return self._page_of.get(key)

    def keep_of(self, key: bytes) -> Keep | None:
        return self._keep_of[self._page_of[key]] if key in self._page_of else None

    def _evict(self, page: int) -> None:
        del self._idle[self._keep_of.pop(page)][page]
        del self._page_of[self._key_of.pop(page)]
        heapq.heappush(self._free, page)

    def _grow(self, count: int) -> bool:
        new_pages = range(self.reserved, self.reserved + count)
        try:
            self._supply.reserve(new_pages.stop)
        except DeviceFailed:
            raise
        except BackendError as error:
            self.failure = str(error)
            return False
        self._references += [0] * count
        self._free += new_pages  # higher than all the others, so it stays a heap
        return True

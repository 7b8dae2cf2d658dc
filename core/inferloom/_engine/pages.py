"""Accounting for cache pages. It sees only integers; the backend holds the memory."""

import hashlib
import heapq
from array import array
from collections import OrderedDict
from collections.abc import Callable, Sequence

from inferloom.backend import PageKind
from inferloom.errors import BackendError


def root_key(salt: bytes, encoder_input: Sequence[int]) -> bytes:
    """What a sequence's first page builds on: all that decides its content besides its tokens."""
    content = array("i", [len(encoder_input), *encoder_input]).tobytes() + salt
    return hashlib.blake2b(content, digest_size=32, person=b"root").digest()


def page_key(previous_key: bytes, tokens: Sequence[int]) -> bytes:
    """Name a full page by all the tokens up to its end, too strongly for two to collide."""
    return hashlib.blake2b(previous_key + array("i", tokens).tobytes(), digest_size=32).digest()


class PagePool:
    """Hands out reference-counted pages, lowest first, so that memory grows only with use.

    A published page stays findable after its last owner releases it. Such idle pages are kept in
    preference to growing only while there are at most `idle_allowance` of them. Growing calls
    `reserve` with the new number of pages, which may raise `BackendError`.
    """

    def __init__(
        self,
        *,
        page_size: int,
        limit: int,
        idle_allowance: int,
        reserve: Callable[[int], None] = lambda count: None,
        kind: PageKind = "full",
    ):
        self.kind = kind
        self.page_size = page_size
        self.limit = limit
        self.used = 0
        self.failure: str | None = None
        """Why the backend last refused to grow."""
        self._idle_allowance = idle_allowance
        self._reserve = reserve
        self._references: list[int] = []  # for each page that the backend has reserved
        self._free: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    def pages_for(self, token_count: int) -> int:
        return -(-token_count // self.page_size)

    def make_available(self, count: int, spare: int = 0) -> bool:
        """See to it that `count` pages can be allocated, with `spare` more within the limit."""
        if self.used + count + spare > self.limit:
            return False
        lacking = count - len(self._free)
        if lacking <= 0:
            return True
        surplus_idle = max(0, len(self._idle) - self._idle_allowance)
        preferred = min(lacking - surplus_idle, self.limit - len(self._references))
        least = lacking - len(self._idle)
        return self._grow(preferred) or (least < preferred and self._grow(least))

    def allocate(self) -> int:
        """Take one of the pages that were made available."""
        if self._free:
            page = heapq.heappop(self._free)
        else:
            page, _ = self._idle.popitem(last=False)
            del self._page_of[self._key_of.pop(page)]
        self.share([page])
        return page

    def share(self, pages: Sequence[int]) -> None:
        for page in pages:
            if self._references[page] == 0:
                self.used += 1
                self._idle.pop(page, None)
            self._references[page] += 1

    def release(self, pages: Sequence[int]) -> None:
        # Last page first: earlier ones are shared by more prompts, so they are evicted last.
        for page in reversed(pages):
            self._references[page] -= 1
            if self._references[page] == 0:
                self.used -= 1
                if page in self._key_of:
                    self._idle[page] = None
                else:
                    heapq.heappush(self._free, page)

    def is_writable(self, page: int) -> bool:
        """Whether nobody but its one owner reads the page, now or through the prefix cache."""
        return self._references[page] == 1 and page not in self._key_of

    def publish(self, page: int, key: bytes) -> None:
        if key not in self._page_of and page not in self._key_of:
            self._page_of[key] = page
            self._key_of[page] = key

    def find(self, key: bytes) -> int | None:
        return self._page_of.get(key)

    def _grow(self, count: int) -> bool:
        new_pages = range(len(self._references), len(self._references) + count)
        if new_pages:
            try:
                self._reserve(new_pages.stop)
            except BackendError as error:
                self.failure = str(error)
                return False
            self._references += [0] * count
            self._free += new_pages  # higher than all the others, so it stays a heap
        return True

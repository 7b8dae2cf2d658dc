"""Accounting for cache pages. It sees only integers; the backend holds the memory."""

import hashlib
import heapq
from array import array
from collections import OrderedDict
from collections.abc import Sequence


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
    preference to growing only while there are at most `idle_allowance` of them.
    """

    def __init__(self, *, page_size: int, limit: int, idle_allowance: int):
        self.page_size = page_size
        self.limit = limit
        self.used = 0
        self._idle_allowance = idle_allowance
        self._references: list[int] = []
        self._free: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return self.limit - self.used

    @property
    def touched(self) -> int:
        """How many pages have ever been handed out."""
        return len(self._references)

    def pages_for(self, token_count: int) -> int:
        return -(-token_count // self.page_size)

    def allocate(self) -> int:
        if self._free:
            page = heapq.heappop(self._free)
        elif self.touched < self.limit and len(self._idle) <= self._idle_allowance:
            page = self.touched
            self._references.append(0)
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

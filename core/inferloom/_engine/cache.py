"""Gives sequences their cache pages: reused prefixes, growth, and copy on write."""

from inferloom._engine.pages import PagePool, page_key
from inferloom._engine.task import Sequence


class PagedCache:
    def __init__(self, pool: PagePool, page_size: int):
        self.pool = pool
        self.page_size = page_size
        self._copies: list[tuple[int, int]] = []

    def admit(self, sequence: Sequence, spare: int) -> bool:
        """Give a sequence pages for all the tokens it has, if that leaves `spare` over."""
        reused, keys = self._cached_prefix(sequence)
        self.pool.share(reused)
        own = self._pages_for(len(sequence.tokens)) - len(reused)
        for_source = self._pages_for(len(sequence.source))
        if own + for_source + spare > self.pool.available:
            self.pool.release(reused)
            return False
        sequence.pages = reused + [self.pool.allocate() for _ in range(own)]
        sequence.source_pages = [self.pool.allocate() for _ in range(for_source)]
        sequence.page_keys = keys
        sequence.computed = len(reused) * self.page_size
        sequence.resident = True
        return True

    def extend(self, sequence: Sequence, count: int) -> bool:
        """Make the next `count` positions writable, or change nothing if pages are short."""
        pages = sequence.pages
        current = sequence.computed // self.page_size
        shared = current < len(pages) and self.pool.is_shared(pages[current])
        missing = max(0, self._pages_for(sequence.computed + count) - len(pages))
        if missing + shared > self.pool.available:
            return False
        if shared:
            original, pages[current] = pages[current], self.pool.allocate()
            self._copies.append((original, pages[current]))
            self.pool.release([original])
        for _ in range(missing):
            pages.append(self.pool.allocate())
        return True

    def take_copies(self) -> list[tuple[int, int]]:
        copies, self._copies = self._copies, []
        return copies

    def share(self, parent: Sequence, child: Sequence) -> None:
        child.pages = parent.pages[: self._pages_for(parent.computed)]
        child.source_pages = list(parent.source_pages)
        child.page_keys = list(parent.page_keys)
        self.pool.share(child.pages + child.source_pages)

    def publish(self, sequence: Sequence) -> None:
        """Let later prompts find the pages that are now full."""
        if not sequence.reuse_prefix:
            return
        keys = sequence.page_keys
        for index in range(len(keys), sequence.computed // self.page_size):
            keys.append(self._key(sequence, index, keys))
            self.pool.publish(sequence.pages[index], keys[-1])

    def evict(self, sequence: Sequence) -> None:
        self.pool.release(sequence.pages + sequence.source_pages)
        sequence.pages, sequence.source_pages, sequence.page_keys = [], [], []
        sequence.computed = 0
        sequence.resident = sequence.encoded = False

    def _cached_prefix(self, sequence: Sequence) -> tuple[list[int], list[bytes]]:
        pages: list[int] = []
        keys: list[bytes] = []
        # Pages hold keys and values but no outputs, so a wanted position always has to run.
        reusable = sequence.wanted_from // self.page_size if sequence.reuse_prefix else 0
        for index in range(reusable):
            key = self._key(sequence, index, keys)
            page = self.pool.find(key)
            if page is None:
                break
            pages.append(page)
            keys.append(key)
        return pages, keys

    def _key(self, sequence: Sequence, index: int, earlier_keys: list[bytes]) -> bytes:
        tokens = sequence.tokens[index * self.page_size : (index + 1) * self.page_size]
        return page_key(earlier_keys[-1] if earlier_keys else b"", tokens)

    def _pages_for(self, token_count: int) -> int:
        return -(-token_count // self.page_size)

"""Byte-pair merging over the strings that the model file already holds.

The `tokenizers` library (0.23) does the same, but first copies every token and merge into tables of
its own. For GPT-2's 50,000 merges that takes 8 times as long as our index, at every start.
"""

import functools
import heapq
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from inferloom_tokenizer_kit import raw_bytes

Rank = Callable[[str, str], int | None]
"""The rank of the merge of two adjacent symbols (lowest first), or None if there is none."""

_CHUNK_SYMBOLS = 2048

_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHERS = sorted(set(range(0x100)) - set(_PRINTABLE))

SYMBOL_OF_BYTE = {byte: byte for byte in _PRINTABLE} | {
    byte: 0x100 + index for index, byte in enumerate(_OTHERS)
}
"""Byte-level vocabularies write every byte as one printable character."""

_BYTE_OF_SYMBOL = {symbol: byte for byte, symbol in SYMBOL_OF_BYTE.items()}


def to_symbols(data: bytes) -> str:
    return data.decode("latin-1").translate(SYMBOL_OF_BYTE)


def to_bytes(symbols: str) -> bytes:
    try:
        return symbols.translate(_BYTE_OF_SYMBOL).encode("latin-1")
    except UnicodeEncodeError:  # a word that was put into the vocabulary as it is
        return raw_bytes(symbols)


def joined(merges: Iterable[str | Sequence[str]]) -> list[str]:
    """As GGUF has them, with a space between. Newer tokenizer.json files have pairs."""
    return [merge if isinstance(merge, str) else " ".join(merge) for merge in merges]


def rank_by_merges(merges: list[str]) -> Rank:
    """Indexes the list by hash, which is smaller and quicker to build than a dict of all merges."""
    mask = (2 << len(merges).bit_length()) - 1
    places = np.fromiter(map(hash, merges), np.int64, len(merges)) & mask
    ranks = np.arange(len(merges), dtype=np.int32)
    table = np.full(mask + 1, -1, np.int32)
    table[places] = ranks
    collisions = {merges[rank]: rank for rank in np.flatnonzero(table[places] != ranks).tolist()}
    slots = table.data  # a memoryview is quicker to index than the array

    def rank(left: str, right: str) -> int | None:
        pair = f"{left} {right}"
        found: int = slots[hash(pair) & mask]
        return found if found >= 0 and merges[found] == pair else collisions.get(pair)

    return rank


def rank_by_ids(ids: Mapping[str, int]) -> Rank:
    """tiktoken's rule: of all neighbours, join those that make the lowest id."""
    return lambda left, right: ids.get(left + right)


def merge(word: str, rank: Rank) -> list[str]:
    """The parts of a word. A long one goes in chunks, which for a run are alike and merged once.

    Parts are right if each two neighbours are what merging those two alone gives. So a chunk may
    start at any part of the one before, provided that it begins with that part again.
    """
    if len(word) <= _CHUNK_SYMBOLS:
        return _merge_at_once(word, rank)
    merged = functools.lru_cache(maxsize=64)(functools.partial(_merge_at_once, rank=rank))
    parts: list[str] = []
    end, overlap = 0, 4
    while end < len(word):
        kept = max(len(parts) - overlap, 0)
        chunk = merged("".join(parts[kept:]) + word[end : end + _CHUNK_SYMBOLS])
        if kept and chunk[0] != parts[kept]:
            overlap *= 2
        else:
            parts[kept:] = chunk
            end, overlap = end + _CHUNK_SYMBOLS, 4
    return parts


def _merge_at_once(symbols: str, rank: Rank) -> list[str]:
    """Join neighbours, lowest rank first and then leftmost first, in O(n log n) time."""
    count = len(symbols)
    parts = [*symbols, ""]  # a sentinel, at both -1 and `count`
    # A doubly linked list over `parts`, and a heap of (rank, position) packed into one int.
    before, after = list(range(-1, count)), list(range(1, count + 2))
    ranks = [*map(rank, symbols, symbols[1:]), None, None]
    queue = [found * count + left for left, found in enumerate(ranks) if found is not None]
    heapq.heapify(queue)
    while queue:
        found, left = divmod(heapq.heappop(queue), count)
        if ranks[left] != found:
            continue  # one of the two has been joined to something else since
        right = after[left]
        parts[left] += parts[right]
        parts[right], ranks[right] = "", None
        after[left] = after[right]
        before[after[left]] = left
        for first in (before[left], left):
            if first >= 0:
                second = parts[after[first]]
                ranks[first] = renewed = rank(parts[first], second) if second else None
                if renewed is not None:
                    heapq.heappush(queue, renewed * count + first)
    return [part for part in parts if part]

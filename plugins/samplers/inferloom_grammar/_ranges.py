"""Sets of characters, as sorted and disjoint ranges of code points with both ends included."""

from collections.abc import Iterable, Iterator
from typing import TypeAlias

from inferloom_grammar._limits import check_time

Ranges: TypeAlias = tuple[tuple[int, int], ...]

LAST_CODE_POINT = 0x10FFFF
SURROGATES = range(0xD800, 0xE000)

ASCII: Ranges = ((0, 0x7F),)
BEYOND_ASCII: Ranges = ((0x80, SURROGATES.start - 1), (SURROGATES.stop, LAST_CODE_POINT))
ANY: Ranges = ((0, SURROGATES.start - 1), (SURROGATES.stop, LAST_CODE_POINT))


def union(ranges: Iterable[tuple[int, int]]) -> Ranges:
    check_time()
    merged: list[tuple[int, int]] = []
    for low, high in sorted(ranges):
        if merged and low <= merged[-1][1] + 1:
            merged[-1] = (merged[-1][0], max(merged[-1][1], high))
        else:
            merged.append((low, high))
    return tuple(merged)


def of_characters(characters: Iterable[str]) -> Ranges:
    return union((ord(character), ord(character)) for character in characters)


def complement(ranges: Ranges) -> Ranges:
    starts = (0, *(high + 1 for _, high in ranges))
    ends = (*(low - 1 for low, _ in ranges), LAST_CODE_POINT)
    return tuple((low, high) for low, high in zip(starts, ends, strict=True) if low <= high)


def intersection(a: Ranges, b: Ranges) -> Ranges:
    return complement(union(complement(a) + complement(b)))


def digit_ranges(low: int, high: int, base: int, width: int) -> Iterator[Ranges]:
    """Split a range into blocks in which each of `width` digits runs through a range of its own.

    The first digit may exceed the base.
    """
    if width == 1:
        yield ((low, high),)
        return
    unit = base ** (width - 1)
    while low <= high:
        first, rest = divmod(low, unit)
        whole_units = (high + 1 - low) // unit if rest == 0 else 0
        if whole_units:
            yield ((first, first + whole_units - 1), *[(0, base - 1)] * (width - 1))
            low += whole_units * unit
        else:
            end = min(high - first * unit, unit - 1)
            for block in digit_ranges(rest, end, base, width - 1):
                yield ((first, first), *block)
            low = first * unit + end + 1

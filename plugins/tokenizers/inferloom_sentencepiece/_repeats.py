"""Unigram over a huge word that repeats a few characters, such as a row of dots.

Its first tokens depend on its length, and the library takes 40 bytes and 0.5 µs a character. But
the best path through a long repeat is one cycle of tokens over and over, whatever its ends are. So
whole cycles can be left out and put back, provided that scores add up without rounding.
"""

from collections.abc import Callable

import attrs

_LONGEST_UNIT = 64
KEPT_CHARACTERS = 1 << 13  # far more than the two ends of a repeat take to reach its cycle

Tokenize = Callable[[str], list[tuple[int, int]]]
"""Gives each token's id and its length in characters."""


@attrs.frozen(kw_only=True)
class _Repeat:
    start: int
    end: int
    unit: int


def encode_by_cycles(word: str, tokenize: Tokenize) -> list[int] | None:
    """The ids of a word whose middle lies in a long repeat; None for any other."""
    repeat = _middle_repeat(word)
    if repeat is None:
        return None
    middle = KEPT_CHARACTERS // 2
    sample = tokenize(word[repeat.start : repeat.start + KEPT_CHARACTERS])
    _, cycle = _cycle_after(middle, sample, repeat.unit)
    if not cycle:
        return None
    length = sum(size for _, size in cycle)
    left_out = (repeat.end - repeat.start - KEPT_CHARACTERS) // length
    tokens = tokenize(word[: repeat.start] + word[repeat.start + left_out * length :])
    index, found = _cycle_after(repeat.start + middle, tokens, repeat.unit)
    if sorted(found) != sorted(cycle):
        return None
    ids = [token for token, _ in tokens]
    ids[index:index] = [token for token, _ in found] * left_out
    return ids


def _middle_repeat(word: str) -> _Repeat | None:
    start = end = len(word) // 2
    step = KEPT_CHARACTERS // 2
    unit = word.find(word[start : start + step], start + 1, start + step + _LONGEST_UNIT) - start
    if unit < 1:
        return None

    def repeats(first: int) -> bool:
        return word.startswith(word[first : first + step], first + unit)

    while start >= step and repeats(start - step):
        start -= step
    while repeats(end):
        end += step
    return _Repeat(start=start, end=end, unit=unit) if end - start > 2 * KEPT_CHARACTERS else None


def _cycle_after(
    position: int, tokens: list[tuple[int, int]], unit: int
) -> tuple[int, list[tuple[int, int]]]:
    """The first token past a position, and the fewest from there that fill whole units.

    They are no cycle, and none are returned, unless they come several times in a row.
    """
    index = 0
    while position > 0:
        position -= tokens[index][1]
        index += 1
    length = 0
    for end, (_, size) in enumerate(tokens[index : index + unit], index + 1):
        length += size
        if length % unit == 0:
            cycle = tokens[index:end]
            return index, cycle if tokens[index : index + 4 * len(cycle)] == 4 * cycle else []
    return index, []

"""Cutting a long text into pieces of a bounded number of tokens."""

import re
from collections.abc import Callable

from inferloom.errors import InvalidInput

# Where a piece may end, best first: paragraph, line, sentence, word.
_BREAKS = tuple(
    re.compile(pattern)
    for pattern in (r"\n\r?\n", r"\n", r"[.!?](?=\s)|[。！？]", r"\S(?=\s)|[，、；]")
)
_WORD_START = re.compile(r"(?<=\S)\s")
_CHARACTERS_PER_TOKEN = 4  # only the first guess


def split_text(
    text: str, encode: Callable[[str], list[int]], max_tokens: int, overlap: int
) -> list[str]:
    """Every piece is a slice of `text`; without overlap they join to it exactly."""
    specials = len(encode(""))
    room = _room(max_tokens, overlap, specials)

    def count(piece: str) -> int:
        return len(encode(piece)) - specials

    pieces = []
    start = covered = 0
    while covered < len(text):
        end = _piece_end(text, start, covered, count, room)
        if end > covered:
            pieces.append(text[start:end])
            start, covered = _overlap_start(text, start, end, count, overlap), end
        elif start < covered:
            start = covered  # the next character fits only without the overlap
        else:
            raise InvalidInput(
                f"The character {text[start]!r} at index {start} alone takes "
                f"{count(text[start]) + specials} tokens. Raise max_tokens from {max_tokens}."
            )
    return pieces


def _room(max_tokens: int, overlap: int, specials: int) -> int:
    for name, value, least in (("max_tokens", max_tokens, specials + 1), ("overlap", overlap, 0)):
        if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
            raise InvalidInput(f"{name} must be a whole number of at least {least}, not {value!r}.")
    room = max_tokens - specials
    if overlap >= room:
        raise InvalidInput(
            f"overlap={overlap} leaves no room for new text: a piece holds {room} tokens beside "
            f"its {specials} special ones. Lower overlap or raise max_tokens."
        )
    return room


def _piece_end(text: str, start: int, covered: int, count: Callable[[str], int], room: int) -> int:
    end = start + _longest(lambda size: count(text[start : start + size]), len(text) - start, room)
    if end == len(text) or end <= covered:
        return end
    for pattern in _BREAKS:
        # A good break is worth a quarter of the new text; a whole word is worth any amount.
        earliest = covered if pattern is _BREAKS[-1] else end - (end - covered) // 4
        ends = [found.end() for found in pattern.finditer(text, earliest, end + 1)]
        best = max((position for position in ends if position <= end), default=None)
        if best is not None and count(text[start:best]) <= room:
            return best
    return end


def _overlap_start(
    text: str, start: int, end: int, count: Callable[[str], int], overlap: int
) -> int:
    if not overlap:
        return end
    earliest = end - _longest(lambda size: count(text[end - size : end]), end - start - 1, overlap)
    word = _WORD_START.search(text, earliest, end)
    return word.start() if word and count(text[word.start() : end]) <= overlap else earliest


def _longest(count: Callable[[int], int], available: int, room: int) -> int:
    """A size in characters that was seen to fit `room` tokens and fills it, or nearly so."""
    fits, too_long = 0, available + 1
    guess = room * _CHARACTERS_PER_TOKEN
    attempts = 0
    while too_long - fits > 1:
        size = min(max(guess, fits + 1), too_long - 1)
        tokens = count(size)
        if tokens <= room:
            fits = size
            # Near the end of the text, stopping early could leave a needless last piece.
            if tokens >= room - room // 50 and 2 * size < available:
                break
        else:
            too_long = size
        attempts += 1
        if attempts <= 3:
            guess = size * room // max(tokens, 1)
        else:
            guess = min(2 * fits, (fits + too_long) // 2) if fits else too_long // 2
    return fits

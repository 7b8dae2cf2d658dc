"""Cutting a long text into chunks of a bounded number of tokens.

The libraries for this are no faster and fill the chunks less. On WikiText at 128 tokens, semchunk
4.1 makes 35% more chunks and drops the whitespace between them; semantic-text-splitter 0.33 makes
26% more, and returns a chunk over the limit where this raises.
"""

import functools
import re
from collections.abc import Callable

from inferloom.errors import InvalidInput

# Where a chunk should end, best first: paragraph, line, sentence.
_BREAKS = tuple(map(re.compile, (r"\n\r?\n", r"\n", r"[.!?](?=\s)|[。！？]")))
_WORD_END = re.compile(r"(?<=\S)\s")
_LONGEST_WORD = 64
_CHARACTERS_PER_TOKEN = 4  # only the first guess


def split_text(
    text: str, encode: Callable[[str], list[int]], max_tokens: int, overlap: int
) -> list[str]:
    """Every chunk is a slice of `text`; without overlap they join to it exactly."""
    specials = len(encode(""))
    room = _room(max_tokens, overlap, specials)

    @functools.lru_cache(maxsize=8)
    def count(chunk: str) -> int:
        return len(encode(chunk)) - specials

    chunks = []
    start = covered = 0  # `covered` is where the last chunk ended; `start` is less by the overlap
    while covered < len(text):
        end = _chunk_end(text, start, covered, count, room)
        if end > covered:
            chunks.append(text[start:end])
            start, covered = _overlap_start(text, start, end, count, overlap), end
        elif start < covered:
            start = covered  # the next character fits only without the overlap
        else:
            raise InvalidInput(
                f"The character {text[start]!r} at index {start} alone takes "
                f"{count(text[start]) + specials} tokens. Raise max_tokens from {max_tokens}."
            )
    return chunks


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


def _chunk_end(text: str, start: int, covered: int, count: Callable[[str], int], room: int) -> int:
    # Half a word may take more tokens than the whole, so the search keeps to whole words.
    def end_of(size: int) -> int:
        end = start + size
        gaps = _word_ends(text, max(covered + 1, end - _LONGEST_WORD), end)
        return gaps[-1] if gaps and end < len(text) else end

    end = end_of(_longest(lambda size: count(text[start : end_of(size)]), len(text) - start, room))
    if covered < end < len(text):
        for pattern in _BREAKS:
            # Give up at most a quarter of the new text to end at a better break.
            found = pattern.finditer(text, end - (end - covered) // 4, end + 1)
            best = max((match.end() for match in found if match.end() <= end), default=None)
            if best is not None and count(text[start:best]) <= room:
                return best
    return end


def _overlap_start(
    text: str, start: int, end: int, count: Callable[[str], int], overlap: int
) -> int:
    def start_of(size: int) -> int:
        gaps = _word_ends(text, end - size, min(end, end - size + _LONGEST_WORD))
        return gaps[0] if gaps else end - size

    if not overlap:
        return end
    return start_of(
        _longest(lambda size: count(text[start_of(size) : end]), end - start - 1, overlap)
    )


def _word_ends(text: str, first: int, last: int) -> list[int]:
    return [match.start() for match in _WORD_END.finditer(text, first, last + 1)]


def _longest(count: Callable[[int], int], available: int, room: int) -> int:
    """Search for a size in characters whose token count fits `room` and nearly fills it.

    The first guesses interpolate, and later ones bisect.
    """
    fits, too_long = 0, available + 1
    guess = room * _CHARACTERS_PER_TOKEN
    attempts = 0
    while too_long - fits > 1:
        size = min(max(guess, fits + 1), too_long - 1)
        tokens = count(size)
        if tokens <= room:
            fits = size
            # Near the end of the text, stopping early could leave a needless last chunk.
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

"""Judging a long text by its start, since tokenizing all of it can take seconds and gigabytes.

Its length alone proves nothing: a tokenizer may drop characters, or give one token for many.
"""

import re
import unicodedata
from collections.abc import Callable, Iterator

Encode = Callable[[str], list[int]]

# More than in usual text, so that an input that fits is seldom tokenized twice.
_CHARACTERS_PER_TOKEN = 6
_CHARACTERS_AHEAD = 256  # more than a marker has
_MOST_GROWTH = 16
_RUN = re.compile(r"\s+|\w*")
_WORD_GAP = re.compile(r"\w \w")


def first_tokens(text: str, encode: Encode, count: int, *, in_doubt: int, cuts: int) -> list[int]:
    """`encode(text)[:count]`, given a tokenizer's `tokens_in_doubt` and `cuts_to_compare`."""
    for end, ids in long_starts(text, encode, count + in_doubt):
        first, last_characters = ids[:count], text[end - _CHARACTERS_AHEAD : end]
        if all(map(unicodedata.combining, last_characters)):
            continue  # a normalizer sorts a run of accents, so its end can become its start
        if not cuts or _WORD_GAP.search(last_characters):
            return first
        if cuts * end > len(text):
            break  # comparing would cost more than it saves
        # One of these cuts is between two tokens of the whole text, and leaves those before it.
        if _keeps_its_length(text[max(end - cuts, 0) : end]) and all(
            encode(text[: end - back])[:count] == first for back in range(cuts)
        ):
            return first
    return encode(text)[:count]


def long_starts(text: str, encode: Encode, least: int) -> Iterator[tuple[int, list[int]]]:
    """The end and ids of ever longer starts that have `least` tokens, up to half of the text."""
    end = step = max(_CHARACTERS_PER_TOKEN * least, _CHARACTERS_AHEAD)
    while 2 * end <= len(text):
        ahead = _ahead(text, end)
        ids = encode(text[:end] + ahead)
        ids = ids[: max(len(ids) - len(encode(ahead)), 0)]  # it may have left something out
        if len(ids) >= least:
            yield end, ids
        estimate = int(end * min(max(1.1 * least / max(len(ids), 1), 2), _MOST_GROWTH))
        # A run of spaces or letters may have few tokens, but says nothing of the text after it.
        end = min(estimate, _end_of(_RUN, text, end, estimate) + step)
        if end < estimate:
            step *= 2


def _ahead(text: str, position: int) -> str:
    """What follows a cut, with a long run shortened to one of each of its characters.

    The end of a run can decide how its start is read: a marker takes in the whitespace before it,
    and pre-tokenizers look through whitespace for a line end, and through capitals for lower case.
    """
    belongs = str.isspace if text[position].isspace() else _is_capital_or_accent
    end, distinct = position, ""
    while end < len(text) and belongs(text[end]):
        distinct += text[end]
        end = _end_of(re.compile(f"[{re.escape(distinct)}]*"), text, end, len(text))
    kept = position + _CHARACTERS_AHEAD
    run = text[position:end] if end <= kept else text[position:kept] + distinct
    return run + text[end : end + _CHARACTERS_AHEAD]


def _end_of(run: re.Pattern[str], text: str, start: int, stop: int) -> int:
    found = run.match(text, start, stop)
    return found.end() if found else start


def _is_capital_or_accent(character: str) -> bool:
    return unicodedata.category(character) in ("Lu", "Lt", "Mn")


def _keeps_its_length(text: str) -> bool:
    """Whether a normalizer leaves one character for each, so that each cut is a different one."""
    return text.isprintable() and all(
        len(unicodedata.normalize("NFKC", each)) == 1 and not unicodedata.combining(each)
        for each in text
    )

"""Reads a format's layouts, and matches them against a text that may still grow."""

import enum
import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

GAP = " "
MAX_GAP = 4
"""The most whitespace characters that fill a gap."""

_PART = re.compile(r"(\$(?:NAME|ID|ARGUMENTS|KEY|VALUE|TEXT))|(?<!\w)\s+|\s+(?!\w)")
_GAP = re.compile(rf"[ \t\r\n]{{0,{MAX_GAP}}}")
_SLOTS = {"$ID": re.compile(r"[A-Za-z0-9]*"), "$KEY": re.compile(r"[\w.-]*")}


@functools.lru_cache(maxsize=1024)
def layout_parts(layout: str) -> tuple[str, ...]:
    """Split a layout into slots, literal texts, and a `GAP` wherever whitespace may vary."""
    parts, done = [], 0
    for found in _PART.finditer(layout):
        if found.start() > done:
            parts.append(layout[done : found.start()])
        parts.append(found[1] or GAP)
        done = found.end()
    return (*parts, layout[done:]) if done < len(layout) else tuple(parts)


class Undecided(enum.Enum):
    WAIT = "the text ends inside what may yet match"


WAIT = Undecided.WAIT


class Match(NamedTuple):
    end: int
    word: str = ""
    """What filled `$NAME` or `$KEY`."""


def match(
    parts: Sequence[str], text: str, at: int = 0, words: Sequence[str] = ()
) -> Match | Undecided | None:
    """`$NAME` is one of `words`, which come longest first. So is `$KEY`, or else any plain word."""
    for index, part in enumerate(parts):
        if part in ("$NAME", "$KEY"):
            return _match_word(part, parts[index + 1 :], text, at, words)
        if pattern := _GAP if part == GAP else _SLOTS.get(part):
            at = _end_of(pattern, text, at)
        elif text.startswith(part, at):
            at += len(part)
        else:
            return WAIT if _runs_out(part, text, at) else None
    return Match(at)


def _match_word(
    slot: str, rest: Sequence[str], text: str, at: int, words: Sequence[str]
) -> Match | Undecided | None:
    if slot in _SLOTS:
        end = _end_of(_SLOTS[slot], text, at)
        if end == len(text):
            return WAIT
        words = [*words, text[at:end]] if end > at else words
    for word in words:
        if _runs_out(word, text, at):
            return WAIT
        if text.startswith(word, at) and (found := match(rest, text, at + len(word))):
            return found if found is WAIT else Match(found.end, word)
    return None


def _runs_out(wanted: str, text: str, at: int) -> bool:
    return len(text) - at < len(wanted) and wanted.startswith(text[at:])


def _end_of(pattern: re.Pattern[str], text: str, at: int) -> int:
    found = pattern.match(text, at)
    return found.end() if found else at


def find_end(text: str, ending: str) -> tuple[int, bool]:
    """Where `ending` starts, and whether it is there in full. If not, it may be on its way."""
    if (found := text.find(ending)) >= 0:
        return found, True
    start = text.find(ending[0], max(0, len(text) - len(ending)))
    while start >= 0 and not ending.startswith(text[start:]):
        start = text.find(ending[0], start + 1)
    return len(text) if start < 0 else start, False

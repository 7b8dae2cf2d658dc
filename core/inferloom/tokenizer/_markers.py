"""Markers: the control and added tokens, which are matched in a text before it is encoded."""

import re
from collections.abc import Callable, Iterable, Iterator

import attrs

SpanTest = Callable[[int, int], bool]
"""Given `start` and `end`, says whether `text[start:end]` may become a control token."""

_WORD = re.compile(r"\w")
# Unicode's whitespace, which unlike Python's leaves out the separators U+001C to U+001F.
_SPACES = "".join(c for c in map(chr, range(0x3001)) if c.isspace() and not "\x1c" <= c <= "\x1f")
_SPACE_RUN = re.compile(f"[{_SPACES}]+")


@attrs.frozen(kw_only=True)
class Marker:
    text: str
    token: int

    control: bool = True
    """If not, this is a plain added token, which is matched in any text."""

    strips_left: bool = False
    strips_right: bool = False
    """Whether the whitespace on that side is dropped."""

    whole_word: bool = False

    normalized: bool = False
    """Whether an added token is looked for after the text has been normalized."""


class Markers:
    """Finds the leftmost marker, and of those the longest."""

    def __init__(self, markers: Iterable[Marker]):
        self._by_text = {marker.text: marker for marker in markers if marker.text}
        # One expression for thousands of reserved tokens would take longer to compile than the
        # rest of the tokenizer takes to load, so it only finds first characters.
        lengths: dict[str, set[int]] = {}
        for text in self._by_text:
            lengths.setdefault(text[0], set()).add(len(text))
        self._lengths = {first: sorted(found, reverse=True) for first, found in lengths.items()}
        added = {text[0] for text, marker in self._by_text.items() if not marker.control}
        self._any_first, self._added_first = _one_of(lengths), _one_of(added)

    def cut(self, text: str, is_control: SpanTest | None = None) -> Iterator[str | int]:
        """Yield markers' tokens and the text between them, which is never empty."""
        return (part for _, _, part in self.spans(text, is_control))

    def spans(
        self, text: str, is_control: SpanTest | None = None
    ) -> Iterator[tuple[int, int, str | int]]:
        """The parts of `cut`, each after its start and its end in the text."""
        first_characters = self._any_first if is_control else self._added_first
        done = position = 0
        while first_characters and (found := first_characters.search(text, position)):
            start = found.start()
            marker = self._marker_at(text, start, is_control)
            if marker is None:
                position = start + 1
                continue
            before = text[done:start]
            if marker.strips_left:
                before = before.rstrip(_SPACES)
            if before:
                yield done, done + len(before), before
            position = start + len(marker.text)
            yield start, position, marker.token
            if marker.strips_right and (spaces := _SPACE_RUN.match(text, position)):
                position = spaces.end()
            done = position
        if done < len(text):
            yield done, len(text), text[done:]

    def _marker_at(self, text: str, start: int, is_control: SpanTest | None) -> Marker | None:
        for length in self._lengths[text[start]]:
            marker = self._by_text.get(text[start : start + length])
            if marker is None:
                continue
            end = start + len(marker.text)
            if marker.control and not (is_control and is_control(start, end)):
                continue
            neighbours = text[max(start - 1, 0) : start] + text[end : end + 1]
            if not (marker.whole_word and _WORD.search(neighbours)):
                return marker
        return None


def _one_of(characters: Iterable[str]) -> re.Pattern[str] | None:
    listed = "".join(map(re.escape, sorted(characters)))
    return re.compile(f"[{listed}]") if listed else None

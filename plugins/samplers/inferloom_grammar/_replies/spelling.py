"""A format's layouts as expressions, and the texts in which a marker does not occur."""

import re
from collections.abc import Mapping

import attrs

from inferloom.replies import GAP, MAX_GAP, layout_parts
from inferloom_grammar._expressions import (
    Expr,
    characters,
    either,
    optional,
    repeat,
    sequence,
    text,
    without,
)
from inferloom_grammar._ranges import ANY, complement, intersection, of_characters
from inferloom_grammar._regex import parse_regex
from inferloom_grammar._token_index import control_piece

ANY_TEXT = repeat(characters(ANY))
SPACE = characters(of_characters(" \t\r\n"))
SMALL_GAP = repeat(SPACE, 0, MAX_GAP)

_SLOTS = {GAP: SMALL_GAP, "$ID": parse_regex("[A-Za-z0-9]{1,32}")}


@attrs.frozen
class Spelling:
    markers: Mapping[str, int]

    def exactly(self, literal: str) -> Expr:
        """A marker that is a control token may come as that token, or letter by letter."""
        longest_first = sorted(self.markers, key=len, reverse=True)
        pattern = "|".join(map(re.escape, longest_first))
        parts = re.split(f"({pattern})", literal) if pattern else [literal]
        return sequence(*(self._marker(p) if p in self.markers else text(p) for p in parts))

    def _marker(self, marker: str) -> Expr:
        return either(text(control_piece(self.markers[marker])), text(marker))

    def layout(self, layout: str, slots: Mapping[str, Expr] = {}) -> Expr:
        return self.parts(layout_parts(layout), slots)

    def parts(self, parts: tuple[str, ...], slots: Mapping[str, Expr] = {}) -> Expr:
        filled = {**_SLOTS, **slots}
        return sequence(*(filled.get(part) or self.exactly(part) for part in parts))


def not_starting_with(body: Expr, start: Expr) -> Expr:
    return without(body, sequence(start, ANY_TEXT))


def not_containing(part: Expr, anything: Expr = ANY_TEXT) -> Expr:
    return without(anything, sequence(anything, part, anything))


def text_without(marker: str) -> Expr:
    """As `not_containing`, but in a form whose masks come from the vocabulary's slices.

    The text is cut before each run of the marker's first character. A piece that has diverged from
    the marker is then a plain repetition, which the automaton knows to take whole tokens.
    """
    first, rest = marker[0], marker.lstrip(marker[0])
    if not rest or first in rest:
        return not_containing(text(marker))
    other = characters(intersection(ANY, complement(of_characters(first))))
    run = repeat(text(first), 1)
    piece = not_starting_with(
        sequence(run, repeat(other, 1)), sequence(repeat(text(first)), text(marker))
    )
    return sequence(repeat(other), repeat(piece), optional(run))

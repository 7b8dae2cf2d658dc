"""Parses regular expressions in the syntax that ECMAScript and Python have in common."""

import re
from collections.abc import Callable
from typing import TypeAlias

from inferloom_grammar import _ranges, _regex_classes
from inferloom_grammar._expressions import (
    EMPTY,
    NOTHING,
    UNBOUNDED,
    Expr,
    Op,
    both,
    characters,
    either,
    optional,
    repeat,
    sequence,
    without,
)
from inferloom_grammar._ranges import Ranges
from inferloom_grammar._scanner import Scanner

Anchored: TypeAlias = dict[tuple[bool, bool], Expr]
"""A part's matches, by whether they must touch the start of the text and whether its end."""

_FREE = (False, False)

_BRACES = re.compile(r"\{([0-9]+)(?:(,)([0-9]*))?\}")
_NO_LOW_BOUND = re.compile(r"\{,[0-9]*\}")
_PLAIN_GROUP = re.compile(r"\?:|\?P?<[A-Za-z_]\w*>|(?!\?)")
_LOOKAHEAD = re.compile(r"\(\?([=!])")
_POSIX_CLASS = re.compile(r"\[:[a-z]+:\]")
_BRACED = re.compile(r"\{(\w{1,30})\}")
_BRACED_CODE_POINT = re.compile(r"\{(10[0-9a-fA-F]{4}|[0-9a-fA-F]{1,5})\}")
_LOW_SURROGATE = re.compile(r"\\u([dD][c-fC-F][0-9a-fA-F]{2})")
_CONTROLS = {"t": "\t", "n": "\n", "v": "\v", "f": "\f", "r": "\r"}


def parse_regex(
    source: str,
    *,
    spell: Callable[[Ranges], Expr] = characters,
    search: bool = False,
    generous: bool = False,
) -> Expr:
    """Match the texts that the regex matches whole or, with `search`, anywhere.

    Those are the ones that both dialects accept or, if `generous`, at least those that one does.
    `spell` gives the ways to write a character of a set.
    """
    return _Parser(source, spell, search, generous).regex()


def _if_empty(expr: Expr) -> Expr:
    return EMPTY if expr.nullable else NOTHING


def _fewest_rounds(item: Anchored) -> Anchored:
    """Next to any text, further rounds change nothing, and counting them would multiply states."""
    if item.keys() != {_FREE} or item[_FREE].op != Op.REPEAT:
        return item
    (body,), (low, _) = item[_FREE].parts, item[_FREE].value
    return {_FREE: repeat(body, low, low)}


def _alternatives(parts: list[Anchored]) -> Anchored:
    keys = {key for part in parts for key in part}
    return {key: either(*(part[key] for part in parts if key in part)) for key in sorted(keys)}


def _followed(head: Anchored, tail: Anchored) -> Anchored:
    return _alternatives(
        [
            {
                (starts or restarts, ends or ended): sequence(
                    _if_empty(a) if restarts else a, _if_empty(b) if ended else b
                )
            }
            for (starts, ended), a in head.items()
            for (restarts, ends), b in tail.items()
        ]
    )


class _Parser(Scanner):
    def __init__(self, source: str, spell: Callable[[Ranges], Expr], search: bool, generous: bool):
        super().__init__(source, "regex")
        self.spell = spell
        self.search = search
        self.generous = generous
        self.anything = repeat(spell(_ranges.ANY))

    def regex(self) -> Expr:
        found = [self.branch()]
        while self.take("|"):
            found.append(self.branch())
        if self.peek():
            raise self.error("this ')' was never opened")
        return either(*found)

    def branch(self) -> Expr:
        """One alternative of the whole regex, which may open with lookaheads."""
        at_start = self.take("^") or self.take("\\A") or not self.search
        conditions = []
        while at_start and (lookahead := self.match(_LOOKAHEAD)):
            wanted, generous = lookahead[1] == "=", self.generous
            self.generous = generous == wanted
            with self.group(lookahead.start()):
                condition = self.padded(self.alternatives(), before=False, after=True)
            self.generous = generous
            conditions.append((wanted, condition))
        body = self.sequence(open_start=not at_start, open_end=self.search)
        expr = self.padded(body, before=not at_start, after=self.search)
        for wanted, condition in conditions:
            expr = both(expr, condition) if wanted else without(expr, condition)
        return expr

    def padded(self, part: Anchored, *, before: bool, after: bool) -> Expr:
        return either(
            *(
                sequence(
                    self.anything if before and not starts else EMPTY,
                    expr,
                    self.anything if after and not ends else EMPTY,
                )
                for (starts, ends), expr in part.items()
            )
        )

    def alternatives(self) -> Anchored:
        found = [self.sequence()]
        while self.take("|"):
            found.append(self.sequence())
        return _alternatives(found)

    def sequence(self, *, open_start: bool = False, open_end: bool = False) -> Anchored:
        items = []
        while self.peek() not in ("", "|", ")"):
            items.append(self.repeated(self.item()))
        for index, is_open in ((0, open_start), (-1, open_end)):
            if items and is_open:
                items[index] = _fewest_rounds(items[index])
        joined: Anchored = {_FREE: EMPTY}
        for item in reversed(items):
            joined = _followed(item, joined)
        return joined

    def repeated(self, item: Anchored) -> Anchored:
        start = self.at
        bounds = self.bounds(_BRACES)
        if not bounds:
            return item
        self.take("?")  # laziness changes which match is found, not whether there is one
        if item.keys() == {_FREE}:
            return {_FREE: repeat(item[_FREE], *bounds)}
        if bounds not in ((0, 1), (0, UNBOUNDED), (1, UNBOUNDED)):
            raise self.error("a group that holds ^ or $ can be repeated only by ?, * or +", start)
        maybe = _alternatives([{_FREE: EMPTY}, item])
        if bounds == (0, 1):
            return maybe
        # Only the first and the last round can touch an end of the text.
        loop = {_FREE: repeat(item.get(_FREE, NOTHING))}
        return _followed(item if bounds[0] else maybe, _followed(loop, maybe))

    def item(self) -> Anchored:
        start = self.at
        if self.take("^") or self.take("\\A"):
            return {(True, False): EMPTY}
        if self.take("\\Z") or self.take("\\z"):
            return {(False, True): EMPTY}
        if self.take("$"):  # Python lets a last newline follow
            newline = optional(self.spell(_ranges.of_characters("\n")))
            return {(False, True): newline if self.generous else EMPTY}
        if self.take("("):
            if not self.match(_PLAIN_GROUP):
                raise self.error(
                    "flags, lookbehinds, and lookaheads that are not at the very start, are not "
                    "supported",
                    start,
                )
            with self.group(start):
                return self.alternatives()
        if self.bounds(_BRACES):
            raise self.error(f"{self.source[start]!r} has nothing before it to repeat", start)
        if self.match(_NO_LOW_BOUND):
            raise self.error("write the lower bound too, as in {0,5}", start)
        return {_FREE: self.spell(self.one_character())}

    def one_character(self) -> Ranges:
        start = self.at
        if self.take("."):
            return _regex_classes.dot(generous=self.generous)
        if not self.take("["):
            return self.joined([self.member(start)], negated=False)
        negated = self.take("^")
        members = [self.member_or_range(start)]
        while not self.take("]"):
            members.append(self.member_or_range(start))
        return self.joined(members, negated=negated)

    def joined(self, members: list[Ranges | str], *, negated: bool) -> Ranges:
        listed = _ranges.union(pair for m in members if not isinstance(m, str) for pair in m)
        shorthands = "".join(sorted({m for m in members if isinstance(m, str)}))
        return _regex_classes.character_class(listed, shorthands, negated, self.generous)

    def member_or_range(self, opened: int) -> Ranges | str:
        start = self.at
        if self.match(_POSIX_CLASS):
            raise self.error("POSIX classes are not supported; list the characters", start)
        low = self.member(opened)
        dash = self.at
        if not _is_one(low) or self.source.startswith("-]", dash) or not self.take("-"):
            return low
        high = self.member(opened)
        if not _is_one(high):
            self.at = dash  # it is a plain '-'
            return low
        if isinstance(low, str) or isinstance(high, str) or high < low:
            raise self.error("this range runs backwards", start)
        return ((low[0][0], high[0][0]),)

    def member(self, opened: int) -> Ranges | str:
        """Some characters, or the letter of a shorthand such as `\\d`."""
        start = self.at
        character = self.take_inside(opened)
        if character != "\\":
            return _ranges.of_characters(character)
        if not self.peek():
            raise self.error("nothing follows this backslash", start)
        letter = self.take_inside(opened)
        if letter in _regex_classes.SHORTHANDS:
            return letter
        if letter in "pP":
            name = self.match(_BRACED)
            ranges = _regex_classes.general_category(name[1]) if name else ()
            if not ranges:
                raise self.error("\\p takes only general categories, such as \\p{Lu}", start)
            return ranges if letter == "p" else _ranges.complement(ranges)
        code = self.escaped_code_point(letter)
        if code is None:
            raise self.error(f"\\{letter} is not supported", start)
        return ((code, code),)

    def escaped_code_point(self, letter: str) -> int | None:
        if not (letter.isascii() and letter.isalnum()) or letter in _CONTROLS:
            return ord(_CONTROLS.get(letter, letter))
        if letter == "0" and not self.peek().isdigit():
            return 0
        if letter == "u" and (braced := self.match(_BRACED_CODE_POINT)):
            return int(braced[1], 16)
        code = self.hex_escape(letter)
        if code and 0xD800 <= code < 0xDC00 and (low := self.match(_LOW_SURROGATE)):
            return 0x10000 + ((code - 0xD800) << 10) + int(low[1], 16) - 0xDC00
        return code


def _is_one(member: Ranges | str) -> bool:
    return not isinstance(member, str) and len(member) == 1 and member[0][0] == member[0][1]

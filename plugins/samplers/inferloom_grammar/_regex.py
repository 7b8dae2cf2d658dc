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
    text,
    without,
)
from inferloom_grammar._ranges import Ranges
from inferloom_grammar._scanner import Scanner

Anchored: TypeAlias = dict[tuple[bool, bool], Expr]
"""A part's matches, keyed by (anchored at the text's start, anchored at its end)."""

_UNANCHORED = (False, False)

_BRACES = re.compile(r"\{([0-9]+)(?:(,)([0-9]*))?\}")
_NO_LOW_BOUND = re.compile(r"\{,[0-9]*\}")
_PLAIN_GROUP = re.compile(r"\?:|\?P?<[A-Za-z_]\w*>|(?!\?)")
_LOOKAHEAD = re.compile(r"\(\?([=!])")
_POSIX_CLASS = re.compile(r"\[:[a-z]+:\]")
_BRACED = re.compile(r"\{(\w{1,30})\}")
_BRACED_CODE_POINT = re.compile(r"\{(10[0-9a-fA-F]{4}|[0-9a-fA-F]{1,5})\}")
_LOW_SURROGATE = re.compile(r"\\u([dD][c-fC-F][0-9a-fA-F]{2})")
_LITERAL = re.compile(r"(?:(?:[^\\^$.|?*+()[{\ud800-\udfff]|\\[ -/:-@[-`{-~])(?![?*+{])){2,1024}")
"""Characters that stand for themselves, and that no quantifier follows."""

_ESCAPE = re.compile(r"\\(.)")
_CONTROLS = {"t": "\t", "n": "\n", "v": "\v", "f": "\f", "r": "\r"}


def parse_regex(
    source: str,
    *,
    encode: Callable[[Ranges], Expr] = characters,
    search: bool = False,
    lenient: bool = False,
) -> Expr:
    """Match the texts that the regex matches whole or, with `search`, anywhere.

    Where the dialects differ, a text must match in both. With `lenient`, every text that matches
    in either is included. `encode` gives the expression for one character of a set.
    """
    return _Parser(source, encode, search, lenient).regex()


def _if_empty(expr: Expr) -> Expr:
    return EMPTY if expr.nullable else NOTHING


def _fewest_repetitions(item: Anchored) -> Anchored:
    """At an open end of a search, `x{m,n}` equals `x{m}`, which needs far fewer states."""
    if item.keys() != {_UNANCHORED} or item[_UNANCHORED].op != Op.REPEAT:
        return item
    (body,), (low, _) = item[_UNANCHORED].parts, item[_UNANCHORED].value
    return {_UNANCHORED: repeat(body, low, low)}


def _alternatives(parts: list[Anchored]) -> Anchored:
    keys = {key for part in parts for key in part}
    return {key: either(*(part[key] for part in parts if key in part)) for key in sorted(keys)}


def _concatenated(head: Anchored, tail: Anchored) -> Anchored:
    """Only the empty text can come before a `^` or after a `$`."""
    return _alternatives(
        [
            {
                (head_starts or tail_starts, head_ends or tail_ends): sequence(
                    _if_empty(a) if tail_starts else a, _if_empty(b) if head_ends else b
                )
            }
            for (head_starts, head_ends), a in head.items()
            for (tail_starts, tail_ends), b in tail.items()
        ]
    )


class _Parser(Scanner):
    def __init__(self, source: str, encode: Callable[[Ranges], Expr], search: bool, lenient: bool):
        super().__init__(source, "regex")
        self.encode = encode
        self.search = search
        self.lenient = lenient
        self.anything = repeat(encode(_ranges.ANY))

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
            wanted, lenient = lookahead[1] == "=", self.lenient
            self.lenient = lenient if wanted else not lenient  # negation swaps the two
            with self.group(lookahead.start()):
                condition = self.padded(self.alternatives(), before=False, after=True)
            self.lenient = lenient
            conditions.append((wanted, condition))
        body = self.sequence(open_start=not at_start, open_end=self.search)
        expr = self.padded(body, before=not at_start, after=self.search)
        for wanted, condition in conditions:
            expr = both(expr, condition) if wanted else without(expr, condition)
        return expr

    def padded(self, part: Anchored, *, before: bool, after: bool) -> Expr:
        if not (before or after):
            return either(*part.values())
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
                items[index] = _fewest_repetitions(items[index])
        joined = items.pop() if items else {_UNANCHORED: EMPTY}
        for item in reversed(items):
            joined = _concatenated(item, joined)
        return joined

    def repeated(self, item: Anchored) -> Anchored:
        start = self.at
        bounds = self.bounds(_BRACES)
        if not bounds:
            return item
        self.take("?")  # laziness changes which match is found, not whether there is one
        if item.keys() == {_UNANCHORED}:
            return {_UNANCHORED: repeat(item[_UNANCHORED], *bounds)}
        if bounds not in ((0, 1), (0, UNBOUNDED), (1, UNBOUNDED)):
            raise self.error("a group that holds ^ or $ can be repeated only by ?, * or +", start)
        maybe = _alternatives([{_UNANCHORED: EMPTY}, item])
        if bounds == (0, 1):
            return maybe
        # Only the first and the last repetition can touch an end of the text.
        loop = {_UNANCHORED: repeat(item.get(_UNANCHORED, NOTHING))}
        return _concatenated(item if bounds[0] else maybe, _concatenated(loop, maybe))

    def item(self) -> Anchored:
        start = self.at
        if literal := self.match(_LITERAL):
            return {_UNANCHORED: self.literal(_ESCAPE.sub(r"\1", literal[0]))}
        if self.take("^") or self.take("\\A"):
            return {(True, False): EMPTY}
        if self.take("\\Z") or self.take("\\z"):
            return {(False, True): EMPTY}
        if self.take("$"):  # Python lets a last newline follow
            newline = optional(self.encode(_ranges.of_characters("\n")))
            return {(False, True): newline if self.lenient else EMPTY}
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
        return {_UNANCHORED: self.encode(self.one_character())}

    def literal(self, plain: str) -> Expr:
        if self.encode is characters:
            return text(plain)
        return sequence(*(self.encode(_ranges.of_characters(each)) for each in plain))

    def one_character(self) -> Ranges:
        start = self.at
        if self.take("."):
            return _regex_classes.dot(lenient=self.lenient)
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
        return _regex_classes.character_class(listed, shorthands, negated, self.lenient)

    def member_or_range(self, opened: int) -> Ranges | str:
        start = self.at
        if self.match(_POSIX_CLASS):
            raise self.error("POSIX classes are not supported; list the characters", start)
        low = self.member(opened)
        dash = self.at
        if (
            not _is_single_character(low)
            or self.source.startswith("-]", dash)
            or not self.take("-")
        ):
            return low
        high = self.member(opened)
        if not _is_single_character(high):
            self.at = dash  # it is a plain '-'
            return low
        if isinstance(low, str) or isinstance(high, str) or high < low:
            raise self.error("this range runs backwards", start)
        return ((low[0][0], high[0][0]),)

    def member(self, opened: int) -> Ranges | str:
        """Some characters, or the letter of a shorthand such as `\\d`."""
        start = self.at
        character = self.take_enclosed(opened)
        if character != "\\":
            return _ranges.of_characters(character)
        if not self.peek():
            raise self.error("nothing follows this backslash", start)
        letter = self.take_enclosed(opened)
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


def _is_single_character(member: Ranges | str) -> bool:
    return not isinstance(member, str) and len(member) == 1 and member[0][0] == member[0][1]

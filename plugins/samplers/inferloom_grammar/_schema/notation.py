"""How values are spelled. JSON is one notation; the formats of tool calls bring others."""

import functools
import json
import re
from collections.abc import Callable, Mapping
from typing import Any

import attrs

from inferloom_grammar._expressions import (
    EMPTY,
    NOTHING,
    Expr,
    any_of,
    both,
    either,
    repeat,
    sequence,
    text,
)
from inferloom_grammar._ranges import ANY, Ranges, of_characters
from inferloom_grammar._schema import json_text
from inferloom_grammar._schema.json_text import COLON, COMMA, QUOTE, WHITESPACE

_OPEN, _CLOSE = sequence(text("{"), WHITESPACE), text("}")
_PLAIN_RUN_OR_ONE = re.compile(r"([ !#-&(-\[\]-~]+)|(.)", re.DOTALL)


@attrs.frozen(kw_only=True, eq=False, slots=False)
class Quoting:
    """One way to write a string."""

    opening: Expr = EMPTY
    closing: Expr = EMPTY

    character: Callable[[Ranges], Expr]
    """One of these characters. Printable ASCII has a single form, and mostly stands for itself."""

    loose_character: Expr | None = None
    """Any character, if it has more forms than `character` gives it."""

    allowed: Expr | None = None
    """If not every text can stand between the quotes, those that can."""

    @functools.cached_property
    def any_character(self) -> Expr:
        return self.loose_character or self.character(ANY)

    @functools.cached_property
    def any_content(self) -> Expr:
        """Only in the forms of `character`, so that subtracting a string removes all its forms."""
        return self.allowed or repeat(self.character(ANY))

    @functools.cached_property
    def any_string(self) -> Expr:
        return self.around(self.allowed or repeat(self.any_character))

    def around(self, content: Expr) -> Expr:
        return sequence(self.opening, content, self.closing)

    def content(self, string: str) -> Expr:
        parts = _PLAIN_RUN_OR_ONE.findall(string)
        return sequence(*(text(run) if run else _one(self.character, one) for run, one in parts))

    def quoted(self, string: str) -> Expr:
        if self is JSON_STRING and string.isascii() and string.isprintable():
            return text(json.dumps(string))
        content = self.content(string)
        return self.around(content if self.allowed is None else both(content, self.allowed))


@functools.lru_cache(maxsize=8192)  # the characters that a list of Chinese words is made of
def _one(encode: Callable[[Ranges], Expr], character: str) -> Expr:
    return encode(of_characters(character))


JSON_STRING = Quoting(
    opening=QUOTE,
    closing=QUOTE,
    character=json_text.string_character,
    loose_character=json_text.ANY_CHARACTER,
)


@attrs.frozen(kw_only=True, eq=False)
class Members:
    """How the members of an object are laid out."""

    keys: tuple[Quoting, ...] = (JSON_STRING,)
    opening: Expr = _OPEN
    closing: Expr = _CLOSE
    before_value: Expr = COLON
    after_value: Expr = WHITESPACE
    separator: Expr = COMMA

    sign: str = ","
    """What `separator` starts with. Empty if it is only whitespace."""

    def key(self, name: str) -> Expr:
        return any_of(quoting.quoted(name) for quoting in self.keys)

    def member(self, key: Expr, value: Expr) -> Expr:
        return sequence(key, self.before_value, value, self.after_value)


@attrs.frozen(kw_only=True, eq=False)
class Notation:
    strings: tuple[Quoting, ...] = (JSON_STRING,)
    members: Members = Members()

    aliases: Mapping[str, str] = {}
    """Other spellings of `true`, `false` and `null`."""

    has_any_order: bool = False
    """Whether an object's keys come in any order, and not only in the schema's."""

    def constant(self, value: Any) -> Expr:
        if isinstance(value, str):
            return any_of(quoting.quoted(value) for quoting in self.strings)
        if isinstance(value, list):
            return _bracketed("[", [self.constant(item) for item in value], "]")
        if isinstance(value, dict):
            pairs = ((self.members.key(key), self.constant(item)) for key, item in value.items())
            return _bracketed("{", [sequence(key, COLON, item) for key, item in pairs], "}")
        written = json.dumps(value)
        is_whole = isinstance(value, float) and value.is_integer()
        other = str(int(value)) if is_whole else self.aliases.get(written)
        return either(text(written), text(other) if other else NOTHING)


def _bracketed(opening: str, items: list[Expr], closing: str) -> Expr:
    parts = [part for item in items for part in (COMMA, item, WHITESPACE)]
    return sequence(text(opening), WHITESPACE, *parts[1:], text(closing))


JSON = Notation()

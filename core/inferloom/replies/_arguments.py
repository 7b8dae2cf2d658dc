"""Turns a call's arguments into a JSON object, as their text comes."""

import copy
import json
import re
from typing import Self

from inferloom.replies._format import ReplyFormat
from inferloom.replies._layouts import GAP, WAIT, find_end, layout_parts, match
from inferloom.replies._literals import LiteralReader, escaped
from inferloom.replies._tool import SCALAR_PATTERNS, Tool

_BRACKETS = {"[": "array", "{": "object"}
_SCALAR_STARTS = {"null": "nN", "boolean": "tfTF", "integer": "-0123456789"}


def arguments_reader(form: ReplyFormat, tool: Tool | None) -> "LiteralReader | ArgumentList":
    return ArgumentList(form, tool) if form.argument and tool else _literal_reader(form)


def _literal_reader(form: ReplyFormat, followers: str = "") -> LiteralReader:
    quotes = form.quotes if form.values == "bare keys" else None
    return LiteralReader(quotes=quotes, followers=followers)


class ArgumentList:
    """Reads arguments that are written one by one, with `LiteralReader`'s interface."""

    def __init__(self, form: ReplyFormat, tool: Tool):
        assert form.argument is not None
        self.is_done = False
        self._form, self._tool = form, tool
        head, _, self._value_ending = form.argument.partition("$VALUE")
        self._key_parts = layout_parts(head.rstrip())
        self._value_opening = head[len(head.rstrip()) :]
        self._endings = {_first_literal(each.partition("$ARGUMENTS")[2]) for each in form.calls}
        properties = tool.parameters.get("properties")
        self._keys = sorted(properties if isinstance(properties, dict) else (), key=len)[::-1]
        self._count = 0
        self._value: LiteralReader | _RawValue | None = None
        self._skipped = ""
        """What has yet to come of the text around a value."""

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__, _value=copy.copy(self._value))
        return twin

    def read(self, text: str) -> tuple[str, str]:
        pieces = []
        while text and not self.is_done:
            piece, rest = self._step(text)
            if not piece and len(rest) == len(text):
                break
            pieces.append(piece)
            text = rest
        return "".join(pieces), text

    def _step(self, text: str) -> tuple[str, str]:
        while self._skipped and text[:1] == self._skipped[0]:
            self._skipped, text = self._skipped[1:], text[1:]
        if not text:
            return "", ""
        self._skipped = ""
        if self._value is None:
            return self._between_values(text)
        piece, text = self._value.read(text)
        if self._value.is_done:
            self._value, self._skipped = None, self._value_ending
        return piece, text

    def _between_values(self, text: str) -> tuple[str, str]:
        text = text.lstrip(" \t\r\n" + self._form.argument_separator)
        for ending in self._endings:
            if text.startswith(ending):
                self.is_done = True
                return "}" if self._count else "{}", text
        found = match(self._key_parts, text, words=self._keys)
        if found is WAIT or any(ending.startswith(text) for ending in self._endings):
            return "", text
        if found is None:  # only where no grammar holds the calls
            return text[0], text[1:]
        self._count += 1
        self._skipped, self._value = self._value_opening, self._value_reader(found.word)
        return f'{"{" if self._count == 1 else ", "}"{escaped(found.word)}": ', text[found.end :]

    def _value_reader(self, key: str) -> "LiteralReader | _RawValue":
        form = self._form
        if form.values == "raw":
            return _RawValue(self._tool.types_of(key), self._value_ending, form.quotes)
        followers = self._value_ending[:1] or "".join(
            each[:1] for each in (form.argument_separator, *self._endings)
        )
        return _literal_reader(form, followers if form.values == "python" else "")


def _first_literal(layout: str) -> str:
    return next(part for part in layout_parts(layout) if part != GAP)


class _RawValue:
    """A string has no quotes here, so only the schema tells "3" from 3. It stops at `ending`."""

    def __init__(self, types: frozenset[str] | None, ending: str, quotes: tuple[str, str] | None):
        self.is_done = False
        self._types, self._ending, self._quotes = types, ending, quotes
        self._literal: LiteralReader | None = None
        self._string_ending = ""

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__, _literal=copy.copy(self._literal))
        return twin

    def read(self, text: str) -> tuple[str, str]:
        if self._literal is not None:
            piece, text = self._literal.read(text)
            self.is_done = self._literal.is_done
            return piece, text
        if not self._string_ending:
            return self._begin(text)
        end, self.is_done = find_end(text, self._string_ending)
        if not self.is_done:
            return escaped(text[:end]), text[end:]
        closing_quote = self._string_ending.removesuffix(self._ending)
        return escaped(text[:end]) + '"', text[end + len(closing_quote) :]

    def _begin(self, text: str) -> tuple[str, str]:
        types = self._types
        if types is not None and ("string" not in types or _BRACKETS.get(text[0]) in types):
            self._literal = LiteralReader()
            return self.read(text)
        if self._quotes and text.startswith(self._quotes[0]):
            self._string_ending = self._quotes[1] + self._ending
            return '"', text[len(self._quotes[0]) :]
        if self._quotes and self._quotes[0].startswith(text):
            return "", text
        if not self._may_be_literal(text[0]):
            self._string_ending = self._ending
            return '"', text
        end, self.is_done = find_end(text, self._ending)
        return (self._decided(text[:end]), text[end:]) if self.is_done else ("", text)

    def _may_be_literal(self, first: str) -> bool:
        if self._types is None:
            return first in _BRACKETS or first in "".join(_SCALAR_STARTS.values())
        return any(first in _SCALAR_STARTS.get(name, "") for name in self._types)

    def _decided(self, whole: str) -> str:
        patterns = SCALAR_PATTERNS.items()
        allowed = (each for name, each in patterns if self._types is None or name in self._types)
        if whole[:1] in _BRACKETS or any(re.fullmatch(pattern, whole) for pattern in allowed):
            converted, rest = LiteralReader().read(whole + " ")
            if not rest.strip() and _is_json(converted):
                return converted
        return f'"{escaped(whole)}"'


def _is_json(text: str) -> bool:
    try:
        json.dumps(json.loads(text), allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, RecursionError):
        return False
    return True

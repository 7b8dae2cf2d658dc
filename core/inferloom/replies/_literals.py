"""Turns a value in JSON, in Python's notation or with bare keys into JSON, as its text comes."""

import json
import re

import attrs

from inferloom.replies._layouts import find_end

_WORD = re.compile(r"[\w.+-]+")
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_PLAIN_RUNS = {quote: re.compile(rf"[^\\{quote}]+") for quote in "'\""}
_ESCAPE = re.compile(
    r"\\(?:u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|U00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4}|.)", re.S
)
_PARTIAL_ESCAPE = re.compile(r"\\(?:u[0-9a-fA-F]{0,3}|x[0-9a-fA-F]?|U[0-9a-fA-F]{0,7})?")


def escaped(text: str) -> str:
    """The text as it stands between JSON's quotes."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


@attrs.define(kw_only=True)
class LiteralReader:
    """Reads one value, and passes valid JSON on unchanged. Its state is safe to `copy.copy`."""

    quotes: tuple[str, str] | None = None
    """Those of strings without escapes, in which case keys may be bare."""

    followers: str = ""
    """If given, the value's own closing quote counts only before one of these characters.

    Some templates write a string between quotes without escaping the quotes within it.
    """

    is_done: bool = False
    _open_brackets: str = ""
    _closing_quote: str = ""
    _expects_key: bool = False

    def read(self, text: str) -> tuple[str, str]:
        """Return the JSON for as much of the text as is certain, and the rest of the text."""
        pieces = []
        while text and not self.is_done:
            piece, used = (self._in_string if self._closing_quote else self._outside)(text)
            if not used:
                break
            pieces.append(piece)
            text = text[used:]
        return "".join(pieces), text

    def _outside(self, text: str) -> tuple[str, int]:
        first = text[0]
        if first in " \t\r\n":
            return first if self._open_brackets else "", 1
        for opening, closing in [self.quotes] if self.quotes else [("'", "'"), ('"', '"')]:
            if text.startswith(opening):
                self._closing_quote, self._expects_key = closing, False
                return '"', len(opening)
            if opening.startswith(text):
                return "", 0
        if self._expects_key and self.quotes and first != "}":
            key, colon, _ = text.partition(":")
            self._expects_key = not colon
            return (f'"{escaped(key.rstrip())}"', len(key)) if colon and key else ("", 0)
        if word := _WORD.match(text):
            if word.end() == len(text):
                return "", 0
            self.is_done = not self._open_brackets
            return _CONSTANTS.get(word[0], word[0]), word.end()
        if first in "[{":
            self._open_brackets += first
        elif first in "]}":
            self._open_brackets = self._open_brackets[:-1]
        self._expects_key = first in "{," and self._open_brackets.endswith("{")
        self.is_done = not self._open_brackets
        return first, 1

    def _in_string(self, text: str) -> tuple[str, int]:
        quote = self._closing_quote
        if self.quotes:
            if end := find_end(text, quote)[0]:
                return escaped(text[:end]), end
        elif run := _PLAIN_RUNS[quote].match(text):
            return escaped(run[0]), run.end()
        elif text[0] == "\\":
            found = None if _PARTIAL_ESCAPE.fullmatch(text) else _ESCAPE.match(text)
            return (_json_escape(found[0]), found.end()) if found else ("", 0)
        elif self.followers and not self._open_brackets:
            if len(text) == 1:
                return "", 0
            if text[1] not in self.followers:
                return escaped(quote), 1
        if not text.startswith(quote):
            return "", 0
        self._closing_quote, self.is_done = "", not self._open_brackets
        return '"', len(quote)


def _json_escape(escape: str) -> str:
    letter, digits = escape[1], escape[2:]
    if letter in '"\\/bfnrt' or (digits and letter == "u"):
        return escape
    if digits:
        return escaped(chr(int(digits, 16)))
    return letter if letter == "'" else escaped(escape)  # as in Python, the backslash stays

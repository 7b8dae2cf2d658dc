"""Parses GBNF, llama.cpp's notation for grammars."""

import json
import re

from inferloom.errors import suggest
from inferloom.tokenizer import Tokenizer
from inferloom_grammar import _ranges
from inferloom_grammar._expressions import (
    Expr,
    Op,
    Rule,
    characters,
    either,
    repeat,
    sequence,
    text,
    tokens,
)
from inferloom_grammar._limits import MAX_NESTING, GrammarError
from inferloom_grammar._scanner import Scanner
from inferloom_grammar._schema import parse_schema

MAX_TOKEN_ITEMS = 1024

_NAME = re.compile(r"[a-zA-Z0-9-]+")
_SPACE = re.compile(r"(?:[ \t]+|#[^\r\n]*)*+")
_SPACE_OR_LINES = re.compile(r"(?:[ \t\r\n]+|#[^\r\n]*)*+")
_BRACES = re.compile(r"\{\s*([0-9]+)\s*(?:(,)\s*([0-9]*)\s*)?\}")
_STRAY_IN_BRACES = re.compile(r"\{[0-9,\s]*+(?=[^\x00-\x7f])")
_TOKEN_IDS = re.compile(r"<\[((?:[0-9]{1,10}(?:-[0-9]{1,10})?(?:,(?!\])|(?=\])))+)\]>")
_TOKEN_TEXT = re.compile(r"<[^>]*>")
_PLAIN_TEXT = re.compile(r'[^"\\]+')
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", **{sign: sign for sign in '\\"[]-'}}


def parse_gbnf(source: str, tokenizer: Tokenizer | None) -> Expr:
    """Token items need the tokenizer."""
    return _Parser(source, tokenizer).grammar()


class _Parser(Scanner):
    def __init__(self, source: str, tokenizer: Tokenizer | None):
        super().__init__(source, "grammar")
        self.tokenizer = tokenizer
        self.rules: dict[str, Rule] = {}
        self.first_uses: dict[str, int] = {}
        self.defined: set[str] = set()
        self.token_items: dict[str, Expr] = {}

    def grammar(self) -> Expr:
        self.take("\ufeff")
        while self.match(_SPACE_OR_LINES) and self.peek():
            self.definition()
        for name, at in self.first_uses.items():
            if name not in self.defined:
                hint = suggest(name, self.defined).removesuffix("?").replace(" Did", "; did")
                raise self.error(f"no rule is named {name!r}{hint}", at)
        if "root" not in self.defined:
            raise GrammarError("The grammar has no rule named 'root'. Add one: root ::= ...")
        return self.rules["root"]

    def skip_space(self) -> None:
        self.match(_SPACE_OR_LINES if self.depth else _SPACE)

    def rule(self, name: re.Match[str]) -> Rule:
        if self.peek() == "_":
            raise self.error("names cannot hold '_'; use '-'")
        if name[0] not in self.rules:
            self.rules[name[0]] = Rule(may_inline=True)
            self.first_uses[name[0]] = name.start()
        return self.rules[name[0]]

    def definition(self) -> None:
        name = self.match(_NAME)
        if not name:
            hint = "; move it to the end of the line before" if self.peek() == "|" else ""
            raise self.error(f"expected the name of a rule but found {self.found()}{hint}")
        rule = self.rule(name)
        self.defined.add(name[0])
        self.skip_space()
        if not self.take("::="):
            raise self.error(f"expected '::=' after {name[0]!r} but found {self.found()}")
        self.match(_SPACE_OR_LINES)
        rule.define(_as_loop(rule, self.alternatives()))
        if self.peek() not in ("", "\r", "\n"):
            raise self.error(f"unexpected {self.found()}")

    def alternatives(self) -> Expr:
        found = [self.sequence()]
        while self.take("|"):
            self.match(_SPACE_OR_LINES)
            found.append(self.sequence())
        return either(*found)

    def sequence(self) -> Expr:
        items = []
        while item := self.item():
            items.append(self.repeated(item))
        if self.peek() in ("*", "+", "?", "{"):
            raise self.error(f"{self.peek()!r} has nothing before it to repeat")
        return sequence(*items)

    def repeated(self, item: Expr) -> Expr:
        for _ in range(MAX_NESTING):
            self.skip_space()
            bounds = self.bounds(_BRACES)
            if bounds:
                item = repeat(item, *bounds)
            elif self.peek() == "{":
                stray = _STRAY_IN_BRACES.match(self.source, self.at)
                if stray:
                    self.at = stray.end()
                    raise self.error(f"unexpected {self.found()}")
                raise self.error("a repetition is written {m}, {m,} or {m,n}")
            else:
                return item
        raise self.error(f"repetitions nest deeper than the limit of {MAX_NESTING}")

    def item(self) -> Expr | None:
        start = self.at
        if name := self.match(_NAME):
            return self.rule(name)
        if self.take('"'):
            return self.literal(start)
        if self.take("["):
            return self.character_class(start)
        if self.take("."):
            return characters(_ranges.ANY)
        if self.take("("):
            with self.group(start):
                self.skip_space()
                return self.alternatives()
        if self.take("%json"):
            return self.schema(start)
        return self.token_item() if self.peek() in ("<", "!") else None

    def character(self, opened: int) -> str:
        character = self.take_enclosed(opened)
        if character != "\\":
            return character
        letter = self.take_enclosed(opened)
        if letter in _ESCAPES:
            return _ESCAPES[letter]
        code = self.hex_escape(letter)
        if code is None:
            raise self.error(f"there is no escape of {letter!r}", self.at - 2)
        return chr(code)

    def literal(self, opened: int) -> Expr:
        parts = []
        while not self.take('"'):
            plain = self.match(_PLAIN_TEXT)
            parts.append(plain[0] if plain else self.character(opened))
        literal = "".join(parts)
        if re.search("[\ud800-\udfff]", literal):
            raise self.error("a surrogate is no character; write \\U and 8 hex digits", opened)
        return text(literal)

    def character_class(self, opened: int) -> Expr:
        negated = self.take("^")
        found = []
        while not self.take("]"):
            low = high = self.character(opened)
            if not self.source.startswith("-]", self.at) and self.take("-"):
                high = self.character(opened)
            if low <= high:  # as in llama.cpp, a range that runs backwards holds nothing
                found.append((ord(low), ord(high)))
        ranges = _ranges.union(found)
        return characters(_ranges.complement(ranges) if negated else ranges)

    def schema(self, start: int) -> Expr:
        self.skip_space()
        try:
            schema, self.at = json.JSONDecoder().raw_decode(self.source, self.at)
        except json.JSONDecodeError as error:
            self.at = error.pos
            stray = "" if self.peek().isascii() else f" but found {self.found()}"
            raise self.error(f"%json needs valid JSON ({error.msg}){stray}") from None
        except (ValueError, RecursionError):
            raise self.error("this JSON is too deep or has too long a number", start) from None
        try:
            return parse_schema(schema)
        except GrammarError as error:
            raise self.error(str(error).removesuffix("."), start) from None

    def token_item(self) -> Expr:
        start = self.at
        negated = self.take("!")
        listed = self.match(_TOKEN_IDS)
        if not listed and (self.source.startswith("<[", self.at) or not self.match(_TOKEN_TEXT)):
            raise self.error("a token is written <text>, <[5]> or <[5,10-20]>", start)
        item_text = self.source[start : self.at]
        if item_text not in self.token_items:
            if len(self.token_items) == MAX_TOKEN_ITEMS:
                raise self.error(f"the limit is {MAX_TOKEN_ITEMS:,} different token items", start)
            ids = self.token_ids(listed[1] if listed else None, item_text.lstrip("!"), start)
            self.token_items[item_text] = tokens(ids, negated=negated)
        return self.token_items[item_text]

    def token_ids(self, listed: str | None, item_text: str, start: int) -> _ranges.Ranges:
        if self.tokenizer is None:
            raise self.error("a token item can be checked only with a model's tokenizer", start)
        if listed is None:
            ids = self.tokenizer.encode(item_text, add_special=False, parse_special=True)
            if len(ids) == 2 and self.tokenizer.token_bytes(ids[0]) == b" ":
                del ids[0]  # the space that the tokenizer puts before a text
            if len(ids) != 1:
                raise self.error(f"{item_text!r:.60} is not one token of this vocabulary", start)
            return ((ids[0], ids[0]),)
        ends = [part.split("-") for part in listed.split(",")]
        ranges = [(int(pair[0]), int(pair[-1])) for pair in ends]
        if not all(low <= high < len(self.tokenizer) for low, high in ranges):
            last = len(self.tokenizer) - 1
            raise self.error(f"token ids must run upwards and be at most {last}", start)
        return _ranges.union(ranges)


def _as_loop(rule: Rule, body: Expr) -> Expr:
    """Write `a ::= x a | y` as `x* y` and `a ::= a x | y` as `y x*`, which need no parser."""
    before, middle, after = [], [], []
    for part in body.parts if body.op == Op.EITHER else (body,):
        if part.op == Op.SEQUENCE and part.parts[-1] is rule:
            before.append(sequence(*part.parts[:-1]))
        elif part.op == Op.SEQUENCE and part.parts[0] is rule:
            after.append(sequence(*part.parts[1:]))
        else:
            middle.append(part)
    return sequence(repeat(either(*before)), either(*middle), repeat(either(*after)))

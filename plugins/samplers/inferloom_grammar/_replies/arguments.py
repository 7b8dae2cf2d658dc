"""The expression for one tool's arguments, in a format's own way of writing them."""

import functools
import json
import logging
from collections.abc import Mapping
from typing import Any

import attrs

from inferloom.replies import GAP, SCALAR_PATTERNS, ReplyFormat, Tool, layout_parts
from inferloom_grammar._automaton import Recognizer
from inferloom_grammar._expressions import (
    EMPTY,
    NOTHING,
    Expr,
    any_of,
    characters,
    either,
    sequence,
    text,
    without,
)
from inferloom_grammar._limits import GrammarError, check_time
from inferloom_grammar._regex import parse_regex
from inferloom_grammar._replies.notations import carelessly_quoted, notation_of, unescaped
from inferloom_grammar._replies.spelling import ANY_TEXT, Spelling, text_without
from inferloom_grammar._schema.document import UnsupportedSchema
from inferloom_grammar._schema.notation import Members, Quoting
from inferloom_grammar._schema.objects import ObjectWriter
from inferloom_grammar._schema.shapes import Constants, Object, Shape, String, Term
from inferloom_grammar._schema.strings import string_content
from inferloom_grammar._schema.writer import Writer, write_schema

MAX_UNENFORCED_KEYWORDS = 64

_PLAIN_KEY = parse_regex("[A-Za-z0-9_.-]+")
_LOOKS = {name: parse_regex(pattern) for name, pattern in SCALAR_PATTERNS.items()} | {
    "array": sequence(text("["), ANY_TEXT),
    "object": sequence(text("{"), ANY_TEXT),
}
"""The raw texts that the parser takes for each type other than a string."""

_log = logging.getLogger("inferloom.grammar")


class ArgumentWriter:
    def __init__(self, form: ReplyFormat, spelling: Spelling):
        self._form, self._spelling = form, spelling
        self._notation = notation_of(form, spelling)
        self._head, _, self._ending = (form.argument or "").partition("$VALUE")
        self._raw_quotings: dict[frozenset[str] | None, list[Quoting]] = {}

    def arguments(self, tool: Tool) -> Expr:
        """Unless the tool is strict, whatever cannot be enforced is left out of its schema."""
        schema = _closed(json.loads(json.dumps(tool.parameters)))
        for _ in range(MAX_UNENFORCED_KEYWORDS):
            try:
                return self._enforced(schema, tool)
            except GrammarError as error:
                check_time()
                if tool.strict:
                    raise GrammarError(f"In the strict tool {tool.name!r}: {error}") from None
                if not (isinstance(error, UnsupportedSchema) and _drop_keyword(error)):
                    _warn(tool.name, f"its schema is not enforced. {error}")
                    break
                _warn(tool.name, f"{error.problem}. So that keyword is not enforced.")
        else:
            _warn(tool.name, "its schema is not enforced, since too many keywords cannot be.")
        return self._enforced({"type": "object"}, tool)

    def _enforced(self, schema: Any, tool: Tool) -> Expr:
        expr = write_schema(schema, self._notation, functools.partial(self._root, tool))
        if Recognizer(expr).matches_nothing():
            raise GrammarError("No arguments that this model can write satisfy it.")
        return expr

    def _root(self, tool: Tool, writer: Writer) -> Expr:
        shapes = writer.reader.shapes((writer.document.root,))
        objects = [shape for shape in shapes if isinstance(shape, Object)]
        if self._form.argument is None:
            return writer.one_of(tuple(objects))
        value = functools.partial(self._value, tool, writer)
        return any_of(
            map(ObjectWriter(value, writer.reader, self._list(tool), True).write, objects)
        )

    def _list(self, tool: Tool) -> Members:
        """The layout of arguments that are written one by one."""
        spelling, separator = self._spelling, self._form.argument_separator
        before_key, _, after_key = self._head.partition("$KEY")
        properties = tool.parameters.get("properties")
        declared = properties if isinstance(properties, Mapping) else ()
        key = Quoting(
            opening=spelling.layout(before_key),
            character=characters,
            allowed=either(_PLAIN_KEY, *(text(each) for each in declared if not _is_plain(each))),
        )
        exact = after_key[len(after_key.rstrip()) :]
        return Members(
            keys=(key,),
            opening=EMPTY,
            closing=EMPTY,
            before_value=sequence(spelling.layout(after_key.rstrip()), text(exact)),
            after_value=spelling.exactly(self._ending),
            separator=spelling.layout(separator),
            sign=separator.strip(),
        )

    def _value(self, tool: Tool, writer: Writer, term: Term, key: str | None) -> Expr:
        shapes = writer.reader.shapes(term)
        if self._form.values == "raw":
            return self._raw_value(writer, shapes, tool.types_of(key))
        is_free_text = self._form.values == "python" and any(map(_is_any_string, shapes))
        careless = carelessly_quoted(self._followers) if is_free_text else NOTHING
        return either(careless, writer.one_of(tuple(shapes)))

    @property
    def _followers(self) -> str:
        """The characters that can come right after a value."""
        tails = [layout_parts(each.partition("$ARGUMENTS")[2]) for each in self._form.calls]
        firsts = [next(part for part in tail if part != GAP)[0] for tail in tails]
        return self._ending[:1] or self._form.argument_separator[:1] + "".join(firsts)

    def _raw_value(self, writer: Writer, shapes: list[Shape], types: frozenset[str] | None) -> Expr:
        quotings = self._quotings_among(types)
        if types is None:  # whatever the parser makes of it is right
            return any_of(each.any_string for each in quotings)
        strings: list[Expr] = []
        others: list[Shape] = []
        for shape in shapes:
            if isinstance(shape, String):
                strings += [each.around(string_content(shape, each)) for each in quotings]
            elif isinstance(shape, Constants):
                texts = [value for value in shape.certain() if isinstance(value, str)]
                strings += [each.quoted(value) for value in texts for each in quotings]
                others.append(Constants.of(v for v in shape.certain() if not isinstance(v, str)))
            else:
                others.append(shape)
        return either(*strings, writer.one_of(tuple(others)))

    def _quotings_among(self, types: frozenset[str] | None) -> list[Quoting]:
        """The ways to write a string that is not taken for a value of one of the other types."""
        if types not in self._raw_quotings:
            quotes = self._form.quotes
            taken = [_LOOKS[name] for name in sorted(types or ()) if name in _LOOKS]
            taken += [sequence(text(quotes[0]), ANY_TEXT)] if quotes else []
            plain = Quoting(
                character=characters, allowed=without(text_without(self._ending), any_of(taken))
            )
            found = [plain, unescaped(quotes, self._spelling)] if quotes else [plain]
            self._raw_quotings[types] = found if types is None or "string" in types else []
        return self._raw_quotings[types]


def _is_plain(key: str) -> bool:
    return key.isascii() and key.replace("_", "a").isalnum()


def _is_any_string(shape: Shape) -> bool:
    return isinstance(shape, String) and attrs.astuple(shape, recurse=False) == attrs.astuple(
        String()
    )


def _closed(parameters: dict[str, Any]) -> dict[str, Any]:
    """JSON Schema allows any further key, but a function takes only the arguments that it names."""
    schema = {"type": "object"} | parameters
    properties, required = schema.get("properties"), schema.get("required", [])
    names_all = (
        isinstance(properties, dict)
        and isinstance(required, list)
        and all(isinstance(name, str) and name in properties for name in required)
        and schema.keys().isdisjoint({"allOf", "anyOf", "oneOf", "$ref"})
    )
    return {"additionalProperties": False} | schema if names_all else schema


def _drop_keyword(error: UnsupportedSchema) -> bool:
    keyword = error.keyword
    if keyword is None or keyword.name not in keyword.node.schema:
        return False
    del keyword.node.schema[keyword.name]
    return True


@functools.lru_cache(maxsize=1024)  # once, however many sets of tools this one is part of
def _warn(name: str, problem: str) -> None:
    _log.warning("In the tool %.80r, %s", name, problem)

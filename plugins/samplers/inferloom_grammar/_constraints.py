"""The four ways to give a constraint, each reduced to text that can key a cache."""

import itertools
import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import attrs

from inferloom.errors import InferloomError
from inferloom.replies import pydantic_schema
from inferloom.tokenizer import Tokenizer
from inferloom_grammar._expressions import Expr, any_of, text
from inferloom_grammar._gbnf import parse_gbnf
from inferloom_grammar._limits import (
    MAX_CHOICES,
    MAX_SOURCE_CHARACTERS,
    GrammarError,
    check_size,
    check_time,
    compiling,
)
from inferloom_grammar._regex import parse_regex
from inferloom_grammar._schema import parse_schema

KINDS = {"grammar": "grammar", "regex": "regex", "json_schema": "schema", "choices": "choices"}
"""The options, and what messages call each."""

_PIECES_BETWEEN_CHECKS = 256


@attrs.frozen
class Constraint:
    kind: str
    text: str

    load: Callable[[str], Any] | None = attrs.field(default=None, eq=False)
    """Turns the finished text into `Completion.parsed`."""

    def expression(self, tokenizer: Tokenizer | None) -> Expr:
        if self.kind == "grammar":
            return parse_gbnf(self.text, tokenizer)
        if self.kind == "regex":
            return parse_regex(self.text)
        if self.kind == "choices":
            return any_of(map(text, json.loads(self.text)))
        try:
            schema = json.loads(self.text)
        except RecursionError:
            raise GrammarError("The schema nests too deeply to be read.") from None
        except ValueError as error:
            raise GrammarError(f"The schema is not valid JSON: {error}.") from None
        return parse_schema(schema)

    def parse(self, finished: str) -> Any:
        assert self.load
        try:
            return self.load(finished)
        except (ValueError, RecursionError) as error:  # Pydantic's errors are ValueErrors
            raise InferloomError(f"The finished text could not be loaded: {error}") from error


def constraint_of(options: Mapping[str, Any]) -> Constraint | None:
    given = [kind for kind in KINDS if options.get(kind) is not None]
    if len(given) > 1:
        raise GrammarError(f"Give only one of {' and '.join(given)}.")
    if not given:
        return None
    kind, value = given[0], options[given[0]]
    if kind == "json_schema":
        constraint = _schema_constraint(value)
    elif kind == "choices":
        constraint = Constraint(kind, json.dumps(_choices(value), ensure_ascii=False))
    elif isinstance(value, str):
        constraint = Constraint(kind, value)
    else:
        raise GrammarError(f"{kind}= takes a string, not {type(value).__name__}.")
    check_size(constraint.text, KINDS[kind])
    return constraint


def _choices(value: Any) -> list[str]:
    is_list = isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)
    choices = list(itertools.islice(value, MAX_CHOICES + 1)) if is_list else []
    if len(choices) > MAX_CHOICES:
        raise GrammarError(f"There are more choices than the limit of {MAX_CHOICES:,}.")
    if not choices or not all(isinstance(choice, str) for choice in choices):
        raise GrammarError("choices= takes a list of one or more strings.")
    return choices


def _schema_constraint(value: Any) -> Constraint:
    if isinstance(value, str):
        return Constraint("json_schema", value, json.loads)
    is_model = hasattr(value, "model_json_schema") and isinstance(value, type)
    if is_model or hasattr(value, "validate_json"):  # the second is a TypeAdapter
        validate = value.model_validate_json if is_model else value.validate_json
        return Constraint("json_schema", _dumped(pydantic_schema(value)), validate)
    if not isinstance(value, dict | bool):
        raise GrammarError(
            f"json_schema= takes a dict, JSON text or a Pydantic class, not {type(value).__name__}."
        )
    return Constraint("json_schema", _dumped(value), json.loads)


def _dumped(schema: Any) -> str:
    """Dump as JSON, but stop at the size limit: shared parts can make the text exponential."""
    pieces, size = [], 0
    try:
        with compiling():
            for piece in json.JSONEncoder(ensure_ascii=False).iterencode(schema):
                pieces.append(piece)
                size += len(piece)
                if size > MAX_SOURCE_CHARACTERS:
                    break
                if not len(pieces) % _PIECES_BETWEEN_CHECKS:
                    check_time()
    except RecursionError:
        raise GrammarError("The schema nests too deeply to be read.") from None
    except (TypeError, ValueError) as error:
        raise GrammarError(f"The schema is not plain JSON: {error}.") from None
    return "".join(pieces)

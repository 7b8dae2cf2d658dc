"""A tool that a model may call, and the types that its arguments can have."""

import functools
import json
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import attrs

Types: TypeAlias = frozenset[str] | None

SCALAR_PATTERNS = {
    "null": "null|None",
    "boolean": "true|false|True|False",
    "integer": "-?(?:0|[1-9][0-9]*)",
    "number": r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]{1,3})?",
}
"""A raw value that matches one of these is no string, if its argument may be of that type."""

_ALL = frozenset({*SCALAR_PATTERNS, "string", "array", "object"})
_NAMES = {bool: "boolean", str: "string", list: "array", dict: "object", int: "integer"}
_NUMBERS = frozenset({"number", "integer"})
_ANNOTATIONS = frozenset({"title", "description", "default", "examples", "deprecated", "$comment"})
_PLAIN_OBJECT = _ANNOTATIONS | {
    *("type", "properties", "required", "additionalProperties", "$defs", "definitions", "$schema")
}
_MAX_DEPTH = 32


@attrs.frozen(kw_only=True, slots=False, eq=False)
class Tool:
    name: str
    description: str

    parameters: Mapping[str, Any]
    """The JSON Schema of its arguments."""

    strict: bool = False
    """Whether a keyword that cannot be enforced is an error."""

    def types_of(self, key: str | None) -> frozenset[str] | None:
        """At least the JSON types that an argument may have; None if any value will do.

        A key of None stands for those that the schema does not name.
        """
        return self._types.of_member(self.parameters, key)

    @functools.cached_property
    def _types(self) -> "_TypeReader":
        return _TypeReader(self.parameters)

    @functools.cached_property
    def _identity(self) -> str:
        return json.dumps([self.name, self.parameters, self.strict])

    def __eq__(self, other: object) -> bool:
        """Tools are equal if they take the same calls, so that a grammar can be found again."""
        return isinstance(other, Tool) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)


class _TypeReader:
    """Follows `$ref` and the combinators. Whatever it cannot read counts as allowing any type."""

    def __init__(self, root: Mapping[str, Any]):
        self._root = root
        self._known: dict[tuple[int, object], Types] = {}

    def of_member(self, schema: Any, key: str | None) -> Types:
        return self._read(schema, (key,), 0)

    def _read(self, schema: Any, path: tuple[str | None, ...], depth: int) -> Types:
        if not isinstance(schema, Mapping) or depth > _MAX_DEPTH:
            return None if schema is True else frozenset() if schema is False else _ALL
        if (place := (id(schema), path)) not in self._known:
            limits = [each for each in self._limits(schema, path, depth + 1) if each is not None]
            self._known[place] = _ALL.intersection(*limits) if limits else None
        return self._known[place]

    def _limits(
        self, schema: Mapping[str, Any], path: tuple[str | None, ...], depth: int
    ) -> Iterator[Types]:
        if not schema.keys() <= (_PLAIN_OBJECT if path else _ANNOTATIONS):
            yield _ALL
        if "$ref" in schema:  # in older drafts it stands for the whole schema
            yield self._read(self._target(schema["$ref"]), path, depth)
            return
        yield self._read(_member(schema, path[0]), (), depth) if path else _own_types(schema)
        for name in ("allOf", "anyOf", "oneOf"):
            if isinstance(listed := schema.get(name), list):
                found = [self._read(each, path, depth) for each in listed]
                if name == "allOf":
                    yield from found
                else:
                    yield frozenset().union(*(_ALL if each is None else each for each in found))

    def _target(self, reference: Any) -> Any:
        start, *steps = str(reference).split("/")
        found: Any = self._root if start == "#" else None
        for step in steps:
            found = found.get(step) if isinstance(found, Mapping) else None
        return found


def _member(schema: Mapping[str, Any], key: str | None) -> Any:
    properties = schema.get("properties")
    if isinstance(properties, Mapping) and key in properties:
        return properties[key]
    return True if "patternProperties" in schema else schema.get("additionalProperties", True)


def _own_types(schema: Mapping[str, Any]) -> Types:
    if isinstance(values := [schema["const"]] if "const" in schema else schema.get("enum"), list):
        names = ["null" if each is None else _NAMES.get(type(each), "number") for each in values]
    else:
        given = schema.get("type")
        names = list(map(str, given if isinstance(given, list) else [given]))
    if not _ALL.issuperset(names):
        return None
    return frozenset(names) | (_NUMBERS if "number" in names else frozenset())

"""The subschemas of a schema, with their paths and the references between them."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple
from urllib.parse import unquote, urljoin

from inferloom_grammar._limits import GrammarError, check_time

_OLD_DRAFT = re.compile(r"draft(?:-0|/(?=2019))(\d{1,4})")
_INDEX = re.compile(r"0|[1-9][0-9]{0,8}")
_DATA_KEYWORDS = frozenset({"enum", "const", "default", "examples"})
_MAPS = frozenset({"properties", "patternProperties", "definitions", "$defs", "dependentSchemas"})
_ROOT_URI = "file:///schema"  # only a base for relative ids; nothing is ever opened


class UnsupportedSchema(GrammarError):
    """A keyword is malformed or cannot be enforced."""


class Place:
    """A subschema. Each exists once, so places are compared by identity."""

    __slots__ = ("parent", "resource", "schema", "steps", "uri")

    def __init__(self, schema: Any, parent: "Place | None", steps: tuple[str | int, ...]):
        self.schema = schema
        self.parent = parent
        self.steps = steps
        self.resource: Place = parent.resource if parent else self
        """The nearest schema with an id of its own, where `#` points."""
        self.uri: str = parent.uri if parent else _ROOT_URI

    @property
    def path(self) -> str:
        steps: list[str | int] = []
        place: Place | None = self
        while place:
            steps[:0], place = place.steps, place.parent
        return "/".join(["#", *(str(step).replace("~", "~0").replace("/", "~1") for step in steps)])


class Keyword(NamedTuple):
    """What an error blames."""

    place: Place
    name: str

    def _error(self, problem: str) -> UnsupportedSchema:
        path = repr(self.place.path[-300:])[1:-1]
        return UnsupportedSchema(f"{self.name!r} at {path} {problem}.")

    def malformed(self, expectation: str) -> UnsupportedSchema:
        return self._error(f"must be {expectation}")

    def refusal(self, reason: str) -> UnsupportedSchema:
        advice = "Remove it and check the finished output instead"
        return self._error(f"cannot be enforced while generating: {reason}. {advice}")


class Document:
    def __init__(self, schema: Any):
        if not isinstance(schema, dict | bool):
            raise UnsupportedSchema("A JSON Schema must be an object, true or false.")
        self.root = Place(schema, None, ())
        dialect = schema.get("$schema") if isinstance(schema, dict) else None
        old = _OLD_DRAFT.search(dialect) if isinstance(dialect, str) else None
        self.draft = int(old[1]) if old else 2020
        if self.draft < 4:
            raise Keyword(self.root, "$schema").malformed("draft 4 or later")
        self._places = {id(schema): self.root}
        self._named: dict[str, Place] | None = None
        self._identify(self.root)

    def child(self, parent: Place, *steps: str | int) -> Place:
        check_time()
        schema = parent.schema
        for step in steps:
            schema = schema[step]
        if isinstance(schema, bool):
            return Place(schema, parent, steps)
        if not isinstance(schema, dict):
            raise Keyword(parent, str(steps[0])).malformed("made of schemas: objects or booleans")
        if id(schema) not in self._places:
            self._places[id(schema)] = place = Place(schema, parent, steps)
            self._identify(place)
        return self._places[id(schema)]

    def ignores_siblings(self, place: Place) -> bool:
        """Up to draft 7, a `$ref` stands for its whole schema."""
        return self.draft <= 7 and "$ref" in place.schema

    def _id_of(self, place: Place) -> str:
        if isinstance(place.schema, bool) or (place.parent and self.ignores_siblings(place)):
            return ""
        found = place.schema.get("id" if self.draft == 4 else "$id")
        return found if isinstance(found, str) else ""

    def _identify(self, place: Place) -> None:
        address = self._id_of(place).partition("#")[0]
        if address:
            place.uri, place.resource = _joined(place.uri, address), place

    def target(self, place: Place) -> Place:
        """Follow a `$ref` within this document."""
        keyword, reference = Keyword(place, "$ref"), place.schema["$ref"]
        if not isinstance(reference, str):
            raise keyword.malformed("a string")
        address, _, fragment = reference.partition("#")
        uri = _joined(place.uri, address) if address else place.uri
        resource = self._names().get(uri) if address else place.resource
        if resource is None:
            raise keyword.malformed(
                f"part of this schema, since nothing is fetched; copy {reference!r:.120} into $defs"
            )
        fragment = unquote(fragment)
        if fragment and not fragment.startswith("/"):
            found = self._names().get(f"{uri}#{fragment}")
        else:
            found = self._pointed_at(resource, fragment)
            if found is None and not address:  # many schemas put ids where they mean only labels
                found = self._pointed_at(self.root, fragment)
        if found is None:
            raise keyword.malformed(f"the place of a schema, but {reference!r:.120} is none")
        return found

    def _pointed_at(self, place: Place, pointer: str) -> Place | None:
        value = place.schema
        steps: list[str | int] = []
        for part in pointer.split("/")[1:]:
            key = part.replace("~1", "/").replace("~0", "~")
            if isinstance(value, dict) and key in value:
                steps.append(key)
            elif isinstance(value, list) and _INDEX.fullmatch(key) and int(key) < len(value):
                steps.append(int(key))
            else:
                return None
            value = value[steps[-1]]
            if isinstance(value, dict | bool):
                place, steps = self.child(place, *steps), []
        return None if steps else place

    def _names(self) -> dict[str, Place]:
        """The places that have an id or an anchor, by URI."""
        if self._named is None:
            self._named = {self.root.uri: self.root}
            pending = [self.root]
            while pending:
                place = pending.pop()
                self._named.setdefault(place.uri, place.resource)
                anchors = [place.schema.get(name) for name in ("$anchor", "$dynamicAnchor")]
                for anchor in (self._id_of(place).partition("#")[2], *anchors):
                    if anchor and isinstance(anchor, str):
                        self._named.setdefault(f"{place.uri}#{anchor}", place)
                pending += self._inner_places(place)
        return self._named

    def _inner_places(self, place: Place) -> Iterator[Place]:
        for name, value in place.schema.items():
            if name in _DATA_KEYWORDS:
                continue
            if isinstance(value, list) or (name in _MAPS and isinstance(value, dict)):
                keys = range(len(value)) if isinstance(value, list) else value
                yield from (self.child(place, name, k) for k in keys if isinstance(value[k], dict))
            elif isinstance(value, dict):
                yield self.child(place, name)


def _joined(base: str, address: str) -> str:
    try:
        return urljoin(base, address)
    except ValueError:
        return address

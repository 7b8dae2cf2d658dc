"""The subschemas of a schema, with their paths and the references between them.

The `referencing` library (0.37) cannot replace this. It returns a target without its path, which
errors have to name. It also follows one draft strictly, where real schemas mix them: it misses an
`$id` under draft 7's `$defs`.
"""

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

    keyword: "Keyword | None" = None
    problem = ""


class SchemaNode:
    """A subschema. Each exists once, so nodes are compared by identity."""

    __slots__ = ("parent", "resource", "schema", "segments", "uri")

    def __init__(self, schema: Any, parent: "SchemaNode | None", segments: tuple[str | int, ...]):
        self.schema = schema
        self.parent = parent
        self.segments = segments
        """The keys and indices that lead here from the parent."""
        self.resource: SchemaNode = parent.resource if parent else self
        """The nearest schema with an id of its own, where `#` points."""
        self.uri: str = parent.uri if parent else _ROOT_URI

    @property
    def path(self) -> str:
        segments: list[str | int] = []
        node: SchemaNode | None = self
        while node:
            segments = [*node.segments, *segments]
            node = node.parent
        return "/".join(
            ["#", *(str(segment).replace("~", "~0").replace("/", "~1") for segment in segments)]
        )


class Keyword(NamedTuple):
    """A keyword of one subschema, for an error to name."""

    node: SchemaNode
    name: str

    def _error(self, problem: str, advice: str = "") -> UnsupportedSchema:
        path = repr(self.node.path[-300:])[1:-1]
        error = UnsupportedSchema(f"{self.name!r} at {path} {problem}.{advice}")
        error.keyword, error.problem = self, f"{self.name!r} at {path} {problem}"
        return error

    def malformed(self, expectation: str) -> UnsupportedSchema:
        return self._error(f"must be {expectation}")

    def refusal(self, reason: str) -> UnsupportedSchema:
        advice = " Remove it and check the finished output instead."
        return self._error(f"cannot be enforced while generating: {reason}", advice)


class Document:
    def __init__(self, schema: Any):
        if not isinstance(schema, dict | bool):
            raise UnsupportedSchema("A JSON Schema must be an object, true or false.")
        self.root = SchemaNode(schema, None, ())
        dialect = schema.get("$schema") if isinstance(schema, dict) else None
        old = _OLD_DRAFT.search(dialect) if isinstance(dialect, str) else None
        self.draft = int(old[1]) if old else 2020
        if self.draft < 4:
            raise Keyword(self.root, "$schema").malformed("draft 4 or later")
        self._nodes = {id(schema): self.root}
        self._named: dict[str, SchemaNode] | None = None
        self._apply_id(self.root)

    def child(self, parent: SchemaNode, *segments: str | int) -> SchemaNode:
        check_time()
        schema = parent.schema
        for segment in segments:
            schema = schema[segment]
        if isinstance(schema, bool):
            return SchemaNode(schema, parent, segments)
        if not isinstance(schema, dict):
            raise Keyword(parent, str(segments[0])).malformed(
                "made of schemas: objects or booleans"
            )
        if id(schema) not in self._nodes:
            self._nodes[id(schema)] = node = SchemaNode(schema, parent, segments)
            self._apply_id(node)
        return self._nodes[id(schema)]

    def ignores_siblings(self, node: SchemaNode) -> bool:
        """Up to draft 7, a `$ref` stands for its whole schema."""
        return self.draft <= 7 and "$ref" in node.schema

    def _id_of(self, node: SchemaNode) -> str:
        if isinstance(node.schema, bool) or (node.parent and self.ignores_siblings(node)):
            return ""
        found = node.schema.get("id" if self.draft == 4 else "$id")
        return found if isinstance(found, str) else ""

    def _apply_id(self, node: SchemaNode) -> None:
        address = self._id_of(node).partition("#")[0]
        if address:
            node.uri, node.resource = _absolute_uri(node.uri, address), node

    def target(self, node: SchemaNode) -> SchemaNode:
        """Follow a `$ref` within this document."""
        keyword, reference = Keyword(node, "$ref"), node.schema["$ref"]
        if not isinstance(reference, str):
            raise keyword.malformed("a string")
        address, _, fragment = reference.partition("#")
        uri = _absolute_uri(node.uri, address) if address else node.uri
        resource = self._nodes_by_uri().get(uri) if address else node.resource
        if resource is None:
            raise keyword.malformed(
                f"part of this schema, since nothing is fetched; copy {reference!r:.120} into $defs"
            )
        fragment = unquote(fragment)
        if fragment and not fragment.startswith("/"):
            found = self._nodes_by_uri().get(f"{uri}#{fragment}")
        else:
            found = self._pointed_at(resource, fragment)
            if found is None and not address:  # many schemas use ids as labels, not as bases
                found = self._pointed_at(self.root, fragment)
        if found is None:
            raise keyword.malformed(f"the place of a schema, but {reference!r:.120} is none")
        return found

    def _pointed_at(self, node: SchemaNode, pointer: str) -> SchemaNode | None:
        value = node.schema
        segments: list[str | int] = []
        for part in pointer.split("/")[1:]:
            key = part.replace("~1", "/").replace("~0", "~")
            if isinstance(value, dict) and key in value:
                segments.append(key)
            elif isinstance(value, list) and _INDEX.fullmatch(key) and int(key) < len(value):
                segments.append(int(key))
            else:
                return None
            value = value[segments[-1]]
            if isinstance(value, dict | bool):
                node, segments = self.child(node, *segments), []
        return None if segments else node

    def _nodes_by_uri(self) -> dict[str, SchemaNode]:
        """The nodes that have an id or an anchor, by URI."""
        if self._named is None:
            self._named = {self.root.uri: self.root}
            pending = [self.root]
            while pending:
                node = pending.pop()
                self._named.setdefault(node.uri, node.resource)
                anchors = [node.schema.get(name) for name in ("$anchor", "$dynamicAnchor")]
                for anchor in (self._id_of(node).partition("#")[2], *anchors):
                    if anchor and isinstance(anchor, str):
                        self._named.setdefault(f"{node.uri}#{anchor}", node)
                pending += self._inner_nodes(node)
        return self._named

    def _inner_nodes(self, node: SchemaNode) -> Iterator[SchemaNode]:
        for name, value in node.schema.items():
            if name in _DATA_KEYWORDS:
                continue
            if isinstance(value, list) or (name in _MAPS and isinstance(value, dict)):
                keys = range(len(value)) if isinstance(value, list) else value
                yield from (self.child(node, name, k) for k in keys if isinstance(value[k], dict))
            elif isinstance(value, dict):
                yield self.child(node, name)


def _absolute_uri(base: str, address: str) -> str:
    try:
        return urljoin(base, address)
    except ValueError:
        return address

"""Works out the shapes of a term: this is where schemas are combined and negated."""

from collections.abc import Callable, Iterable, Iterator

from inferloom_grammar._limits import MAX_NESTING, GrammarError, check_time
from inferloom_grammar._schema import algebra
from inferloom_grammar._schema.document import Document, Keyword, SchemaNode
from inferloom_grammar._schema.keywords import Keywords
from inferloom_grammar._schema.patterns import Verdict
from inferloom_grammar._schema.shapes import (
    EVERY_VALUE,
    NO_VALUE,
    Constant,
    Constants,
    Not,
    Number,
    Object,
    Shape,
    Term,
)
from inferloom_grammar._schema.validator import Validator

MAX_ALTERNATIVES = 512
MAX_COMBINATIONS = 100_000

_NOT_OBJECTS = [shape for shape in EVERY_VALUE if not isinstance(shape, Object)]
_DEPENDENCIES = ("dependencies", "dependentRequired", "dependentSchemas")
_DYNAMIC = ("$dynamicRef", "$recursiveRef")
_COMBINING = frozenset(
    {"$ref", "allOf", "anyOf", "oneOf", "not", "if", "enum", "const", *_DEPENDENCIES, *_DYNAMIC}
)


class Reader:
    def __init__(self, document: Document):
        self.document = document
        self.keywords = Keywords(document)
        self.validator = Validator(self.shapes)
        self._known: dict[Term, list[Shape]] = {(): EVERY_VALUE, NO_VALUE: []}
        self._being_read: list[SchemaNode] = []
        self._combinations = 0

    def shapes(self, term: Term) -> list[Shape]:
        if term not in self._known:
            conjunct = term[0]
            if len(term) > 1:
                found = self._shapes_of_conjunction(term)
            elif isinstance(conjunct, Not):
                found = self._subtract(EVERY_VALUE, self.shapes(conjunct.term), conjunct.cause)
            else:
                found = self._shapes_of_node(conjunct)
            self._known[term] = found
        return self._known[term]

    def _shapes_of_conjunction(self, term: Term) -> list[Shape]:
        found = EVERY_VALUE
        for conjunct in sorted(term, key=lambda conjunct: isinstance(conjunct, Not)):
            if isinstance(conjunct, Not):
                found = self._subtract(found, self.shapes(conjunct.term), conjunct.cause)
            else:
                found = self._intersect(found, self.shapes((conjunct,)), Keyword(conjunct, "allOf"))
        return found

    def _shapes_of_node(self, node: SchemaNode) -> list[Shape]:
        if isinstance(node.schema, bool):
            return EVERY_VALUE if node.schema else []
        if node.schema.keys().isdisjoint(_COMBINING):
            return self.keywords.own_shapes(node)
        if node in self._being_read or len(self._being_read) >= MAX_NESTING:
            name = next(name for name in node.schema if name in _COMBINING)
            problem = (
                "it leads back to itself" if node in self._being_read else "it nests too deeply"
            )
            raise Keyword(node, name).refusal(f"{problem} before any part of the value is read")
        self._being_read.append(node)
        try:
            return self._read(node)
        finally:
            self._being_read.pop()

    def _read(self, node: SchemaNode) -> list[Shape]:
        schema, keywords = node.schema, self.keywords
        if self.document.ignores_siblings(node) or schema.keys() == {"$ref"}:
            return self.shapes((self.document.target(node),))
        for name in schema.keys() & _DYNAMIC:
            reason = "its target depends on the way there; '$ref' is supported"
            raise Keyword(node, name).refusal(reason)
        found = EVERY_VALUE
        for name, part in self._parts_in_order(node):
            found = self._intersect(found, part, Keyword(node, name))
        if "oneOf" in schema:
            found = self._exactly_one(found, node)
        if "if" in schema and ("then" in schema or "else" in schema):
            found = self._conditional(found, node)
        for name in _DEPENDENCIES:
            for key in keywords.value(node, name, dict):
                found = self._dependent(found, Keyword(node, name), key)
        if "not" in schema:
            unwanted = self.shapes(keywords.term(node, "not"))
            found = self._subtract(found, unwanted, Keyword(node, "not"))
        return found

    def _parts_in_order(self, node: SchemaNode) -> Iterator[tuple[str, list[Shape]]]:
        """The parts to intersect, in the schema's order, which sets the order of object keys."""
        schema = node.schema
        for name in schema if "properties" in schema else ["properties", *schema]:
            if name == "properties":
                yield name, self.keywords.own_shapes(node)
            elif name == "$ref":
                yield name, self.shapes((self.document.target(node),))
            elif name == "allOf":
                yield from ((name, self.shapes(term)) for term in self.keywords.terms(node, name))
            elif name == "anyOf":
                options = (s for term in self.keywords.terms(node, name) for s in self.shapes(term))
                yield name, list(dict.fromkeys(options))
            elif name == "const":
                yield name, [Constants.of([schema[name]])]
            elif name == "enum":
                yield name, [Constants.of(self.keywords.value(node, name, list))]

    def _exactly_one(self, base: list[Shape], node: SchemaNode) -> list[Shape]:
        cause = Keyword(node, "oneOf")
        declares_first = next(n for n in node.schema if n in ("oneOf", "properties")) == "oneOf"
        branches = [self.shapes(term) for term in self.keywords.terms(node, "oneOf")]
        found: list[Shape] = []
        for index, branch in enumerate(branches):
            check_time()
            others = [s for other in branches[:index] + branches[index + 1 :] for s in other]
            first, second = (branch, base) if declares_first else (base, branch)
            found += self._subtract(self._intersect(first, second, cause), others, cause)
        return found

    def _conditional(self, base: list[Shape], node: SchemaNode) -> list[Shape]:
        cause = Keyword(node, "if")
        test, then, otherwise = (
            self.shapes(self.keywords.term(node, name)) for name in ("if", "then", "else")
        )
        passing = self._intersect(self._intersect(base, test, cause), then, cause)
        return passing + self._subtract(self._intersect(base, otherwise, cause), test, cause)

    def _dependent(self, base: list[Shape], cause: Keyword, key: str) -> list[Shape]:
        needs = cause.node.schema[cause.name][key]
        present: list[Shape] = [Object(required=(key,))]
        if isinstance(needs, list):
            present = [Object(required=self.keywords.strings(cause, [*needs, key]))]
        else:
            term = self.keywords.term(cause.node, cause.name, key)
            present = self._intersect(present, self.shapes(term), cause)
        absent = Object(members={key: NO_VALUE})
        return self._intersect(base, [*_NOT_OBJECTS, absent, *present], cause)

    def _spend(self, cause: Keyword, work: int) -> None:
        self._combinations += work
        if self._combinations > MAX_COMBINATIONS:
            # Not an UnsupportedSchema, which the validator's test for emptiness would swallow.
            reason = f"the schema takes more than {MAX_COMBINATIONS:,} combinations of its parts"
            raise GrammarError(str(cause.refusal(reason)))

    def _intersect_pair(self, a: Shape, b: Shape) -> Shape | None:
        check_time()
        if isinstance(b, Constants):
            a, b = b, a
        if not isinstance(a, Constants):
            common = algebra.intersect(a, b)
            return None if common is None or self.validator.is_empty(common) else common
        kept = _filtered(a, lambda value: self.validator.admits(b, value))
        if kept and isinstance(b, Number) and b.integer:  # draft 4 takes no 1.0 for an integer
            return Constants(
                {
                    key: Constant(int(value), verdict)
                    for key, (value, verdict) in kept.values.items()
                }
            )
        return kept

    def _intersect(self, some: list[Shape], others: list[Shape], cause: Keyword) -> list[Shape]:
        if some is EVERY_VALUE or others is EVERY_VALUE:
            return others if some is EVERY_VALUE else some
        self._spend(cause, len(some) * len(others))
        common = (self._intersect_pair(a, b) for a in some for b in others)
        return _bounded(common, len(some) + len(others), cause)

    def _subtract(self, some: list[Shape], others: list[Shape], cause: Keyword) -> list[Shape]:
        for other in others:
            self._spend(cause, len(some))
            pieces = (piece for shape in some for piece in self._remainder(shape, other, cause))
            some = _bounded(pieces, len(some), cause)
        return some

    def _remainder(self, shape: Shape, other: Shape, cause: Keyword) -> list[Shape | None]:
        if isinstance(shape, Constants):
            return [_filtered(shape, lambda value: self.validator.admits(other, value).negated())]
        shared = self._intersect_pair(shape, other)
        if shared is None or self.validator.are_disjoint(shape, other):
            return [shape]
        if isinstance(shared, Constants):
            pieces = list(algebra.others_than(shared, shape, cause))
        else:
            pieces = list(algebra.complement(other, cause))
        self._spend(cause, len(pieces))
        return [self._intersect_pair(shape, piece) for piece in pieces]


def _filtered(constants: Constants, test: Callable[[object], Verdict]) -> Constants | None:
    checked = {
        key: Constant(value, min(verdict, test(value)))
        for key, (value, verdict) in constants.values.items()
    }
    kept = {key: constant for key, constant in checked.items() if constant.verdict}
    return Constants(kept) if kept else None


def _bounded(shapes: Iterable[Shape | None], before: int, cause: Keyword) -> list[Shape]:
    found = []
    for shape in filter(None, shapes):
        found.append(shape)
        if len(found) > max(MAX_ALTERNATIVES, before):
            raise cause.refusal(f"it comes to more than {MAX_ALTERNATIVES} alternatives")
    return found

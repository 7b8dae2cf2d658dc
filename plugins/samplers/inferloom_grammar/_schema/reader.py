"""Works out the shapes of a term: this is where schemas are combined and negated."""

from collections.abc import Callable, Iterable, Iterator

from inferloom_grammar._limits import MAX_NESTING, GrammarError, check_time
from inferloom_grammar._schema import algebra
from inferloom_grammar._schema.document import Document, Keyword, Place
from inferloom_grammar._schema.judge import Judge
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
        self.judge = Judge(self.shapes)
        self._known: dict[Term, list[Shape]] = {(): EVERY_VALUE, NO_VALUE: []}
        self._open: list[Place] = []
        self._combinations = 0

    def shapes(self, term: Term) -> list[Shape]:
        if term not in self._known:
            claim = term[0]
            if len(term) > 1:
                found = self._conjunction(term)
            elif isinstance(claim, Not):
                found = self._subtract(EVERY_VALUE, self.shapes(claim.term), claim.cause)
            else:
                found = self._guarded(claim)
            self._known[term] = found
        return self._known[term]

    def _conjunction(self, term: Term) -> list[Shape]:
        found = EVERY_VALUE
        for claim in sorted(term, key=lambda claim: isinstance(claim, Not)):
            if isinstance(claim, Not):
                found = self._subtract(found, self.shapes(claim.term), claim.cause)
            else:
                found = self._intersect(found, self.shapes((claim,)), Keyword(claim, "allOf"))
        return found

    def _guarded(self, place: Place) -> list[Shape]:
        if isinstance(place.schema, bool):
            return EVERY_VALUE if place.schema else []
        if place.schema.keys().isdisjoint(_COMBINING):
            return self.keywords.own_shapes(place)
        if place in self._open or len(self._open) >= MAX_NESTING:
            name = next(name for name in place.schema if name in _COMBINING)
            problem = "it leads back to itself" if place in self._open else "it nests too deeply"
            raise Keyword(place, name).refusal(f"{problem} before any part of the value is read")
        self._open.append(place)
        try:
            return self._read(place)
        finally:
            self._open.pop()

    def _read(self, place: Place) -> list[Shape]:
        schema, keywords = place.schema, self.keywords
        if self.document.ignores_siblings(place) or schema.keys() == {"$ref"}:
            return self.shapes((self.document.target(place),))
        for name in schema.keys() & _DYNAMIC:
            reason = "its target depends on the way there; '$ref' is supported"
            raise Keyword(place, name).refusal(reason)
        found = EVERY_VALUE
        for name, part in self._parts_in_order(place):
            found = self._intersect(found, part, Keyword(place, name))
        if "oneOf" in schema:
            found = self._exactly_one(found, place)
        if "if" in schema and ("then" in schema or "else" in schema):
            found = self._conditional(found, place)
        for name in _DEPENDENCIES:
            for key in keywords.value(place, name, dict):
                found = self._dependent(found, Keyword(place, name), key)
        if "not" in schema:
            unwanted = self.shapes(keywords.term(place, "not"))
            found = self._subtract(found, unwanted, Keyword(place, "not"))
        return found

    def _parts_in_order(self, place: Place) -> Iterator[tuple[str, list[Shape]]]:
        """What must all hold, in the order in which it declares keys."""
        schema = place.schema
        for name in schema if "properties" in schema else ["properties", *schema]:
            if name == "properties":
                yield name, self.keywords.own_shapes(place)
            elif name == "$ref":
                yield name, self.shapes((self.document.target(place),))
            elif name == "allOf":
                yield from ((name, self.shapes(term)) for term in self.keywords.terms(place, name))
            elif name == "anyOf":
                options = (
                    s for term in self.keywords.terms(place, name) for s in self.shapes(term)
                )
                yield name, list(dict.fromkeys(options))
            elif name == "const":
                yield name, [Constants.of([schema[name]])]
            elif name == "enum":
                yield name, [Constants.of(self.keywords.value(place, name, list))]

    def _exactly_one(self, base: list[Shape], place: Place) -> list[Shape]:
        cause = Keyword(place, "oneOf")
        declares_first = next(n for n in place.schema if n in ("oneOf", "properties")) == "oneOf"
        branches = [self.shapes(term) for term in self.keywords.terms(place, "oneOf")]
        found: list[Shape] = []
        for index, branch in enumerate(branches):
            check_time()
            others = [s for other in branches[:index] + branches[index + 1 :] for s in other]
            first, second = (branch, base) if declares_first else (base, branch)
            found += self._subtract(self._intersect(first, second, cause), others, cause)
        return found

    def _conditional(self, base: list[Shape], place: Place) -> list[Shape]:
        cause = Keyword(place, "if")
        test, then, otherwise = (
            self.shapes(self.keywords.term(place, name)) for name in ("if", "then", "else")
        )
        passing = self._intersect(self._intersect(base, test, cause), then, cause)
        return passing + self._subtract(self._intersect(base, otherwise, cause), test, cause)

    def _dependent(self, base: list[Shape], cause: Keyword, key: str) -> list[Shape]:
        needs = cause.place.schema[cause.name][key]
        present: list[Shape] = [Object(required=(key,))]
        if isinstance(needs, list):
            present = [Object(required=self.keywords.strings(cause, [*needs, key]))]
        else:
            term = self.keywords.term(cause.place, cause.name, key)
            present = self._intersect(present, self.shapes(term), cause)
        absent = Object(members={key: NO_VALUE})
        return self._intersect(base, [*_NOT_OBJECTS, absent, *present], cause)

    def _spend(self, cause: Keyword, work: int) -> None:
        self._combinations += work
        if self._combinations > MAX_COMBINATIONS:  # final, so not one that the judge gets past
            reason = f"the schema takes more than {MAX_COMBINATIONS:,} combinations of its parts"
            raise GrammarError(str(cause.refusal(reason)))

    def _meet(self, a: Shape, b: Shape) -> Shape | None:
        check_time()
        if isinstance(b, Constants):
            a, b = b, a
        if not isinstance(a, Constants):
            met = algebra.meet(a, b)
            return None if met is None or self.judge.is_void(met) else met
        kept = _filtered(a, lambda value: self.judge.admits(b, value))
        if kept and isinstance(b, Number) and b.integer:  # draft 4 takes no 1.0 for an integer
            return Constants({key: Constant(int(v), y) for key, (v, y) in kept.values.items()})
        return kept

    def _intersect(self, some: list[Shape], others: list[Shape], cause: Keyword) -> list[Shape]:
        if some is EVERY_VALUE or others is EVERY_VALUE:
            return others if some is EVERY_VALUE else some
        self._spend(cause, len(some) * len(others))
        met = (self._meet(a, b) for a in some for b in others)
        return _bounded(met, len(some) + len(others), cause)

    def _subtract(self, some: list[Shape], others: list[Shape], cause: Keyword) -> list[Shape]:
        for other in others:
            self._spend(cause, len(some))
            pieces = (piece for shape in some for piece in self._remainder(shape, other, cause))
            some = _bounded(pieces, len(some), cause)
        return some

    def _remainder(self, shape: Shape, other: Shape, cause: Keyword) -> list[Shape | None]:
        if isinstance(shape, Constants):
            return [_filtered(shape, lambda value: self.judge.admits(other, value).negated())]
        shared = self._meet(shape, other)
        if shared is None or self.judge.cannot_match(shape, other):
            return [shape]
        if isinstance(shared, Constants):
            pieces = list(algebra.others_than(shared, shape, cause))
        else:
            pieces = list(algebra.complement(other, cause))
        self._spend(cause, len(pieces))
        return [self._meet(shape, piece) for piece in pieces]


def _filtered(constants: Constants, test: Callable[[object], Verdict]) -> Constants | None:
    judged = {
        key: Constant(value, min(verdict, test(value)))
        for key, (value, verdict) in constants.values.items()
    }
    kept = {key: constant for key, constant in judged.items() if constant.verdict}
    return Constants(kept) if kept else None


def _bounded(shapes: Iterable[Shape | None], before: int, cause: Keyword) -> list[Shape]:
    found = []
    for shape in filter(None, shapes):
        found.append(shape)
        if len(found) > max(MAX_ALTERNATIVES, before):
            raise cause.refusal(f"it comes to more than {MAX_ALTERNATIVES} alternatives")
    return found

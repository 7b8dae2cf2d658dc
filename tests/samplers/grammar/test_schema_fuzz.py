"""Random schemas against the `jsonschema` package."""

import itertools
import json
import random
import sys

import hypothesis
import jsonschema
from hypothesis import strategies as st

import inferloom
from support.fuzzing import fuzz
from support.grammars import accepts, accepts_value, compiled, draw

KEYS = ["a", "b", "ab"]
SCALARS = [
    None,
    True,
    False,
    0,
    1,
    2,
    3,
    -1,
    6,
    10,
    0.5,
    1.5,
    -2.25,
    "",
    "a",
    "b",
    "ab",
    "é",
    "1\n",
]
VALUES = [
    *SCALARS,
    *([*items] for n in range(4) for items in itertools.product([1, "a", None], repeat=n)),
    *({key: value} for key in [*KEYS, "c"] for value in [1, "a", None, [], {}, [1], {"a": 1}]),
    *({"a": a, key: b} for key in ["b", "c"] for a, b in itertools.product([1, "a"], repeat=2)),
    {},
    [[1]],
    [{"a": 1}],
]

types = st.sampled_from(["null", "boolean", "integer", "number", "string", "array", "object"])
small = st.integers(0, 3)
limits = st.sampled_from([-1, 0, 0.5, 1, 2, 6.25])
keys = st.sampled_from(KEYS)
patterns = st.sampled_from(["^a", "b$", "^.$", r"\d", r"^\w+$", r"^\W*$", "a|^$", r"^\S\s$"])

PLAIN = {
    "type": types | st.lists(types, min_size=1, max_size=3, unique=True),
    "enum": st.lists(st.sampled_from(VALUES) | st.sampled_from(SCALARS), min_size=1, max_size=4),
    "const": st.sampled_from(SCALARS),
    "multipleOf": st.sampled_from([2, 3, 0.5, 1.5]),
    "pattern": patterns,
    "required": st.lists(keys, max_size=2, unique=True),
    "uniqueItems": st.booleans(),
    "dependentRequired": st.dictionaries(keys, st.lists(keys, max_size=1), max_size=1),
    **dict.fromkeys(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], limits),
    **dict.fromkeys(
        [
            m + noun
            for m in ("min", "max")
            for noun in ("Length", "Items", "Properties", "Contains")
        ],
        small,
    ),
}


def schemas_of(keywords):
    pairs = st.sampled_from(sorted(keywords)).flatmap(lambda k: st.tuples(st.just(k), keywords[k]))
    return st.lists(pairs, min_size=1, max_size=4).map(dict)


def nested(inner):
    single = ["not", "if", "then", "else", "items", "contains", "propertyNames"]
    single += ["additionalProperties", "unevaluatedProperties", "unevaluatedItems"]
    lists = ["allOf", "anyOf", "oneOf", "prefixItems"]
    inside = inner | st.just({"$ref": "#"})
    return schemas_of(
        {
            "type": PLAIN["type"],
            "required": PLAIN["required"],
            "properties": st.dictionaries(keys, inside, max_size=2),
            "patternProperties": st.dictionaries(patterns, inside, max_size=2),
            "dependentSchemas": st.dictionaries(keys, inner, max_size=1),
            **dict.fromkeys(single, inner),
            **dict.fromkeys(lists, st.lists(inner, min_size=1, max_size=3)),
        }
    )


leaves = schemas_of(PLAIN) | st.booleans()
schemas = st.recursive(leaves, nested, max_leaves=6)
mixtures = st.tuples(st.sampled_from(["allOf", "oneOf"]), schemas, schemas).map(
    lambda found: {found[0]: list(found[1:])}
)


def in_every_order(value):
    return map(dict, itertools.permutations(value.items())) if isinstance(value, dict) else [value]


def may_be_left_out(schema, value):
    """What docs/json-schema.md says is never generated, though it is valid."""
    written, text = json.dumps(schema), json.dumps(value)
    in_doubt = "\\" in text and "pattern" in written
    negates = any(f'"{word}"' in written for word in ("not", "oneOf", "if", "maxContains"))
    has_two_keys = isinstance(value, dict) and len(value) > 1
    return in_doubt or (has_two_keys and (negates or "minProperties" in written))


@fuzz(150)
@hypothesis.given(schemas | mixtures)
def test_a_schema_allows_what_jsonschema_does_or_is_refused(schema):
    is_valid = jsonschema.Draft202012Validator(schema).is_valid
    try:
        grammar = compiled(json_schema=schema)
    except inferloom.InferloomError as error:
        if "No text can satisfy" in str(error):
            assert not any(is_valid(v) and not may_be_left_out(schema, v) for v in VALUES)
        else:
            assert "cannot be enforced" in str(error)
        return
    for value in VALUES:
        accepted = any(accepts_value(grammar, each) for each in in_every_order(value))
        if accepted != is_valid(value):
            assert not accepted and may_be_left_out(schema, value), value
    source = random.Random(0)
    for text in filter(None, (draw(grammar, source, 80) for _ in range(5))):
        assert is_valid(json.loads(text)), text


bounds = (
    st.integers(-(10**20), 10**20)
    | st.integers(-120, 120)
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.decimals(-9, 9, places=2).map(float)
)


@fuzz(60)
@hypothesis.given(
    st.sampled_from(["integer", "number"]),
    st.dictionaries(
        st.sampled_from(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]),
        bounds,
        min_size=1,
        max_size=2,
    ),
)
@hypothesis.example("number", {"exclusiveMinimum": sys.float_info.max})
@hypothesis.example("number", {"exclusiveMaximum": sys.float_info.max})
@hypothesis.example("number", {"maximum": 10**291 - int(sys.float_info.max)})
def test_bounds_hold_for_the_numbers_that_a_reader_sees(kind, limits):
    schema = {"anyOf": [{"type": kind, **limits}, {"type": "null"}]}
    grammar, is_valid = (
        compiled(json_schema=schema),
        jsonschema.Draft202012Validator(schema).is_valid,
    )
    for bound in limits.values():
        wholes = [int(bound) + step for step in (-10, -1, 0, 1, 10)]
        fractions = ["", ".0", ".5", "." + "9" * 20, "." + "0" * 20 + "1", "e-1", "e1"]
        texts = [f"{whole}{fraction}" for whole in wholes for fraction in fractions]
        for text in [*texts, repr(bound), repr(bound) + "0" * 20 + "1", "-0", "-0.0"]:
            if accepts(grammar, text):
                assert is_valid(json.loads(text)), text
        if abs(bound) < 1e15:
            plain = [*wholes, *[bound, round(bound + 0.25, 2)] * (kind == "number")]
            for value in plain:
                if "e" not in repr(value) and repr(value) != "-0.0":
                    assert accepts_value(grammar, value) == is_valid(value), value

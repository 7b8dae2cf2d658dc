import datetime
import ipaddress
import itertools
import json
import random
import uuid

import pytest

from inferloom_grammar._schema.formats import FORMATS
from inferloom_grammar._schema.patterns import Verdict, format_pattern
from support.grammars import (
    accepts,
    accepts_value,
    after,
    allowed,
    both_engines,
    compiled,
    draw,
    refusal,
)

DRAFT_4, DRAFT_7 = (f"http://json-schema.org/draft-0{number}/schema#" for number in (4, 7))
INTEGER, STRING = {"type": "integer"}, {"type": "string"}

CASES = [
    ({"type": "integer", "multipleOf": 5}, ["0", "-15", "1000005"], ["12", "5.5", "05"]),
    ({"multipleOf": 0.01}, ["0.07", "3", "1.500"], ["0.075", "1e-3"]),
    ({"multipleOf": 2500, "maximum": 5000}, ["0", "2500.0", "5000"], ["250", "7500", "2600"]),
    (
        {"type": "string", "maxLength": 3},
        [r'"a\"b"', r'"\n\t\\"', r'"\ud83d\ude80é\/"'],
        ['"abcd"', '"\t"', r'"\ud83d"'],
    ),
    (
        {"enum": ["é\n", 1.0, {"a": [True]}]},
        [r'"\u00E9\n"', "1", "1.0", '{ "a":[true ]}'],
        ['{"a": [1]}', "true"],
    ),
    (
        {"properties": {"b": {}, "a": {}}},
        ['{"b": 1, "a": 2, "c": 3}', "{}"],
        ['{"a": 1, "b": 2}', '{"b": 1,}'],
    ),
    (
        {"properties": {"a": INTEGER, "é": False}},
        ['{"ab": ""}'],
        [r'{"\u0061": ""}', r'{"\u00e9": 1}', '{"a": 1, "a": ""}'],
    ),
    ({"minProperties": 2, "properties": {"a": {}}}, ['{"a": 1, "x": 1}'], ['{"x": 1, "x": 1}']),
    ({"not": {"additionalProperties": INTEGER}}, ['{"x": 1, "y": ""}'], ['{"x": "", "x": 1}']),
    ({"items": {"enum": [1, 2, 1.0]}, "uniqueItems": True}, ["[]", "[2, 1]"], ["[1, 1.0]"]),
    ({"items": {"type": "boolean"}, "uniqueItems": True}, ["[true,false]"], ["[true,true]"]),
    (
        {"exclusiveMaximum": 1, "exclusiveMinimum": 0},
        ["0.999"],
        ["0." + "9" * 20, "0." + "0" * 400 + "1", "1e-400"],
    ),
    ({"minimum": 0}, ["1e-07", "2.5e+16"], ["-1e-07"]),
    ({"$schema": DRAFT_4, "minimum": 1, "exclusiveMinimum": True}, ["2"], ["1"]),
    ({"$schema": DRAFT_4, "type": "integer", "enum": [1.0]}, ["1"], ["1.0"]),
    ({"$schema": DRAFT_4, "items": [INTEGER], "additionalItems": STRING}, ['[1, ""]'], ["[1, 1]"]),
    ({"$schema": DRAFT_7, "prefixItems": [{}], "items": STRING}, ['[""]'], ["[1]"]),
    ({"$schema": DRAFT_7, "dependencies": {"a": ["b"]}}, ['{"b": 1, "a": 1}'], ['{"a": 1}']),
    ({"$schema": DRAFT_7, "$ref": "#/x", "maximum": 1, "x": INTEGER}, ["2"], ['""']),
    ({"$ref": "#/x", "maximum": 1, "x": INTEGER}, ["1"], ["2"]),
    (
        {
            "$schema": DRAFT_4,
            "items": {"$ref": "#n"},
            "definitions": {"a": {"id": "#n", **INTEGER}},
        },
        ["[1]"],
        ['[""]'],
    ),
    (
        {"oneOf": [{"type": "string", "format": f} for f in ("ipv4", "date")]},
        ['"1.2.3.4"', '"2024-02-29"'],
        ['""'],
    ),
    ({"patternProperties": {"[a-z]{1,255}": False}}, ['{"A1": 1}'], ['{"Ab": 1}']),
    ({"not": {"pattern": r"^\w$"}}, ['"!"'], ['"é"', r'"a\n"']),
    ({"type": "string", "format": "email", "maxLength": 6}, ['"a@b.co"'], ['"ab@c.de"']),
]


@both_engines
@pytest.mark.parametrize(("schema", "inside", "outside"), CASES)
def test_a_schema_allows_this_and_not_that(engine, schema, inside, outside):
    grammar = compiled(engine, json_schema=schema)
    assert [text for text in inside + outside if accepts(grammar, text)] == inside


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        (
            {"properties": {"a/b": {"uniqueItems": True}}},
            "'uniqueItems' at #/properties/a~1b cannot",
        ),
        ({"items": {"pattern": r"(a)\1"}}, "'pattern' at #/items cannot"),
        ({"format": "regex"}, "'format' at # cannot"),
        ({"minProperties": 2}, "'minProperties' at # cannot"),
        (
            {"items": {"required": list(map(str, range(200))), "maxProperties": 200}},
            "'maxProperties' at #/items",
        ),
        ({"multipleOf": 1234567}, "'multipleOf' at # cannot"),
        ({"$dynamicRef": "#a"}, "'$dynamicRef' at # cannot"),
        ({"anyOf": [{}], "unevaluatedProperties": False}, "'unevaluatedProperties' at # cannot"),
        ({"not": {"const": [1]}}, "'not' at # cannot"),
        ({"$ref": "#"}, "leads back to itself"),
        ({"$ref": "other.json#/a"}, "nothing is fetched"),
        ({"$ref": "#/$defs/missing"}, "'#/$defs/missing' is none"),
        ({"type": "text"}, "'type' at # must be one or more of"),
        ({"required": True}, "'required' at # must be an array of strings"),
        ({"maxLength": -1}, "'maxLength' at # must be a whole number"),
        ({"properties": {"a": 1}}, "'properties' at # must be made of schemas"),
        ({"$schema": "http://json-schema.org/draft-03/schema#"}, "draft 4 or later"),
        ({"type": "integer", "minimum": 0.2, "maximum": 0.8}, "No text can satisfy"),
        ({"type": "array", "minItems": 1, "items": {"$ref": "#"}}, "No text can satisfy"),
        (False, "No text can satisfy"),
    ],
)
def test_a_keyword_that_cannot_be_enforced_is_named_with_its_path(schema, message):
    assert message in refusal(json_schema=schema)


def test_a_misspelled_required_key_is_named(caplog):
    inner = {"properties": {"é": {}}, "required": ["e\u0301"], "additionalProperties": False}
    assert not accepts(compiled(json_schema={"items": inner}), '[{"é": 1}]')
    assert "at #/items: it requires the key 'e\\u0301'" in caplog.text


def test_the_order_of_definitions_does_not_matter():
    parts = {
        "Box": {"$ref": "#/$defs/Lid"},
        "Lid": {"$ref": "#/$defs/Size"},
        "Size": {"enum": [1, 2]},
    }
    for order in itertools.permutations(parts.items()):
        grammar = compiled(json_schema={"$defs": dict(order), "$ref": "#/$defs/Box"})
        assert allowed(grammar.matcher()) == list(b"12")
        assert allowed(after(grammar, "1")) == allowed(after(grammar, "2")) == [257]


def test_no_mask_leads_into_a_dead_end():
    short = compiled(json_schema={"type": "string", "pattern": "^(aaaa|b+c)$", "maxLength": 3})
    assert allowed(after(short, '"')) == list(b"b")
    assert allowed(after(short, '"bb')) == list(b"c")
    bounded = compiled(
        json_schema={"type": "integer", "minimum": 15, "maximum": 31, "multipleOf": 7}
    )
    assert allowed(bounded.matcher()) == list(b"2")


def test_an_unknown_format_allows_any_string_and_says_so(caplog):
    assert accepts(compiled(json_schema={"type": "string", "format": "colour"}), '"?"')
    assert "'colour'" in caplog.text


FORMAT_EXAMPLES = {
    "date": (
        ["2024-02-29", "2000-02-29"],
        ["2023-02-29", "1900-02-29", "2024-04-31", "0000-01-01"],
    ),
    "time": (["23:59:59Z", "01:02:03.5+05:30"], ["24:00:00Z", "12:00:00"]),
    "date-time": (["2024-12-31T23:59:59-08:00"], ["2024-12-31", "2024-12-31 23:59:59Z"]),
    "duration": (["P1Y2M3DT4H5M6S", "P4W", "PT1S"], ["P", "PT", "P1H", "P1Y2W"]),
    "email": (["a.b+c@example.org"], ["a@", "a..b@c.d", "a b@c.d", "a@-c.d"]),
    "hostname": (["a-b.example", "a" * 63], ["-a", "a_b", "a" * 64, "a." * 127 + "a", ""]),
    "ipv4": (["192.0.2.255"], ["192.0.2.256", "192.0.02.1", "1.2.3"]),
    "ipv6": (["::", "2001:db8::1", "::ffff:192.0.2.1"], ["1::2::3", "1:2:3:4:5:6:7", "12345::"]),
    "uri": (["https://u@example.org:80/a%20b?c=d#e", "urn:a:b"], ["/a", "http://a b", "a:%2"]),
    "uri-reference": (["../a?b", "#c", ""], ["a b", "\\a", "1:a"]),
    "uri-template": (["/a/{b}{?c,d*}"], ["/a/{b"]),
    "json-pointer": (["", "/a~1b/0"], ["a", "/~2"]),
    "relative-json-pointer": (["0#", "1/a"], ["/a", "01"]),
    "uuid": (["123e4567-e89b-12d3-A456-426614174000"], ["123e4567e89b12d3a456426614174000"]),
}
FORMAT_EXAMPLES |= {
    "idn-email": FORMAT_EXAMPLES["email"],
    "idn-hostname": FORMAT_EXAMPLES["hostname"],
    "iri": FORMAT_EXAMPLES["uri"],
    "iri-reference": FORMAT_EXAMPLES["uri-reference"],
    **{
        f"uuid{version}": (
            [f"123e4567-e89b-{version}2d3-a456-426614174000"],
            ["123e4567-e89b-22d3-a456-426614174000"],
        )
        for version in "1345678"
    },
}
READERS = {
    "date": datetime.date.fromisoformat,
    "date-time": lambda text: datetime.datetime.fromisoformat(text.upper()),
    "ipv4": ipaddress.IPv4Address,
    "ipv6": ipaddress.IPv6Address,
    "uuid": uuid.UUID,
}


@pytest.mark.parametrize("name", FORMATS)
def test_formats(name):
    grammar = compiled(json_schema={"type": "string", "format": name})
    inside, outside = FORMAT_EXAMPLES[name]
    assert [text for text in inside + outside if accepts_value(grammar, text)] == inside
    source, pattern = random.Random(0), format_pattern(name)
    drawn = [json.loads(text) for _ in range(8) if (text := draw(grammar, source))]
    assert drawn and all(pattern.matches(text) == Verdict.YES for text in drawn)
    assert all(map(READERS.get(name, lambda text: True), drawn))

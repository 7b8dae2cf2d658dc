"""The JSON Schema Test Suite and MaskBench's real schemas."""

import collections
import decimal
import json
import random
import re

import jsonschema
import pytest

import inferloom
from support.grammars import accepts_value, compiled, draw, shared_cases


def is_valid(schema, text):
    """With `multipleOf`, numbers are read as decimals: in floats, 0.07 is no multiple of 0.01."""
    written = json.dumps(schema)
    number = decimal.Decimal if "multipleOf" in written else float
    kind = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    validator = kind(json.loads(written, parse_float=number), format_checker=kind.FORMAT_CHECKER)
    value = json.loads(text, parse_float=number)
    if '"relative-json-pointer"' in written and isinstance(value, str):
        # jsonschema takes any 0 before a digit for a leading one, and so refuses "100".
        value = re.sub(r"^[1-9][0-9]*", "1", value)
    with decimal.localcontext(prec=1000):
        return validator.is_valid(value)


def outcomes(cases, draws):
    found, source = collections.Counter(), random.Random(0)
    for case in cases:
        try:
            grammar = compiled(json_schema=case["schema"])
        except inferloom.InferloomError as error:
            is_empty = "No text can satisfy" in str(error)
            assert is_empty or " at #" in str(error), case["name"]
            found["refused"] += 1
            continue
        accepted = [accepts_value(grammar, test["data"]) for test in case["tests"]]
        valid = [test["valid"] for test in case["tests"]]
        assert not any(a and not v for a, v in zip(accepted, valid, strict=True)), case["name"]
        found["right"] += accepted == valid
        if r"\\p{" in json.dumps(case["schema"]):
            continue  # jsonschema cannot judge a draw: Python's `re` has no \p
        for text in filter(None, (draw(grammar, source) for _ in range(draws))):
            assert is_valid(case["schema"], text), (case["name"], text)
            found["drawn"] += 1
    print(dict(found))
    return found


def test_the_suite_has_no_invalid_instance_accepted_or_drawn():
    found = outcomes(shared_cases("json-schema-suite"), draws=5)
    assert found["right"] >= 255 and found["drawn"] > 1000


def test_real_schemas_have_no_invalid_instance_accepted_or_drawn():
    found = outcomes(shared_cases("maskbench-sample")[::5], draws=1)
    assert found["right"] >= 190 and found["drawn"] > 120


@pytest.mark.slow
def test_all_real_schemas_and_many_draws():
    assert outcomes(shared_cases("maskbench-sample"), draws=10)["right"] >= 950
    assert outcomes(shared_cases("json-schema-suite"), draws=100)["drawn"] > 20_000

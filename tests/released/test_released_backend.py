"""A backend written against the first release, and never edited since, keeps working."""

import hashlib
from pathlib import Path

import pytest

import inferloom.testing
from support.conformance import every_basic_model

BACKEND = Path(__file__).with_name("float64_backend.py")
RELEASED_CASES = Path(__file__).with_name("conformance_cases.txt").read_text().split()
CASES = {case.name: case for case in inferloom.testing.cases(plugins=[BACKEND])}


def test_the_copy_is_the_released_file():
    digest = hashlib.sha256(BACKEND.read_text(encoding="utf-8").encode()).hexdigest()

    assert digest == "a7fb41df58f1a14aa8f7cd9dbea3ab9b4094feb1cd0573d02fe62d59f9ae9f1e"


@pytest.mark.parametrize("name", RELEASED_CASES)
def test_it_passes_each_case_that_it_passed(name):
    CASES[name].run("float64")


@every_basic_model
def test_it_runs_each_model(make_model, quantize):
    inferloom.testing.check_model("float64", make_model(), quantize=quantize, plugins=[BACKEND])

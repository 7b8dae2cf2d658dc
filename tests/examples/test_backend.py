"""The outside backend of examples/float64, which is also a second opinion on the reference."""

import pytest

import inferloom
import inferloom.testing
from support.assets import ROOT
from support.conformance import every_basic_model
from support.tiny_models import tiny_llama

PLUGINS = [ROOT / "examples" / "float64" / "my_float64.py"]


@pytest.mark.parametrize(
    "case", inferloom.testing.cases(plugins=PLUGINS), ids=lambda case: case.name
)
def test_case(case):
    case.run("float64")


@every_basic_model
def test_model(make_model, quantize):
    inferloom.testing.check_model("float64", make_model(), quantize=quantize, plugins=PLUGINS)


def test_it_generates_when_named_and_is_never_chosen_by_auto():
    tokens = {}
    for backend in ("auto", "float64"):
        with inferloom.load(tiny_llama(), backend=backend, threads=1, plugins=PLUGINS) as model:
            tokens[model.info.backend] = model.generate([1, 2], max_tokens=8, beams=2).tokens
    ours, theirs = tokens.values()
    assert ours == theirs

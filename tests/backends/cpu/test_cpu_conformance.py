"""The general suite, with each instruction set forced."""

import inferloom
from inferloom.testing import check_model
from support.conformance import every_case, every_model
from support.tiny_models import tiny_llama


@every_case
def test_case(case, device):
    case.run("cpu", device=device, threads=2)


@every_model
def test_model(make_model, quantize, device):
    check_model("cpu", make_model(), quantize=quantize, device=device, threads=1)


def test_a_model_loads_and_generates(device):
    def generate(**settings):
        with inferloom.load(tiny_llama(), threads=1, **settings) as model:
            return model.generate([1, 2, 3], max_tokens=5, temperature=0).tokens

    assert generate(backend="cpu", device=device) == generate(backend="numpy")

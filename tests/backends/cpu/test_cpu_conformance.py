"""The general suite, with each instruction set forced."""

from inferloom.testing import check_model
from support.conformance import every_case, every_model


@every_case
def test_case(case, device):
    case.run("cpu", device=device, threads=2)


@every_model
def test_model(make_model, quantize, device):
    check_model("cpu", make_model(), quantize=quantize, device=device, threads=1)

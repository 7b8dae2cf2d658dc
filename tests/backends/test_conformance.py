"""The suite on the backends that need no extra, and on backends that are wrong on purpose."""

import subprocess
import sys
from types import SimpleNamespace

import attrs
import numpy as np
import pytest

from inferloom import Tensor, hookimpl, load, ops
from inferloom.backend import Backend, Program
from inferloom.errors import BackendError
from inferloom.registry import discover
from inferloom.testing import check_model
from support.conformance import CASES, MODELS, every_case, every_model

backends = pytest.mark.parametrize("backend", ["numpy", "cpu"])


@backends
@every_case
def test_case(backend, case):
    case.run(backend)


@backends
@every_model
def test_model(backend, make_model, quantize):
    check_model(backend, make_model(), quantize=quantize)


def test_there_are_cases_for_the_common_weight_types_and_a_model_for_each_architecture():
    types = "F32 F16 BF16 Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS"
    assert {f"weights/{name}/linear" for name in types.split()} <= set(CASES)
    assert {make().architecture for make in MODELS.values()} == set(discover().architectures)


def test_the_suite_needs_neither_pytest_nor_a_plugin():
    # NumPy 2.6 imports pytest wherever it is installed, so it is hidden rather than looked for.
    script = "import sys; sys.modules['pytest'] = None\n"
    script += "import inferloom.testing; print(*sys.modules)"
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert not [name for name in done.stdout.split() if name.startswith("inferloom_")]


def test_a_backend_that_cannot_run_says_why():
    backend = Backend(name="absent", compile=None, unavailable=lambda: "It is unplugged.")
    with pytest.raises(BackendError, match="unplugged"):
        CASES["op/relu"].run(backend)


def with_changed_op(kind, change):
    """The reference, run on a plan whose ops of one kind are changed."""

    def changed(node):
        return attrs.evolve(node, op=change(node.op)) if isinstance(node.op, kind) else node

    def compile(plan, settings):
        routines = {
            name: attrs.evolve(routine, nodes=tuple(map(changed, routine.nodes)))
            for name, routine in plan.routines.items()
        }
        return discover().backends["numpy"].compile(attrs.evolve(plan, routines=routines), settings)

    return Backend(name="wrong", compile=compile, features=frozenset({"experts"}))


def setting(**changes):
    return lambda op: attrs.evolve(op, **changes)


@pytest.mark.parametrize(
    ("case", "kind", "change"),
    [
        ("op/gelu_erf", ops.Activation, setting(kind="gelu_tanh")),
        ("op/rms_norm/row", ops.Norm, setting(eps=1e-6)),
        ("op/rope/partial_halves", ops.Rope, setting(magnitude=1.0)),
        ("weights/Q4_K/linear", ops.Linear, setting(bias=None)),
        ("attention/causal/window", ops.Attention, setting(window=6)),
        ("attention/causal/scale_and_soft_cap", ops.Attention, setting(soft_cap=None)),
        ("attention/bidirectional/alibi", ops.Attention, setting(alibi_slopes=None)),
        (
            "attention/bidirectional/relative_bias",
            ops.Attention,
            lambda op: attrs.evolve(op, relative_bias=op.relative_bias[:, 1:-1]),
        ),
    ],
)
def test_a_slightly_wrong_op_fails(case, kind, change):
    with pytest.raises(AssertionError, match="wrong rows"):
        CASES[case].run(with_changed_op(kind, change))


@pytest.mark.parametrize("name", ["llama", "t5", "bert"])
def test_a_model_with_a_wrong_activation_fails(name):
    with pytest.raises(AssertionError, match="wrong rows"):
        check_model(with_changed_op(ops.Activation, setting(kind="tanh")), MODELS[name]())


ROUTER = "blk.1.ffn_gate_inp.weight"


def with_twin_experts():
    """Experts 0 and 1 of the second layer tie for every token."""
    mixture = MODELS["granitemoe"]()
    rows = mixture.tensors[ROUTER].to_numpy()[[0, 0, 2, 3, 4, 5, 6]]
    return mixture.with_tensors({ROUTER: Tensor.from_array(ROUTER, rows)})


def favouring_a_twin(lead):
    def change(op):
        bias = np.float32(lead) * (np.arange(7, dtype=np.float32) == 1)
        return attrs.evolve(op, bias=bias) if op.weight.name == ROUTER else op

    return with_changed_op(ops.Linear, change)


def test_a_near_tie_that_goes_the_other_way_passes():
    backend, mixture = favouring_a_twin(1e-4), with_twin_experts()
    plugin = SimpleNamespace(inferloom_backends=hookimpl(lambda: [backend]))

    def logits(name):
        with load(mixture, backend=name, plugins=[plugin], threads=1) as model:
            return model.logits(list(range(30)))

    check_model(backend, mixture)
    assert np.abs(logits("wrong") - logits("numpy")).max() > 0.1  # so the tie did matter


@pytest.mark.parametrize(
    ("backend", "message"),
    [
        (favouring_a_twin(1.0), f"The router {ROUTER}"),
        (with_changed_op(ops.Route, setting(bias=np.linspace(0, 0.05, 7, dtype="f4"))), "Result"),
        (with_changed_op(ops.Route, setting(normalize=False)), "Result"),
    ],
    ids=["logits", "choice", "weights"],
)
def test_a_wrong_router_does_not_pass_for_a_near_tie(backend, message):
    with pytest.raises(AssertionError, match=message):
        check_model(backend, with_twin_experts())


class Wrapped(Program):
    def __init__(self, plan, settings):
        self.inner = discover().backends["numpy"].compile(plan, settings)

    def run(self, routine, batch):
        return self.inner.run(routine, batch)

    def reserve_pages(self, count):
        self.inner.reserve_pages(count)

    def copy_pages(self, pairs):
        self.inner.copy_pages(pairs)

    def close(self):
        self.inner.close()


class CopiesBackwards(Wrapped):
    def copy_pages(self, pairs):
        super().copy_pages(pairs[::-1])


class NeverAborts(Wrapped):
    def run(self, routine, batch):
        return super().run(routine, attrs.evolve(batch, abort=np.zeros(1, np.int32)))


class HidesNaN(Wrapped):
    def run(self, routine, batch):
        result = super().run(routine, batch)
        return attrs.evolve(result, argmax=np.maximum(result.argmax, 0))


class ReusesItsResult(Wrapped):
    def __init__(self, plan, settings):
        super().__init__(plan, settings)
        self.buffer = np.zeros((100, 67), np.float32)

    def run(self, routine, batch):
        result = super().run(routine, batch)
        self.buffer[: len(result.values)] = result.values
        return attrs.evolve(result, values=self.buffer[: len(result.values)])


@pytest.mark.parametrize(
    ("case", "program"),
    [
        ("cache/page_copies/f16", CopiesBackwards),
        ("step/abort", NeverAborts),
        ("step/argmax/5", HidesNaN),
        ("op/relu", ReusesItsResult),
    ],
)
def test_a_program_that_breaks_a_promise_fails(case, program):
    CASES[case].run(Backend(name="sound", compile=Wrapped))
    with pytest.raises(AssertionError):
        CASES[case].run(Backend(name="wrong", compile=program))


def test_the_suite_has_the_cases_that_cuda_checks_itself_with():
    """Here, and not among cuda's tests, so that renaming a case fails without CuPy too."""
    from inferloom_cuda import _availability

    found = [case.name for case in _availability.self_check_cases()]
    assert found == list(_availability._SELF_CHECKS)


@pytest.mark.parametrize("name", ["cpu", "cuda", "numpy", "torch"])
def test_a_built_in_backend_declares_every_feature(name):
    """Otherwise the cases of a feature would pass by refusing it."""
    needed = {feature for case in CASES.values() for feature in case.features}
    assert {"attention_sinks", "sigmoid"} <= needed <= discover().backends[name].features

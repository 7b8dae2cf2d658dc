"""The outside op of examples/snake, which has a kernel for one backend."""

import numpy as np
import pytest

import inferloom
from inferloom.errors import PluginError
from support.plugin_ops import SNAKE, TABLE, logits_through, plugin

X = TABLE[:, 4:].astype(np.float64)
EXPECTED = X + (1 - np.cos(2 * 1.5 * X)) / (2 * 1.5)

backends = pytest.mark.parametrize(
    "backend", ["numpy", "cpu", pytest.param("torch", marks=pytest.mark.reference)]
)


@backends
def test_it_runs_on_each_backend_and_torch_takes_its_kernel(backend, monkeypatch):
    on_host = []
    sin = np.sin
    monkeypatch.setattr(np, "sin", lambda x: on_host.append(x) or sin(x))
    logits = logits_through("snake", backend, [SNAKE], frequency=1.5)
    np.testing.assert_allclose(logits, EXPECTED, atol=1e-6)
    assert bool(on_host) == (backend != "torch")


@backends
def test_a_result_of_the_wrong_shape_names_the_op(backend):
    kernel = inferloom.Kernel(op="snake", backend=backend, compute=lambda x, frequency: x[:, 1:])
    op = inferloom.Op(name="snake", compute=np.negative)
    with pytest.raises(PluginError, match=r"'snake' returned shapes \[\(9, 8\)\]"):
        logits_through("snake", backend, [plugin("inferloom_ops", op, kernel)], frequency=1.5)

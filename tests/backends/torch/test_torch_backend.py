import importlib.util
import os

import pytest

import inferloom
from inferloom.errors import BackendError
from inferloom.testing import check_model
from support.conformance import CASES, MODELS, every_case, every_model
from support.tiny_models import tiny_llama

pytestmark = pytest.mark.reference

DEVICE = os.environ.get("INFERLOOM_TEST_TORCH_DEVICE")  # gpu_check.py sets it


def named(*prefixes):
    return pytest.mark.parametrize("name", [name for name in CASES if name.startswith(prefixes)])


@every_case
def test_case(case):
    case.run("torch", device=DEVICE)


@every_model
def test_model(make_model, quantize):
    check_model("torch", make_model(), quantize=quantize, device=DEVICE)


@named("attention/", "weights/Q4_K/")
def test_work_that_is_cut_into_many_pieces(name, monkeypatch):
    monkeypatch.setattr("inferloom_torch._attention._SCORES_PER_TILE", 1)
    monkeypatch.setattr("inferloom_torch._matrices._CPU_SLICE", 3000)
    CASES[name].run("torch")


@named("block/gated_feed_forward/")
def test_products_shared_among_threads(name):
    CASES[name].run("torch", threads=2)


@named("weights/F16/", "weights/BF16/")
def test_the_16_bit_products_of_an_accelerator(name, monkeypatch):
    monkeypatch.setattr("inferloom_torch._matrices._has_fast_halves", lambda device: True)
    CASES[name].run("torch")


@pytest.mark.parametrize(
    ("name", "quantize"), [("qwen3", "Q5_0"), ("t5", "F16"), ("jina-en", None)]
)
def test_no_tensor_is_left_on_the_host(name, quantize, monkeypatch):
    """The `meta` device holds no values, but like a GPU it refuses to mix with the CPU."""
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils._pytree import tree_leaves

    mixed = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            tensors = [x for x in tree_leaves(args) if isinstance(x, torch.Tensor) and x.dim()]
            if len({x.device for x in tensors}) > 1:
                mixed.add(function)
            return function(*args, **kwargs or {})

    monkeypatch.setattr(torch.Tensor, "cpu", lambda x: torch.zeros(x.shape, dtype=x.dtype))
    with Watch(), pytest.raises(AssertionError, match="wrong rows"):
        check_model("torch", MODELS[name](), quantize=quantize, device="meta")
    assert mixed == {torch.ops.aten.copy_.default}  # the upload of the weights


def test_quantized_weights_stay_quantized():
    import torch

    from inferloom.registry import discover
    from inferloom_torch._matrices import load_matrix

    tensor = tiny_llama().tensors["output.weight"].converted(discover().weight_types["Q4_0"])
    matrix = load_matrix(tensor, torch.device("cpu"))
    matrix.multiply(torch.ones(2, tensor.columns))
    held = [x for x in vars(matrix).values() if isinstance(x, torch.Tensor)]
    assert sum(x.nbytes for x in held) == tensor.nbytes


@pytest.mark.parametrize("device", ["gpu", "cuda:99", "meta"])
def test_a_device_that_torch_lacks_is_named(device):
    with pytest.raises(BackendError, match=f"cannot use the device '{device}'"):
        inferloom.load(tiny_llama(), backend="torch", device=device)


def test_without_torch_the_error_says_how_to_install_it(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(BackendError, match=r"Torch is not installed.*pip install.*\[torch\]"):
        inferloom.load(tiny_llama(), backend="torch")


def test_the_thread_count_is_put_back():
    import torch

    before = torch.get_num_threads()
    CASES["op/relu"].run("torch", threads=before + 1)
    assert torch.get_num_threads() == before


def test_running_out_of_memory_is_explained():
    from inferloom.backend import Plan, Settings, Slot
    from inferloom.registry import discover

    plan = Plan(routines={}, slots=(Slot(kv_heads=8, head_size=128),))
    program = discover().backends["torch"].compile(plan, Settings())
    with pytest.raises(BackendError, match=r"out of memory while growing the cache.*cache_tokens"):
        program.reserve_pages(1 << 44)

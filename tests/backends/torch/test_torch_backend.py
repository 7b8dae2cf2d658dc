import gc
import importlib.util
import os
from functools import partial
from unittest.mock import Mock

import numpy as np
import pytest

import inferloom
from inferloom._graph.planning import STATES
from inferloom.backend import Plan, Settings, Slot
from inferloom.errors import BackendError
from inferloom.registry import discover
from inferloom.testing import check_model
from support.conformance import (
    CASES,
    MODELS,
    every_case,
    every_model,
    every_use_of,
    every_weight_type,
)
from support.programs import driving, evaluate, given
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


@named("attention/", "cache/windows", "state/cached/", "weights/Q4_K/", "experts/products/Q4_K")
def test_work_that_is_cut_into_many_pieces(name, monkeypatch):
    monkeypatch.setattr("inferloom_torch._attention._SCORES_PER_TILE", 1)
    monkeypatch.setattr("inferloom_torch._recurrence._CHUNK", 5)
    monkeypatch.setattr("inferloom_torch._matrices._CPU_SLICE", 3000)
    CASES[name].run("torch")


@named("block/gated_feed_forward/")
def test_products_shared_among_threads(name):
    CASES[name].run("torch", threads=2)


@pytest.fixture
def as_accelerator(monkeypatch):
    """Takes the bytes that are free there."""

    def pretend(free_bytes):
        for module in ("_matrices", "_program"):
            monkeypatch.setattr(f"inferloom_torch.{module}.has_fast_halves", lambda device: True)
        monkeypatch.setattr("inferloom_torch._matrices.free_bytes", lambda device: free_bytes)

    return pretend


@pytest.mark.parametrize("free_bytes", [0, 1 << 40], ids=["packed", "kept"])
@named("weights/F16/", "weights/BF16/", "weights/Q4_K/", "weights/F8", "experts/products/Q4_K")
def test_the_16_bit_products_of_an_accelerator(name, free_bytes, as_accelerator):
    as_accelerator(free_bytes)
    CASES[name].run("torch")


@named("attention/", "cache/")
def test_the_16_bit_attention_of_an_accelerator(name, as_accelerator):
    as_accelerator(0)
    CASES[name].run("torch")


@pytest.mark.parametrize("is_kept", [False, True])
def test_an_accelerator_keeps_float16_weights_in_half_its_memory(
    is_kept, as_accelerator, monkeypatch
):
    from torch.nn import functional

    from inferloom_torch._blocks import DEQUANTIZERS

    checkpoint = discover().quantizations["Q8_0"].apply(tiny_llama())
    weights = sum(t.row_count * t.columns for t in checkpoint.tensors.values() if len(t.shape) == 2)
    as_accelerator(2 * 2 * weights - (not is_kept))
    with inferloom.load(checkpoint, backend="torch") as model:
        monkeypatch.setitem(DEQUANTIZERS, "Q8_0", dequantize := Mock(wraps=DEQUANTIZERS["Q8_0"]))
        for name in ("linear", "scaled_dot_product_attention"):
            monkeypatch.setattr(functional, name, Mock(wraps=getattr(functional, name)))
        model.logits([1, 2, 3])
    calls = functional.linear.mock_calls + functional.scaled_dot_product_attention.mock_calls
    assert {str(call.args[0].dtype) for call in calls} == {"torch.float16"}
    assert dequantize.called != is_kept


@pytest.mark.parametrize(
    "check",
    [
        partial(check_model, source=MODELS["qwen3"](), quantize="Q5_0"),
        partial(check_model, source=MODELS["t5"](), quantize="F16"),
        partial(check_model, source=MODELS["jina-en"]()),
        CASES["experts/route/groups"].run,
        CASES["experts/products/IQ2_XXS"].run,
        CASES["state/beside_attention"].run,
    ],
    ids=["qwen3", "t5", "jina-en", "routing", "experts", "hybrid"],
)
def test_no_tensor_is_left_on_the_host(check, monkeypatch):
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
        check("torch", device="meta")
    assert mixed == {torch.ops.aten.copy_.default}  # the upload of the weights


@every_weight_type
def test_weights_keep_their_stored_size(weight_type, caplog, request):
    import torch

    value, stored_bytes = every_use_of(weight_type)
    evaluate(value, 2, backend="torch")  # codebooks stay for the life of the process
    gc.freeze()  # hides the objects that exist already
    request.addfinalizer(gc.unfreeze)
    with driving(value, backend="torch") as driver:
        driver.values(STATES, {"a": [0, 1]})
        gc.collect()
        held = [x.untyped_storage() for x in gc.get_objects() if type(x) is torch.Tensor]
    assert sum({each.data_ptr(): each.nbytes() for each in held}.values()) == stored_bytes
    assert not caplog.records


@pytest.mark.parametrize("tokens", [1, 50])
def test_only_the_chosen_experts_are_dequantized_and_each_once(tokens, monkeypatch):
    from inferloom_torch._blocks import DEQUANTIZERS

    blocks, dequantize = [], DEQUANTIZERS["Q8_0"]
    monkeypatch.setitem(DEQUANTIZERS, "Q8_0", lambda b: blocks.append(len(b)) or dequantize(b))
    x = given(np.tile(np.arange(32.0), (tokens, 1)))
    stack = inferloom.Tensor.from_array("stack", np.ones((32, 5, 32)))
    routing = x.graph.route(x, inferloom.Route(used=3))
    y = x.graph.expert_linear(x, stack.converted(discover().weight_types["Q8_0"]), routing)
    evaluate(y, tokens, backend="torch")
    assert blocks == [5, 5, 5]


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
    plan = Plan(routines={}, slots=(Slot(kv_heads=8, head_size=128),))
    program = discover().backends["torch"].compile(plan, Settings())
    with pytest.raises(BackendError, match=r"out of memory while growing the cache.*cache_tokens"):
        program.reserve_pages(1 << 44)


def test_a_pool_takes_the_room_that_there_is_and_else_stays_as_it_was(rng, monkeypatch):
    import torch

    plan = Plan(routines={}, slots=(), states=(1, 1))
    pages = discover().backends["torch"].compile(plan, Settings()).pages_of_kind("state")
    content = rng.integers(256, size=8, dtype=np.uint8)
    pages.reserve(80)
    pages.write(79, content)
    new_empty = torch.Tensor.new_empty

    def up_to_85_pages_of_the_second_state(tensor, count, *shape):
        if count > 85 and tensor is pages.planes[1].tensor:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return new_empty(tensor, count, *shape)

    monkeypatch.setattr(torch.Tensor, "new_empty", up_to_85_pages_of_the_second_state)
    with pytest.raises(BackendError, match="out of memory while growing the cache's state pages"):
        pages.reserve(86)
    assert [len(plane.tensor) for plane in pages.planes] == [80, 80]
    pages.reserve(85)
    pages.copy([(79, 84)])
    np.testing.assert_array_equal(pages.read(84), content)
    with pytest.raises(BackendError, match="8 bytes, not 5"):
        pages.write(0, content[:5])

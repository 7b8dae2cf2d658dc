"""The tests that gpu_check.py also runs on a real GPU. Only the slow ones need a network."""

from unittest.mock import Mock

import attrs
import numpy as np
import pytest

import inferloom
from inferloom.errors import BackendError
from inferloom.registry import discover
from inferloom.testing import check_model
from inferloom_cuda import _comparison
from support import assets, llama_cpp
from support.conformance import CASES, every_case, every_model
from support.plugin_ops import TABLE, logits_through, plugin
from support.tiny_models import tiny_llama, tiny_t5

pytestmark = pytest.mark.usefixtures("any_gpu")
FIND_FAULT = _comparison._find_fault


def _compile(plan, settings):
    from inferloom_cuda._modules import fast_modules
    from inferloom_cuda._program import CudaProgram

    return CudaProgram(plan, settings, frozenset(fast_modules(plan, settings)))


# Without its self-check, where one wrong kernel would fail every case and so hide which it is.
UNCHECKED = attrs.evolve(discover().backends["cuda"], compile=_compile)


def on_both(checkpoint, job, **options):
    for backend in ("cuda", "numpy"):
        with inferloom.load(checkpoint, backend=backend, **options) as model:
            yield job(model)


@every_case
def test_case(case):
    case.run(UNCHECKED)


@every_model
def test_model(make_model, quantize):
    check_model(UNCHECKED, make_model(), quantize=quantize)


def test_a_matrix_that_goes_to_cublas_in_parts(monkeypatch):
    monkeypatch.setattr("inferloom_cuda._cublas._HALVES_AT_ONCE", 1)
    CASES["weights/Q6_K/long_step"].run("cuda")


def test_a_t5_input_of_258_tokens(rng):
    """258 squared is more than a grid's y or z can count."""
    source = rng.integers(101, size=258).tolist()
    checkpoint = tiny_t5(layers=1, decoder_layers=1, heads=1, context=512)
    logits, expected = on_both(checkpoint, lambda model: model.logits([0, 5, 9], source=source))
    np.testing.assert_allclose(logits, expected, atol=0.02)


def test_a_vocabulary_of_256_000_rows():
    def job(model):
        # One row takes our own product, and 130 take cuBLAS.
        return np.vstack([model.logits([255_999]), model.logits(range(255_870, 256_000))])

    checkpoint = tiny_llama(width=32, heads=1, kv_heads=1, layers=1, vocabulary_size=256_000)
    logits, expected = on_both(checkpoint, job, quantize="Q8_0")
    assert np.abs(logits - expected).max() < 0.1 * expected.std()


def test_batches_generate_what_numpy_does():
    def job(model):
        prompts = [[1, 2, 3], list(range(40)), [7]]
        sampled = model.generate(prompts, max_tokens=12, temperature=0)
        beams = model.generate(prompts[1], max_tokens=4, beams=3)
        return [done.tokens for done in (*sampled, beams)]

    tokens, expected = on_both(tiny_llama(), job)
    assert tokens == expected


def test_a_plugins_kernel_may_return_a_numpy_array():
    op = inferloom.Op(name="square", compute=np.negative)
    kernel = inferloom.Kernel(op="square", backend="cuda", compute=lambda x: np.ones(x.shape))
    assert (logits_through("square", "cuda", [plugin("inferloom_ops", op, kernel)]) == 1).all()


def test_a_plugins_kernel_takes_the_place_of_its_op():
    op = inferloom.Op(name="square", compute=np.negative)
    kernel = inferloom.Kernel(op="square", backend="cuda", compute=lambda x: x * x)
    logits = logits_through("square", "cuda", [plugin("inferloom_ops", op, kernel)])
    np.testing.assert_allclose(logits, TABLE[:, 4:] ** 2, rtol=1e-6)


@pytest.mark.parametrize("head_size", [64, 128])
def test_the_fast_kernels_agree_with_the_plain_ones(head_size, monkeypatch, caplog):
    compared = Mock(wraps=FIND_FAULT)  # which the emulation leaves out
    monkeypatch.setattr(_comparison, "_find_fault", compared)
    monkeypatch.setattr(_comparison, "_passed", set())
    checkpoint = tiny_llama(width=256, feed_forward=256, head_size=head_size, layers=1)
    inferloom.load(checkpoint, backend="cuda", quantize="Q4_K_M").close()
    assert compared.called and not caplog.records


def test_auto_takes_it():
    with inferloom.load(tiny_llama(), device="cuda:0") as model:
        assert model.info.backend == "cuda"
        assert model.info.device.startswith("cuda:0 (")


@pytest.mark.parametrize("device", ["cuda:99", "cpu", "cuda:-1", ""])
def test_a_device_that_it_lacks_is_named(device):
    with pytest.raises(BackendError, match=f"no device '{device}'. It has 'cuda:0'"):
        inferloom.load(tiny_llama(), backend="cuda", device=device)


def test_heads_that_are_too_wide_are_refused():
    with pytest.raises(BackendError, match=r"up to 576 values.* have 580"):
        inferloom.load(tiny_llama(head_size=580), backend="cuda")


@pytest.mark.slow
@pytest.mark.reference
def test_smollm2():
    def job(model):
        prompt = "The capital of Italy is Rome. " * 5 + "The capital of France is"
        return model.generate(prompt, max_tokens=4, temperature=0).text

    text, expected = on_both(llama_cpp.gguf(assets.SMOLLM2, "Q4_K_M"), job)
    assert text == expected
    assert text.startswith(" Paris")

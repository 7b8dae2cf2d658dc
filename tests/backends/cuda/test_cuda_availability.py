"""Asked for by name the backend says what it lacks; `auto` logs that and moves on."""

import importlib.util
import logging
import re
import subprocess
import sys
from unittest.mock import Mock

import pytest

import inferloom
import inferloom_cuda
from inferloom.errors import BackendError
from inferloom_cuda import _availability
from support.tiny_models import tiny_llama


@pytest.fixture
def gpu(gpu, monkeypatch):
    """With the self-check."""
    monkeypatch.setattr(inferloom_cuda, "check_kernels", _availability.check_kernels)
    _availability.check_kernels.cache_clear()
    return gpu


@pytest.fixture
def assert_passed_over(caplog):
    def check(reason):
        with pytest.raises(BackendError, match=f"(?s){reason}"):
            inferloom.load(tiny_llama(), backend="cuda")
        with caplog.at_level(logging.INFO, "inferloom"), inferloom.load(tiny_llama()) as model:
            assert model.info.backend != "cuda"
        assert re.search(f"(?s)(Not using the backend|in place of) 'cuda'.*{reason}", caplog.text)

    return check


def test_without_cupy(assert_passed_over, monkeypatch):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name: None if name == "cupy" else find_spec(name)
    )
    assert_passed_over(r'CuPy is not installed.*pip install "\.\[cuda\]"')


def test_without_a_driver(assert_passed_over, monkeypatch):
    monkeypatch.setattr(_availability, "_DRIVER", "libno-such-driver.so.1")
    assert_passed_over("No NVIDIA driver was found. Install it")


def test_with_an_old_driver(gpu, assert_passed_over, monkeypatch):
    import cupy

    def refuse():
        raise cupy.cuda.runtime.CUDARuntimeError(35)

    monkeypatch.setattr(cupy.cuda.runtime, "getDeviceCount", refuse)
    assert_passed_over("needs a newer NVIDIA driver")


def test_without_a_device(gpu, assert_passed_over):
    gpu.count = 0
    assert_passed_over("No CUDA device was found.*CUDA_VISIBLE_DEVICES")


def test_with_an_old_gpu(gpu, assert_passed_over):
    gpu.properties.update(major=6, minor=1)
    assert_passed_over(r"compute capability 6\.1.*needs 7\.5")


def test_without_cublas(gpu, assert_passed_over, monkeypatch):
    import cupy

    def refuse():
        raise ImportError("libcublas.so.12: cannot open shared object file")

    monkeypatch.setattr(cupy.cuda.cublas, "create", refuse)
    assert_passed_over("libcublas.*pip install")


def test_with_wrong_kernels(gpu, assert_passed_over, edit_kernels):
    edit_kernels("-16 * half_at(remainder)", "-15 * half_at(remainder)")
    assert_passed_over("failed their self-check against NumPy")


def test_a_missing_case_is_not_blamed_on_the_kernels(gpu, assert_passed_over, monkeypatch):
    monkeypatch.setattr(_availability, "_SELF_CHECKS", ("step/abort", "step/renamed"))
    assert_passed_over("needs the conformance cases step/renamed, which")


def test_it_is_expected_only_with_cupy_and_a_driver(monkeypatch):
    for has_driver in (False, True):
        monkeypatch.setattr(_availability, "_has_driver", lambda answer=has_driver: answer)
        assert inferloom_cuda.inferloom_backends()[0].expected is has_driver
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert not inferloom_cuda.inferloom_backends()[0].expected


def test_the_self_check_covers_each_path_and_runs_once(gpu):
    inferloom.load(tiny_llama(), backend="cuda").close()
    assert {"multiply_one", "gemmEx", "attend", "read_out", "graph"} <= set(gpu.calls)
    gpu.calls.clear()
    inferloom.load(tiny_llama(), backend="cuda").close()
    assert set(gpu.calls) == {"compile"}


def test_another_gpu_is_checked_and_used_without_touching_the_first(gpu, monkeypatch):
    monkeypatch.setattr(_availability, "_SELF_CHECKS", ("step/abort",))
    gpu.count = 2
    with inferloom.load(tiny_llama(), device="cuda:1") as model:
        model.logits([1, 2])
    assert gpu.contexts == {1}

    gpu.calls.clear()
    inferloom.load(tiny_llama(), device="cuda:0").close()
    assert gpu.calls["graph"], "the first has had no check yet"
    assert gpu.current.device == 1, "this thread had used the second"


@pytest.mark.parametrize(
    ("error", "advice"),
    [
        (PermissionError(13, "Permission denied", "/.cupy"), "/.cupy.*CUPY_CACHE_DIR"),
        (RuntimeError("Failed to find CUDA headers."), "cannot run a kernel.*CUDA's headers"),
        (ModuleNotFoundError("No module named 'gguf'", name="gguf"), "gguf is missing"),
    ],
)
def test_a_fault_of_the_set_up_is_not_blamed_on_the_kernels(
    gpu, assert_passed_over, monkeypatch, caplog, error, advice
):
    monkeypatch.setattr("cupy.RawModule", Mock(side_effect=error))
    assert_passed_over(advice)
    assert "self-check" not in caplog.text


@pytest.mark.parametrize("lacking", ["device", "memory", "heads"])
def test_auto_goes_on_where_the_gpu_cannot_take_the_model(gpu, monkeypatch, caplog, lacking):
    monkeypatch.setattr(_availability, "_SELF_CHECKS", ())
    gpu.total_bytes = 1000 if lacking == "memory" else gpu.total_bytes
    checkpoint = tiny_llama(head_size=580) if lacking == "heads" else tiny_llama()
    with inferloom.load(checkpoint, device="cpu" if lacking == "device" else None) as model:
        assert model.info.backend != "cuda"
    assert re.search(f"in place of 'cuda'.*{lacking}", caplog.text)


def test_finding_no_driver_imports_no_cupy():
    script = (
        "import sys, inferloom_cuda, inferloom_cuda._availability as availability\n"
        "availability._DRIVER = 'libno-such-driver.so.1'\n"
        "assert inferloom_cuda.inferloom_backends()[0].unavailable()\n"
        "assert 'cupy' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)

import importlib.resources
import os

import pytest

KERNELS = importlib.resources.files("inferloom_cuda") / "kernels"


@pytest.fixture
def any_gpu(request):
    """The real GPU if INFERLOOM_TEST_GPU is set, and otherwise an emulated one."""
    if not os.environ.get("INFERLOOM_TEST_GPU"):
        request.getfixturevalue("gpu")


@pytest.fixture
def edit_kernels(monkeypatch):
    """Replace some text in the source of the kernels."""
    from inferloom_cuda import _device

    def edit(old, new):
        assert any(old in path.read_text() for path in KERNELS.iterdir()), "no kernel has that text"
        source_of = _device.source_of
        monkeypatch.setattr(_device, "source_of", lambda each: source_of(each).replace(old, new))

    return edit

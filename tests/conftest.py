import signal

import hypothesis
import numpy as np
import pytest

hypothesis.settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    max_examples=50,
    database=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("quick")

# A shell's background job ignores Ctrl-C, and so would every program that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def gpu(monkeypatch):
    """An emulated GPU behind the installed CuPy."""
    from backends.cuda.emulation import cupy_double

    return cupy_double.install(monkeypatch)


def pytest_addoption(parser):
    parser.addoption(
        "--part",
        choices=["numpy", "cpu", "torch", "cuda"],
        help="Run only one backend's part of the tests. The four parts make up the whole.",
    )


def pytest_ignore_collect(collection_path, config):
    # These two folders import libraries that only their own part has to install.
    is_optional = collection_path.parts[-2:] in (("backends", "torch"), ("backends", "cuda"))
    if is_optional and config.getoption("part") not in (None, collection_path.name):
        return True
    return None


def pytest_collection_modifyitems(config, items):
    if part := config.getoption("part"):
        config.hook.pytest_deselected(items=[item for item in items if _part_of(item) != part])
        items[:] = [item for item in items if _part_of(item) == part]


def _part_of(item):
    """The backend that a test is about or runs on. Whatever names none runs on the default."""
    folders = item.path.relative_to(item.config.rootpath).parts
    if folders[1] == "backends" and len(folders) > 3:
        return folders[2]
    asked = getattr(getattr(item, "callspec", None), "params", {}).get("backend")
    if asked in ("numpy", "cpu", "torch", "cuda"):
        return asked
    return "numpy" if folders[1] in ("core", "arch", "tokenizers", "loaders") else "cpu"

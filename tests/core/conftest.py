import contextlib
import os
import subprocess
import sys
import time

import pytest

import inferloom
from support.scripted import ScriptPlugin, WatchedBackend
from support.tiny_hybrids import HybridPlugin
from support.tiny_models import tiny_llama


@pytest.fixture
def watch():
    return WatchedBackend()


@pytest.fixture
def load(watch):
    """Loads tiny models on the watched reference backend, and closes them afterwards."""
    with contextlib.ExitStack() as models:

        def load(checkpoint=None, **settings):
            defaults = {
                "backend": "watched",
                "plugins": [watch, ScriptPlugin(), HybridPlugin()],
                "cache_type_k": "f32",
                "cache_type_v": "f32",
            }
            source = checkpoint or tiny_llama(vocabulary=True)
            return models.enter_context(inferloom.load(source, **defaults | settings))

        yield load


@pytest.fixture
def model(load):
    return load()


@pytest.fixture
def becomes_idle():
    def check(model):
        deadline = time.monotonic() + 30
        while time.monotonic() < deadline:
            stats = model.stats
            if stats.running == stats.waiting == stats.cache_tokens_used == 0:
                return True
            time.sleep(0.005)
        return False

    return check


@pytest.fixture
def beside_installed(tmp_path):
    """Makes a plugin's source an installed package, and gives a way to run `inferloom plugins`."""

    def install(name, source):
        (tmp_path / f"{name}.py").write_text(source)
        metadata = tmp_path / "theirs-1.0.dist-info"
        metadata.mkdir()
        (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: theirs\nVersion: 1.0\n")
        (metadata / "entry_points.txt").write_text(f"[inferloom]\n{name} = {name}\n")
        return plugins

    def plugins(*arguments):
        command = [sys.executable, "-m", "inferloom", "plugins", *arguments]
        env = os.environ | {"PYTHONPATH": str(tmp_path)}
        return subprocess.run(command, env=env, capture_output=True, text=True, check=True).stdout

    return install

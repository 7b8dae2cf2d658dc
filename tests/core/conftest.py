import contextlib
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

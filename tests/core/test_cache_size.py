"""The cache takes what the device has free into account."""

import pytest

from inferloom._engine import sizing
from support.tiny_hybrids import tiny_hybrid

PAGE_BYTES = 32 * 2 * 64 * 4
ONE_TOKEN = {"max_tokens": 1, "temperature": 0}


def prompt(first, pages):
    return [first] * (32 * pages + 8)


@pytest.fixture
def device(watch, monkeypatch):
    """Gives the watched backend a memory of that many pages, and scales the fixed sizes down."""
    monkeypatch.setattr(sizing, "_BRIEF_IDLE_BYTES", 4 * PAGE_BYTES)
    monkeypatch.setattr("inferloom.backend.Program.cache_bytes", 32 * PAGE_BYTES)

    def resize(pages):
        watch.free_memory = lambda: (pages - watch.reserved) * PAGE_BYTES

    return resize


@pytest.mark.parametrize(("memory", "kept"), [(None, 0), (100, 2), (200, 4), (800, 6)])
def test_idle_prefixes_take_a_quarter_of_the_free_memory(load, watch, device, memory, kept):
    if memory:
        device(memory)
    model = load(tiny_hybrid("f"))
    for first in range(6):
        model.generate(prompt(first, 10), **ONE_TOKEN)
    model.generate(prompt(6, 10), reuse_prefix=False, **ONE_TOKEN)

    assert watch.reserved <= 11 + (memory // 4 if memory else 4)
    again = [model.generate(prompt(first, 10), **ONE_TOKEN) for first in reversed(range(6))]
    assert sum(done.usage.cached_tokens == 320 for done in again) == kept


def test_mapped_weights_keep_their_place_in_memory(load, watch, device):
    model = load(tiny_hybrid("f"), mapped=True)
    device(model.info.weight_bytes // PAGE_BYTES + 40)
    for first in range(6):
        model.generate(prompt(first, 10), **ONE_TOKEN)

    assert watch.reserved <= 11 + 10


@pytest.mark.parametrize("layers", ["f", "wf", "cdf"])
def test_scoring_neither_fills_the_memory_nor_evicts_a_chat(load, watch, device, layers):
    device(10_000)
    model = load(tiny_hybrid(layers))
    model.generate(prompt(0, 10), **ONE_TOKEN)
    for first in range(1, 12):
        model.score(prompt(first, 10), [1])

    assert max(watch.reserved_of.values()) <= 10 + 11 + 4
    assert model.generate(prompt(0, 10), **ONE_TOKEN).usage.cached_tokens == 320


def test_where_memory_is_short_requests_take_turns(load, watch, device):
    prompts, options = [prompt(first, 1) for first in range(6)], {"max_tokens": 70, "seed": 0}
    expected = load(tiny_hybrid("f"), backend="numpy").generate(prompts, ignore_eos=True, **options)
    device(16)
    model = load(tiny_hybrid("f"))

    assert model.generate(prompts, ignore_eos=True, **options) == expected
    assert model.stats.preemptions > 0 and watch.reserved <= 12


def test_a_request_that_is_alone_is_tried_however_little_is_free(load, device):
    device(0)

    assert len(load(tiny_hybrid("dwf")).generate(prompt(1, 10), **ONE_TOKEN).tokens) == 1

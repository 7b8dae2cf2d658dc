"""The cache's pages: what they cost, what they hold, and what happens when memory runs out."""

import sys

import numpy as np
import psutil
import pytest

from inferloom import ops
from inferloom._graph.planning import DECODER
from inferloom.errors import BackendError, InvalidInput, ModelClosed
from inferloom.tensor import Tensor
from inferloom_cpu import _pages
from inferloom_cpu._limits import Room
from support.programs import driving, given


def attention(width=32, **settings):
    x = given(np.random.default_rng(0).standard_normal((50, width)))
    op = ops.Attention(heads=1, kv_heads=1, head_size=width, **settings)
    return x.graph.attention(x, x, None if op.is_latent else x, op)


def recurrence(width=80, taps=4):
    rng = np.random.default_rng(0)
    x = given(rng.standard_normal((50, width)) / width)
    g = x.graph
    x = g.convolve(x, Tensor.from_array("taps", rng.standard_normal((width, taps))))
    half = g.lookup(g.tokens, Tensor.from_array("half", np.full((50, 1), 0.5)))
    scan = ops.Scan(heads=1, key_heads=1, key_size=width, value_size=width, is_delta=True)
    return g.scan(x, x, x, half * -1, half, scan)


@pytest.mark.parametrize(
    ("value", "kind", "needed"),
    [
        (attention(512), "full", 32 * 2 * 512 * 2),
        (attention(576, value_size=512, is_latent=True), "full", 32 * 576 * 2),
        (recurrence(), "state", (3 * 80 + 80 * 80) * 4),
    ],
    ids=["wide", "latent", "state"],
)
def test_a_page_is_hardly_larger_than_what_it_holds(value, kind, needed):
    with driving(value, output="logits") as driver:
        pages = driver.program.pages_of_kind(kind)
        pages.reserve(1)
        assert needed <= len(pages.read(0)) <= 1.01 * needed


def test_a_page_costs_no_memory_until_it_is_used():
    process = psutil.Process()
    with driving(attention(4096), output="logits") as driver:
        before = process.memory_info().rss
        driver.program.reserve_pages(2000)  # 1 GB
        driver.values(DECODER, {"a": [1, 2]}, page_tables=[[1999]])
        assert process.memory_info().rss - before < 30e6


@pytest.mark.parametrize(
    ("value", "kind", "chunks"),
    [
        (attention(40), "full", [13, 19]),
        (recurrence(), "state", [13, 1, 18]),
        (recurrence(taps=7), "state", [1, 1]),
    ],
    ids=["keys", "state", "state of a short sequence"],
)
def test_a_page_holds_the_same_bytes_whatever_came_before(device, value, kind, chunks):
    tokens = np.arange(sum(chunks))
    pages = {"page_tables": [[1]], "state_pages": [[1, 1]]}
    with driving(value, output="logits", device=device) as driver:
        driver.step(DECODER, {"a": tokens}, **pages)
        expected = driver.program.pages_of_kind(kind).read(1)
    with driving(value, output="logits", device=device, threads=2) as driver:
        driver.step(DECODER, {"last owner": np.arange(10, 42)}, **pages)
        for chunk in np.split(tokens, np.cumsum(chunks)[:-1]):
            driver.step(DECODER, {"a": chunk}, **pages)
        np.testing.assert_array_equal(driver.program.pages_of_kind(kind).read(1), expected)
    assert expected.any()


def test_a_wrong_page_or_size_is_refused():
    with driving(recurrence(), output="logits") as driver:
        pages = driver.program.pages_of_kind("state")
        pages.reserve(2)
        content = pages.read(1)
        for use in (lambda: pages.copy([(0, 2)]), lambda: pages.read(-1)):
            with pytest.raises(InvalidInput, match="never reserved"):
                use()
        with pytest.raises(InvalidInput, match=f"{len(content)} bytes, not 5"):
            pages.write(0, content[:5])
        for state_pages, message in (([[0, 3]], "page 3 is out"), ([[0]], "two state pages")):
            with pytest.raises(InvalidInput, match=message):
                driver.step(DECODER, {"a": [1]}, state_pages=state_pages)
    with pytest.raises(ModelClosed):
        pages.read(0)


def test_a_pool_does_not_grow_beyond_the_memory_that_is_left(monkeypatch):
    with driving(attention(4096), output="logits") as driver:
        driver.step(DECODER, {"a": [1, 2]})
        monkeypatch.setattr(_pages, "private_room", lambda: Room(50e6, "the cgroup's limit"))
        with pytest.raises(BackendError, match="the cgroup's limit leaves"):
            driver.program.reserve_pages(200)  # 105 MB
        with pytest.raises(InvalidInput, match="never reserved"):
            driver.program.copy_pages([(0, 3)])
        driver.program.reserve_pages(80)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces this limit")
def test_a_failed_mapping_leaves_the_pages_as_they_were(monkeypatch):
    import resource

    process = psutil.Process()
    monkeypatch.setattr(_pages, "private_room", lambda: Room(np.inf, "nothing"))
    with driving(attention(4096), output="logits") as driver:
        expected = driver.values(DECODER, {"a": [1, 2], "b": [1, 2, 3]})[-1:]
        limits, before = resource.getrlimit(resource.RLIMIT_AS), process.memory_info().vms
        resource.setrlimit(resource.RLIMIT_AS, (before + (300 << 20), limits[1]))
        try:
            with pytest.raises(BackendError, match="no memory for"):
                driver.program.reserve_pages(2000)
        finally:
            resource.setrlimit(resource.RLIMIT_AS, limits)
        assert process.memory_info().vms - before < 30e6
        np.testing.assert_array_equal(driver.values(DECODER, {"a": [3]}), expected)

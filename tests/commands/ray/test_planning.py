"""What needs no cluster."""

import socket
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from inferloom.errors import InvalidInput
from inferloom_ray._allocation import Allocation, allocate, check_room
from inferloom_ray._data import _blocks
from support import cli

NODES = [{"memory": 1.0}, {"CPU": 8.0, "GPU": 2.0}, {"CPU": 16.0}]


@pytest.mark.parametrize(
    ("count", "keywords", "expected"),
    [
        (None, {}, (2, 8, 0)),
        (4, {}, (4, 4, 0)),
        (None, {"threads": 3}, (7, 3, 0)),
        (5, {"threads": 1}, (5, 1, 0)),
        (None, {"backend": "cuda"}, (2, 4, 1)),
        (1, {"backend": "torch", "device": "cuda"}, (1, 8, 1)),
    ],
)
def test_the_cluster_is_shared_out(count, keywords, expected):
    workers = allocate(NODES, count, keywords)
    assert (workers.count, workers.threads, workers.gpus) == expected


def test_a_cluster_that_has_yet_to_grow_is_asked_for_one_worker():
    assert allocate(NODES[:1], None, {}) == Allocation(count=1, threads=1, gpus=0)


@pytest.mark.parametrize(
    ("count", "gpus", "free", "notice"),
    [
        (3, 0, {"CPU": 24.0}, ""),
        (3, 0, {"CPU": 23.0}, "Other jobs"),
        (1, 1, {"CPU": 24.0}, "Other jobs"),
        (4, 0, {"CPU": 24.0}, "room for 3 of 4 workers"),
        (2, 1, {"CPU": 24.0, "GPU": 2.0}, "room for 1 of 2 workers with 8 CPUs and a GPU"),
    ],
)
def test_it_says_why_workers_wait(caplog, count, gpus, free, notice):
    check_room(NODES, free, Allocation(count=count, threads=8, gpus=gpus), may_grow=True)
    assert notice in caplog.text and bool(caplog.text) == bool(notice)


def test_a_local_cluster_that_is_too_small_is_not_waited_for():
    with pytest.raises(InvalidInput, match="Change --workers"):
        check_room(NODES, {}, Allocation(count=4, threads=8, gpus=0), may_grow=False)


@given(st.integers(0, 200), st.integers(1, 9), st.integers(1, 4))
def test_blocks_hold_every_item_in_order_and_reach_every_worker(count, largest, workers):
    blocks = list(_blocks(iter(range(count)), largest, workers))
    assert [item for block in blocks for item in block] == list(range(count))
    assert all(0 < len(block) <= largest for block in blocks)
    assert len(blocks) >= min(workers, count)


@pytest.mark.parametrize(
    ("flags", "code", "words"),
    [
        (["--lines", "-", "--workers", 2], 2, "--workers needs --ray"),
        (["-p", "x", "--ray", "local"], 2, "--ray needs --lines, --jsonl or --csv"),
        (["--lines", "-", "--ray", "ray://127.0.0.1:10001"], 1, "HOST:PORT, auto or local"),
    ],
)
def test_wrong_flags(flags, code, words):
    assert words in cli.refusal("embed", "-m", "model.gguf", *flags, code=code)


def test_an_address_where_nothing_listens_fails_at_once():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        message = cli.refusal("generate", "-m", "model.gguf", "--lines", "-", "--ray", address)
    assert f"No Ray cluster answers at {address}" in message


def test_without_the_extra_it_says_how_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    message = cli.refusal("embed", "-m", "model.gguf", "--lines", "-", "--ray", "local")
    assert 'pip install ".[ray]"' in message

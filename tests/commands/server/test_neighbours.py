"""Slow, large and silent clients hold up nobody else."""

import contextlib
import http.client
import json
import os
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st
from uvicorn.protocols.http.auto import AutoHTTPProtocol
from uvicorn.protocols.http.h11_impl import H11Protocol

from inferloom_grammar import _constraints
from inferloom_server import _connections, _json, _listening, _reading
from support import serving
from support.serving import error_of
from support.waiting import wait_for

SHORT = {"prompt": "x", "n_predict": 1}
PADDING = " " * _reading.LARGE_BODY_BYTES
HEALTH = b"GET /health HTTP/1.1\r\nHost: test\r\n\r\n"


@contextlib.contextmanager
def compiling(server, monkeypatch, count, padding=""):
    """Send requests whose schemas stay in the compiler until the block ends."""
    entered, let_go, parse = [], threading.Event(), _constraints.parse_schema

    def parse_slowly(schema):
        if schema.get("title") == "slow":
            entered.append(schema)
            assert let_go.wait(300)
        return parse(schema)

    def send(number):
        schema = {"title": "slow", "const": number, "description": padding}
        return server.ok("/completion", model="llama", prompt="x", json_schema=schema)["content"]

    monkeypatch.setattr(_constraints, "parse_schema", parse_slowly)
    with ThreadPoolExecutor(count) as pool:
        answers = pool.map(send, range(count))
        try:
            yield entered
        finally:
            let_go.set()
    assert list(map(json.loads, answers)) == list(range(count))


def check_that_small_requests_are_answered(server):
    assert server.ok("/completion", model="llama", prompt="x", choices=["yes"])["content"] == "yes"
    server.ok("/completion", model="t5", **SHORT)
    server.ok("/v1/embeddings", model="bert", input="x")


def test_more_schemas_than_asyncio_has_threads_stall_no_request(server, monkeypatch):
    count = min(32, os.cpu_count() + 4)
    with compiling(server, monkeypatch, count) as entered:
        wait_for(lambda: len(entered) == count)
        check_that_small_requests_are_answered(server)


def test_large_requests_queue_by_model(server, monkeypatch):
    with compiling(server, monkeypatch, 6, PADDING) as entered:
        wait_for(lambda: server.service.in_progress == 6 and len(entered) >= 2)
        check_that_small_requests_are_answered(server)
        server.ok("/completion", model="t5", user=PADDING, **SHORT)
        assert len(entered) == 2


def test_health_is_answered_while_a_large_body_is_validated(server, monkeypatch):
    entered, let_go, validated = threading.Event(), threading.Event(), _reading._validated

    def validate_slowly(*arguments):
        entered.set()
        assert let_go.wait(300)
        return validated(*arguments)

    monkeypatch.setattr(_reading, "_validated", validate_slowly)
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(server.ok, "/detokenize", tokens=[ord("a")] * 100_000)
        try:
            assert entered.wait(120) and server.get("/health").status_code == 200
        finally:
            let_go.set()
    assert answer.result() == {"content": "a" * 100_000}


@pytest.mark.parametrize(
    "body", ['{"prompt": [1.5]}', '{"prompt": "x", "n_probs": -1}', "{}", "[]", "null", '{"a":NaN}']
)
def test_a_large_body_is_refused_as_a_small_one_is(server, body):
    small, large = (server.post("/completion", content=each) for each in (body, body + PADDING))
    assert error_of(small, 400) and large.json() == small.json()


def test_arrays_objects_and_keys_are_limited_but_texts_may_spell_them(server):
    assert "limit of 300,000" in server.refusal("/completion", prompt=[[]] * 300_000)
    assert "limit of 300,000" in server.refusal("/completion", user='"\\', prompt=[{}] * 300_000)
    server.ok("/completion", user='\\"[{:' * 300_000, **SHORT)


@given(
    st.recursive(
        st.none() | st.floats() | st.text() | st.integers(),
        lambda inner: st.lists(inner) | st.dictionaries(st.text() | st.integers(), inner),
    )
)
def test_an_answer_in_pieces_is_the_same_answer(value):
    assert b"".join(_json._pieces(value)) == _json.encode(value)


def test_a_large_answer_is_written_in_small_pieces():
    answer = {"data": [{"embedding": [0.123456] * width} for width in [50_000] * 3 + [384] * 500]}
    pieces = list(_json._pieces(answer))
    assert json.loads(b"".join(pieces)) == answer and max(map(len, pieces)) < 1 << 19


@pytest.fixture(params=[AutoHTTPProtocol, H11Protocol], ids=["auto", "h11"])
def impatient(request, llama, monkeypatch):
    monkeypatch.setattr(_listening, "_KEEP_ALIVE_SECONDS", 1)
    monkeypatch.setattr(_connections, "AutoHTTPProtocol", request.param)
    with (
        serving.serve({"m": llama}, timeout=0.3) as server,
        socket.create_connection((server.base_url.host, server.base_url.port), 30) as connection,
    ):
        yield connection


@pytest.mark.parametrize("sent", [b"", HEALTH[:-2], HEALTH, HEALTH + HEALTH[:-2]])
def test_a_connection_that_falls_silent_is_closed(impatient, sent):
    impatient.sendall(sent)
    with impatient.makefile("rb") as received:
        assert received.read().count(b"200 OK") == sent.count(HEALTH)


@pytest.mark.parametrize("earlier", [b"", HEALTH])
def test_headers_that_drip_without_end_are_cut_off(impatient, earlier):
    with pytest.raises(ConnectionError):
        impatient.sendall(earlier + HEALTH[:-2] + b"X-Slow: ")
        for _ in range(1000):
            time.sleep(0.02)
            impatient.sendall(b"a")


def test_a_connection_is_kept_alive_past_the_timeout(llama):
    with serving.serve({"m": llama}, timeout=0.3) as server:
        address = (server.base_url.host, server.base_url.port)
        with contextlib.closing(http.client.HTTPConnection(*address, timeout=30)) as connection:
            for pause in (1, 0):
                connection.request("GET", "/health")
                assert json.load(connection.getresponse()) == {"status": "ok"}
                time.sleep(pause)


def test_an_answer_may_take_longer_than_the_timeout():
    with serving.serve_watched(timeout=0.3) as server:
        server.watch.gate.clear()
        with server.begin("/completion", SHORT) as connection:
            assert server.watch.entered.wait(120)
            time.sleep(1)
            server.watch.gate.set()
            assert b"200 OK" in connection.recv(100)

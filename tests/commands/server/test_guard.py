import json
import logging
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from inferloom.errors import BackendError
from support import serving
from support.serving import HELLO, error_of, saying
from support.waiting import wait_for

SHORT = {"prompt": "x", "n_predict": 1}
ENDLESS = {"prompt": "x", "messages": HELLO, "max_tokens": 2000, "ignore_eos": True}


def test_keys(llama):
    with serving.serve({"m": llama}, api_keys=("one", "two")) as server:
        for headers in ({"Authorization": "bearer two"}, {"X-Api-Key": "one"}):
            assert server.post("/completion", json=SHORT, headers=headers).status_code == 200
        for wrong in ("Bearer on", "Bearer", "Basic one", "Bearer é".encode()):
            error_of(server.post("/completion", json=SHORT, headers={"Authorization": wrong}), 401)
        for path in ("/metrics", "/props", "/v1/models", "/openapi.json", "/no/such/route"):
            error_of(server.get(path), 401)
        for path in ("/health", "/v1/health", "/", "/page.js"):
            assert server.get(path).status_code == 200


def test_other_sites_cannot_make_it_work(server):
    def post(**headers):
        return server.post("/completion", content=json.dumps(SHORT), headers=headers)

    assert post(Origin=server.url).status_code == 200
    for origin in ("https://other.test", "http://127.0.0.1:1", "null", "http://["):
        assert "--cors-origins" in error_of(post(Origin=origin), 403)
    # A name of another site that has been pointed at this machine.
    error_of(post(Origin="http://other.test", Host="other.test"), 403)


def test_listed_sites_can(llama):
    site = {"Origin": "https://site.test"}
    with serving.serve({"m": llama}, origins=("https://site.test",), api_keys=("k",)) as server:
        asked = {"Access-Control-Request-Method": "POST"}
        preflight = server.options("/completion", headers=site | asked)
        keyless = server.post("/completion", json=SHORT, headers=site)
        keyed = server.post("/completion", json=SHORT, headers=site | {"X-Api-Key": "k"})
        error_of(server.get("/health", headers={"Origin": "https://other.test"}), 403)
    assert [each.status_code for each in (preflight, keyless, keyed)] == [200, 401, 200]
    for response in (preflight, keyless, keyed):
        assert response.headers["access-control-allow-origin"] == site["Origin"]


@pytest.mark.parametrize("kind", ["application/x-www-form-urlencoded", "text/plain"])
def test_a_body_is_json_whatever_it_is_called(server, kind):
    body = b"\xef\xbb\xbf" + json.dumps(SHORT).encode()
    assert server.post("/completion", content=body, headers={"Content-Type": kind}).is_success


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"[]",
        b'{"prompt": "x"',
        b'{"prompt": "\xff"}',
        b'{"prompt": "\\ud800"}',
        b'{"prompt": "x", "temperature": NaN}',
        b'{"prompt": "x", "json_schema": ' + b"[" * 100_000 + b"]" * 100_000 + b"}",
    ],
    ids=lambda body: repr(body[:40]),
)
def test_broken_bodies(server, body):
    assert "JSON" in error_of(server.post("/completion", content=body), 400)


def test_wrong_routes_and_methods_have_the_same_shape(server):
    error_of(server.get("/v1/nothing"), 404)
    error_of(server.get("/v1/completions"), 405)


def test_the_size_of_a_body_is_limited_declared_or_not(llama):
    with serving.serve({"m": llama}, max_body_bytes=100) as server:
        fitting = json.dumps(SHORT).ljust(100).encode()
        assert server.post("/completion", content=fitting).is_success
        for content in (fitting + b" ", iter([fitting, b" "])):
            assert "100 bytes" in error_of(server.post("/completion", content=content), 413)
        with server.begin("/completion", b"", declared=1 << 40) as connection:
            assert b" 413 " in connection.recv(100)


def test_a_full_queue_refuses_and_recovers():
    with serving.serve_watched(max_requests=2) as server, ThreadPoolExecutor() as pool:
        server.watch.gate.clear()
        held = [pool.submit(server.ok, "/completion", **SHORT) for _ in range(2)]
        wait_for(lambda: server.service.in_progress == 2)

        assert "--max-requests" in server.refusal("/completion", 429, **SHORT)
        assert server.get("/health").is_success

        server.watch.gate.set()
        assert all(future.result()["stop"] for future in held)
        wait_for(lambda: server.service.in_progress == 0)
        assert server.ok("/completion", **SHORT)["stop"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", ["/completion", "/v1/completions", "/v1/chat/completions"])
def test_a_client_that_leaves_frees_its_work(path, stream):
    with serving.serve_watched() as server:
        server.watch.last_free_step = 4
        with server.begin(path, ENDLESS | {"stream": stream}):
            wait_for(lambda: server.model.stats.steps == 4)
        wait_for(lambda: server.model.stats.cache_tokens_used == server.service.in_progress == 0)
        server.watch.gate.set()

        assert server.ok("/completion", prompt="x", script=saying("ok"))["content"] == "ok"
        assert server.model.stats.steps == 4 + 3


def test_a_client_that_leaves_frees_its_embeddings():
    with serving.serve_watched() as server:
        server.watch.gate.clear()
        with server.begin("/v1/embeddings", {"input": ["some text"] * 500}):
            wait_for(server.watch.entered.is_set)
        wait_for(lambda: server.model.stats.waiting == server.service.in_progress == 0)
        server.watch.gate.set()

        assert server.ok("/v1/embeddings", input="x")["data"]
        assert server.model.stats.steps == 1


def test_a_client_that_stalls_loses_its_place():
    with serving.serve_watched(timeout=0.2) as server:
        with server.begin("/completion", b'{"pro', declared=100) as connection:
            assert b" 408 " in connection.recv(100)
        with server.begin("/completion", ENDLESS | {"stream": True, "n_probs": 100}) as unread:
            unread.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1)
            wait_for(lambda: server.model.stats.steps)
            wait_for(lambda: server.model.stats.running == server.service.in_progress == 0)
        assert server.metrics()["inferloom:request_seconds_count", "/completion", "499"] == 1


def test_a_long_prompt_does_not_stall_a_stream():
    long = {"prompt": "y" * 1500, "n_predict": 1, "stream": True}
    with serving.serve_watched() as server:
        server.watch.last_free_step = 2
        with server.begin("/completion", ENDLESS | {"stream": True}):
            wait_for(lambda: server.model.stats.steps == 2)
            # A stream's headers come once the engine has the request.
            with server.stream("POST", "/completion", json=long) as response:
                server.watch.gate.set()
                response.read()
        steps = [batch.tokens for batch in server.watch.steps]

    with_prompt = [tokens for tokens in steps if (tokens == ord("y")).sum() > 1]
    assert len(with_prompt) > 5
    assert sum(map(len, with_prompt)) == 1500 + len(with_prompt)  # and the stream's token in each


@pytest.mark.parametrize("failure", [BackendError("The device is gone."), KeyError("secret")])
def test_a_fault_is_a_500_that_tells_the_client_only_what_is_expected(failure, caplog):
    with serving.serve_watched() as server, caplog.at_level(logging.ERROR):
        server.watch.failure = failure
        message = server.refusal("/completion", 500, **SHORT)
        server.watch.failure = None
        assert server.ok("/completion", **SHORT)["stop"]
    assert (failure.args[0] in message) == isinstance(failure, BackendError)
    assert failure.args[0] in caplog.text

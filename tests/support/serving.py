"""Servers for tests, always on loopback: on a thread of this process, or as the real program."""

import contextlib
import json
import re
import socket
import tempfile
from pathlib import Path

import httpx

import inferloom
from inferloom_server import _listening
from inferloom_server._app import create_app
from inferloom_server._service import Served, Service
from inferloom_server._settings import Settings
from support import cli
from support.scripted import ScriptPlugin, WatchedBackend
from support.tiny_models import EOS, tiny_llama
from support.waiting import wait_for

HELLO = [{"role": "user", "content": "Hello"}]


class Client(httpx.Client):
    def __init__(self, url):
        # No test uses TLS, and loading the certificates takes longer than most of them.
        super().__init__(base_url=url, timeout=120, trust_env=False, verify=False)
        self.url = url

    def ok(self, path, **body):
        response = self.post(path, json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def refusal(self, path, status=400, /, **body):
        return error_of(self.post(path, json=body), status)

    def events(self, path, **body):
        """The events of a stream, which only for OpenAI's completions ends with [DONE]."""
        response = self.post(path, json=body | {"stream": True})
        assert response.status_code == 200, response.text
        assert response.headers["content-type"].startswith("text/event-stream")
        fields = (line.partition(": ") for line in response.text.splitlines())
        lines = [value for name, _, value in fields if name == "data"]
        if path.startswith("/v1") and path.endswith("completions"):
            assert lines.pop() == "[DONE]"
        return [json.loads(line) for line in lines]

    def metrics(self):
        from prometheus_client.parser import text_string_to_metric_families

        families = text_string_to_metric_families(self.get("/metrics").text)
        return {
            (sample.name, *sample.labels.values()) if sample.labels else sample.name: sample.value
            for family in families
            for sample in family.samples
        }

    def openai(self, kind="OpenAI", api_key="none"):
        import openai

        make_http = (
            openai.DefaultHttpxClient if kind == "OpenAI" else openai.DefaultAsyncHttpxClient
        )
        return getattr(openai, kind)(
            base_url=f"{self.url}/v1",
            api_key=api_key,
            max_retries=0,
            http_client=make_http(trust_env=False, verify=False),
        )

    def anthropic(self):
        import anthropic

        http = anthropic.DefaultHttpxClient(trust_env=False, verify=False)
        return anthropic.Anthropic(
            base_url=self.url, api_key="none", max_retries=0, http_client=http
        )

    def begin(self, path, body, *, declared=None):
        """Send a request by hand and return its socket, for clients that stall or leave."""
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        connection = socket.create_connection((self.base_url.host, self.base_url.port), timeout=30)
        head = f"POST {path} HTTP/1.1\r\nHost: test\r\nContent-Length: {declared or len(data)}"
        connection.sendall(head.encode() + b"\r\n\r\n" + data)
        return connection


def error_of(response, status):
    """The message of a response that has to be an error in OpenAI's shape."""
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    assert ("retry-after" in response.headers) == (status in (429, 503))
    return error["message"]


@contextlib.contextmanager
def serve(models, **settings):
    """Serve models, given by name, from this process. The client has the `service`."""
    service = Service(Settings(**settings))
    service.open(Served(name=name, model=model) for name, model in models.items())
    with (
        _listening.bind("127.0.0.1", 0) as listener,
        _listening.serving(create_app(service), listener, service.settings.timeout),
        Client(_listening.url_of(*listener.getsockname())) as client,
    ):
        client.service = service
        yield client


@contextlib.contextmanager
def launch(*arguments, seconds=120, **settings):
    """Run `inferloom serve` until the block ends. The client has the `process` and its `log()`."""
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("wb") as output:
        process = cli.start(
            "serve", "--port", 0, *arguments, stdout=output, stderr=output, **settings
        )
        log = Path(output.name).read_text
        try:
            wait_for(lambda: "Serving" in log() or process.poll() is not None, seconds)
            assert process.poll() is None, log()
            with Client(re.search(r"Serving .* at (\S+)", log())[1]) as client:
                client.process, client.log = process, log
                yield client
        finally:
            process.terminate()
            try:
                process.wait(60)
            finally:
                process.kill()


def scripted_llama(**geometry):
    """A tiny model of bytes that also takes the option `script`."""
    checkpoint = tiny_llama(vocabulary=True, **{"context": 2048} | geometry)
    return inferloom.load(checkpoint, threads=1, plugins=[ScriptPlugin()])


@contextlib.contextmanager
def serve_watched(**settings):
    """Serve a tiny model whose steps the client's `watch` can hold."""
    watch = WatchedBackend()
    checkpoint = tiny_llama(vocabulary=True, context=4096)
    with (
        inferloom.load(checkpoint, backend="watched", plugins=[watch, ScriptPlugin()]) as model,
        serve({"watched": model}, **settings) as client,
    ):
        client.watch, client.model = watch, model
        yield client


def saying(*parts):
    """A script of texts and token ids, and then the end token."""
    spelled = (part.encode() if isinstance(part, str) else [part] for part in parts)
    return [*(token for tokens in spelled for token in tokens), EOS]

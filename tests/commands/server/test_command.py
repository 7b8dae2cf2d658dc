import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from inferloom_server import _on_cluster, _running
from support import cli, serving
from support.serving import HELLO, error_of
from support.tiny_models import tiny_bert, tiny_llama, write_gguf
from support.waiting import wait_for

# With the option `gate`, each token takes 0.1 s until that file exists.
GATE_PLUGIN = """
import pathlib, time
import inferloom

class Gate(inferloom.Sampler):
    def __init__(self, path):
        self.path = pathlib.Path(path)

    def apply(self, logits):
        if not self.path.exists():
            time.sleep(0.1)

@inferloom.hookimpl
def inferloom_samplers():
    option = inferloom.Option(name="gate", type=str, help="Be slow until this file exists.")
    create = lambda options, _: options["gate"] and Gate(options["gate"])
    return [inferloom.SamplerKind(name="gate", order=-1, options=(option,), create=create)]
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("served")
    write_gguf(tiny_llama(vocabulary=True, context=2048), path / "llama.gguf")
    write_gguf(tiny_bert(vocabulary=True), path / "bert.gguf")
    (path / "gate.py").write_text(GATE_PLUGIN)
    return path


def test_a_llama_server_command_line_and_a_clean_drain(folder, tmp_path):
    (tmp_path / "keys").write_bytes(b"\xef\xbb\xbfone\r\n\r\n# old\r\ntwo\r\n")
    ignored = ["-ngl", "99", "-fa", "-b", "2048", "--jinja", "--metrics", "--embeddings"]
    flags = ["-np", 8, "-c", 1024, "-t", 1, "-n", 1000, "--temp", 0, "--alias", "chat", *ignored]
    flags += ["--api-key-file", tmp_path / "keys", "--plugin", folder / "gate.py"]
    flags += ["--drain-timeout", 600, "--template-variables", '{"enable_thinking": false}']
    slow = {"messages": HELLO, "ignore_eos": True, "gate": str(tmp_path / "open")}

    with (
        serving.launch("-m", folder / "llama.gguf", "-m", folder / "bert.gguf", *flags) as server,
        ThreadPoolExecutor() as pool,
    ):
        assert server.url.startswith("http://127.0.0.1:")
        error_of(server.get("/props", headers={"X-Api-Key": "# old"}), 401)
        server.headers["X-Api-Key"] = "one"
        listed = server.get("/v1/models").json()["data"]
        props = server.get("/props").json()
        running = pool.submit(server.events, "/v1/chat/completions", **slow)
        wait_for(lambda: server.metrics()["llamacpp:requests_processing"])

        server.process.send_signal(signal.SIGTERM)
        wait_for(lambda: server.get("/health").status_code == 503)
        assert "shutting down" in server.refusal("/completion", 503, prompt="x")
        (tmp_path / "open").touch()

        assert running.result()[-1]["timings"]["predicted_n"] == 1000
        assert server.process.wait(120) == 0
        log = server.log()

    assert {each["id"]: each["meta"]["n_ctx"] for each in listed} == {
        "chat": 1024,
        "bert.gguf": 256,
    }
    assert props["total_slots"] == 8
    assert props["default_generation_settings"]["params"]["temperature"] == 0
    notices = [line for line in log.splitlines() if "changes nothing" in line]
    flags = [flag for flag in ignored if flag.startswith("-")]
    assert all(flag in notice for flag, notice in zip(flags, notices, strict=True))
    assert "Traceback" not in log


def test_a_request_that_outlasts_the_drain_is_told_so(folder, tmp_path):
    flags = ["-t", 1, "--drain-timeout", 0, "--plugin", folder / "gate.py"]
    slow = {"prompt": "x", "ignore_eos": True, "gate": str(tmp_path / "never")}
    with (
        serving.launch("-m", folder / "llama.gguf", *flags) as server,
        ThreadPoolExecutor() as pool,
    ):
        whole = pool.submit(server.refusal, "/completion", 503, **slow)
        streamed = pool.submit(server.events, "/completion", **slow)
        wait_for(lambda: server.metrics()["llamacpp:requests_processing"] == 2)

        server.process.send_signal(signal.SIGINT)

        assert whole.result() == streamed.result()[-1]["error"]["message"]
        assert server.process.wait(120) == 0


@pytest.mark.parametrize(
    ("flags", "code", "words"),
    [
        (["-m", "no-such.gguf"], 1, "no-such.gguf"),
        (["-m", "llama.gguf", "-m", "llama.gguf"], 1, "Give each its own --alias"),
        (["-m", "llama.gguf", "-a", "one", "-a", "two"], 1, "2 aliases for 1"),
        (["-m", "llama.gguf", "--grammar", "root ::= nothing"], 1, "nothing"),
        (["-m", "llama.gguf", "--api-key", ""], 2, "would leave the server open"),
        (["-m", "llama.gguf", "--api-key", "clé"], 2, "ASCII"),
        (["-m", "llama.gguf", "--api-key-file", "no-such-file"], 1, "no-such-file"),
        (["-m", "llama.gguf", "--cors-origins", "site.test"], 2, "https://example.org"),
        (["-m", "llama.gguf", "--logprobs", 2], 2, "--logprobs sets no default"),
        (["-m", "llama.gguf", "--lora-scaled", "x.gguf:2"], 2, "--lora-scaled"),
    ],
)
def test_what_cannot_work_stops_the_start(folder, monkeypatch, flags, code, words):
    monkeypatch.chdir(folder)
    assert words in cli.refusal("serve", "--port", 0, "-t", 1, *flags, code=code)


def test_a_port_in_use(folder):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        message = cli.refusal("serve", "-m", folder / "llama.gguf", "--port", port)
    assert f"port {port}" in message and "--port" in message


def test_llama_servers_key_in_the_environment_is_never_ignored(folder, monkeypatch):
    given = []
    monkeypatch.setenv("LLAMA_API_KEY", "one,two words")
    monkeypatch.setattr(_running, "run", lambda models, settings, *_, **__: given.append(settings))
    cli.run("serve", "-m", folder / "llama.gguf")
    assert given[0].api_keys == ("one", "two words")


def test_on_a_cluster_it_says_what_a_timeout_does_not_cover(monkeypatch):
    monkeypatch.setattr(_on_cluster, "run", lambda *_, **__: None)
    serve = ["serve", "-m", "model.gguf", "--ray", "local"]
    assert "--timeout does not cut off" in cli.run(*serve, "--timeout", 60).err
    assert cli.run(*serve).err == ""


def test_without_the_extra_it_says_how_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert "--api-key" in cli.run("serve", "--help").out
    assert 'pip install ".[server]"' in cli.refusal("serve", "-m", "model.gguf")

"""The commands on one local cluster with two workers, which all these tests share."""

import contextlib
import ipaddress
import os
import secrets
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

import inferloom
from support import cli, serving
from support.serving import HELLO
from support.tiny_models import tiny_bert, tiny_llama, write_gguf
from support.waiting import wait_for

pytestmark = pytest.mark.reference

HOLD_A_LOCAL_CLUSTER = """
import sys, inferloom_command_kit
from inferloom_ray._cluster import connect
with connect("local", 2, {"threads": 1}):
    import ray
    inferloom_command_kit.print_line(ray.get_runtime_context().gcs_address)
    sys.stdin.read()
"""

# Ray prints a message at once, but holds its repeats back until it shuts down.
WRITE_IN_EACH_WAY_THAT_RAY_DOES = """
import os, subprocess, sys, threading, click, inferloom_command_kit
from inferloom_ray._cluster import connect

def listen():
    from ray._private.worker import print_to_stdstream
    for number in (1, 2):
        message = {"lines": [f"Task {number} failed"], "pid": "raylet", "is_err": False}
        print_to_stdstream(message, ignore_prefix=False)

with connect(sys.argv[1], None, {"threads": 1}):
    inferloom_command_kit.print_line("first result")
    listener = threading.Thread(target=listen)
    listener.start()
    listener.join()
    print("by print")
    click.echo("by click")
    os.write(1, b"by native code")
    subprocess.run([sys.executable, "-c", "print('by a child')"])
inferloom_command_kit.print_line("last result")
"""

SERVE_ON_ANOTHER_PORT = """
import sys
from inferloom_ray._cluster import connect
with connect(sys.argv[1], None, {"threads": 1}) as workers:
    address = {"host": "127.0.0.1", "port": 0}
    with workers.serve(None, **address, max_requests=1, drain_seconds=0):
        pass
"""

# With the option `witness`, a process leaves its id in that folder. The first to meet a prompt
# that starts with "!" waits for a second process, and then kills itself.
WITNESS_PLUGIN = """
import os, pathlib, signal, time
import inferloom

def create(options, context):
    if options["witness"]:
        folder = pathlib.Path(options["witness"])
        (folder / f"{os.getpid()}.pid").touch()
        if context.prompt[0] == ord("!") and not (folder / "killed").exists():
            while len(list(folder.glob("*.pid"))) < 2:
                time.sleep(0.05)
            (folder / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)

@inferloom.hookimpl
def inferloom_samplers():
    option = inferloom.Option(name="witness", type=str, help="A folder.")
    return [inferloom.SamplerKind(name="witness", order=1, options=(option,), create=create)]
"""

# Fails for the message "b" until a file exists.
FUSSY_PLUGIN = """
import os
import inferloom

def create(options, context):
    if ord("b") in context.prompt and not os.path.exists({path!r}):
        raise KeyError("b")

@inferloom.hookimpl
def inferloom_samplers():
    return [inferloom.SamplerKind(name="fussy", order=1, options=(), create=create)]
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("ray")
    write_gguf(tiny_llama(vocabulary=True, context=2048), path / "llama.gguf")
    write_gguf(tiny_bert(vocabulary=True), path / "bert.gguf")
    (path / "witness.py").write_text(WITNESS_PLUGIN)
    lines = [f"Line {number} " + "ab" * (number % 7) for number in range(60)]
    lines[9], lines[20], lines[25] = "", "q" * 3000, "!"
    (path / "lines.txt").write_text("\n".join(lines))
    return path


class LocalCluster:
    def __init__(self, process, folder, environment):
        self.process = process
        self.address = process.stdout.readline().strip()
        self.flags = ["--ray", self.address, "--workers", 2]
        # Relative paths have to work, although workers run in another folder.
        self.settings = {"cwd": folder, "env": environment}

    def run(self, *arguments, code=0):
        process = cli.start(*arguments, *self.flags, text=True, **self.settings)
        try:
            out, err = process.communicate(timeout=300)
        finally:
            process.kill()
        assert process.returncode == code, err
        return cli.Outcome(code, out, err)

    def run_python(self, source):
        program = [sys.executable, "-c", source, self.address]
        return subprocess.run(program, capture_output=True, text=True, timeout=300, **self.settings)


@pytest.fixture(scope="module")
def cluster(folder):
    environment = os.environ | {"RAY_AUTH_TOKEN": secrets.token_hex(32)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    holder = [sys.executable, "-c", HOLD_A_LOCAL_CLUSTER]
    with subprocess.Popen(holder, env=environment, **pipes) as process:
        # What joins a cluster has to be told that this one is on loopback and reports nothing.
        joining = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
        yield LocalCluster(process, folder, environment | joining)


@pytest.fixture(autouse=True)
def in_folder(folder, monkeypatch):
    monkeypatch.chdir(folder)


def check_that_it_keeps_to_this_machine(cluster):
    import psutil

    addresses, programs = set(), []
    for child in psutil.Process(cluster.process.pid).children(recursive=True):
        # The files of a process that is ending belong to root.
        with contextlib.suppress(psutil.NoSuchProcess, psutil.AccessDenied):
            programs += child.cmdline()
            addresses |= {each.laddr.ip for each in child.net_connections()}
    assert addresses
    assert all(ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in addresses)
    assert not any("UsageStatsHead" in part for part in programs)


def test_results_alone_reach_standard_output(cluster):
    done = cluster.run_python(WRITE_IN_EACH_WAY_THAT_RAY_DOES)

    assert done.stdout == "first result\nlast result\n"
    for words in ("Task 1", "Task 2", "by print", "by click", "by native code", "by a child"):
        assert words in done.stderr
    assert "Traceback" not in done.stderr


def test_generate_equals_one_process_although_a_worker_is_killed(cluster, tmp_path):
    command = ["generate", "-m", "llama.gguf", "--lines", "lines.txt", "-n", 8, "-s", 1, "--json"]
    expected = cli.run(*command, "-t", 1, code=1)

    actual = cluster.run(*command, "--plugin", "witness.py", "--witness", tmp_path, code=1)

    assert actual.out == expected.out
    assert [record["index"] for record in actual.records if "error" in record] == [20]
    assert (tmp_path / "killed").exists()
    assert len(list(tmp_path.glob("*.pid"))) >= 2


def test_resume_on_the_cluster_runs_a_failed_input_again(cluster, tmp_path):
    mended, output = tmp_path / "mended", tmp_path / "out.csv"
    command = ["chat", "-m", "llama.gguf", "--csv", tmp_path / "in.csv", "-n", 4, "-s", 1]
    (tmp_path / "in.csv").write_text("id,text\n1,a\n2,b\n")
    (tmp_path / "fussy.py").write_text(FUSSY_PLUGIN.format(path=str(mended)))
    cli.run(*command, "-t", 1, "-o", tmp_path / "expected.csv")
    command += ["--plugin", tmp_path / "fussy.py", "-o", output, "--resume"]
    assert "1 of 2 inputs failed" in cluster.run(*command, code=1).err
    mended.touch()

    cluster.run(*command)

    assert output.read_bytes() == (tmp_path / "expected.csv").read_bytes()


def test_embed_resumes_on_the_cluster_what_one_process_began(cluster, tmp_path):
    command = ["embed", "-m", "bert.gguf", "--lines", "lines.txt", "--truncate", "-o"]
    output = tmp_path / "vectors.npy"
    cli.run(*command, output, "-t", 1)
    expected = output.read_bytes()
    output.write_bytes(expected[: len(expected) // 4])

    outcome = cluster.run(*command, output, "--resume")

    assert output.read_bytes() == expected
    assert "Resuming after 14 of 60 inputs." in outcome.err


def test_perplexity_equals_one_process(cluster):
    command = ["perplexity", "-m", "llama.gguf", "-f", "lines.txt", "-c", 64, "--json"]
    expected = cli.run(*command, "-t", 1)
    assert cluster.run(*command).out == expected.out
    assert expected.records[0]["chunks"] > 50


def test_a_model_that_cannot_load_gets_its_usual_message(cluster):
    command = ["embed", "-m", "no-such.gguf", "--lines", "lines.txt"]
    assert cluster.run(*command, code=1).err.endswith(cli.refusal(*command))


def test_replicas_serve_the_same_routes_and_outlive_one_of_them(cluster, tmp_path):
    options = {"seed": 1, "max_tokens": 8, "ignore_eos": True}
    with inferloom.load("llama.gguf", threads=1) as model:
        expected = model.chat(HELLO, **options).text
    flags = ["-m", "llama.gguf", "--plugin", "witness.py", "--api-key", "key", *cluster.flags]
    body = {"messages": HELLO, "witness": str(tmp_path), **options}

    def answer(_=None):
        events = server.events("/v1/chat/completions", **body)
        return "".join(event["choices"][0]["delta"].get("content", "") for event in events)

    def replicas_seen():
        return {int(path.stem) for path in tmp_path.glob("*.pid")}

    def both_answer_alike():
        with ThreadPoolExecutor(8) as pool:
            assert set(pool.map(answer, range(32))) == {expected}
        return len(replicas_seen()) == 2

    def is_replaced():
        """Until then, a request may still be sent to the dead one."""
        time.sleep(0.1)  # leaves the cores to the replica that is starting
        with contextlib.suppress(httpx.TransportError):
            server.post("/v1/chat/completions", json=body)
        return len(replicas_seen()) == 3

    with serving.launch(*flags, seconds=300, **cluster.settings) as server:
        server.refusal("/v1/chat/completions", 401, **body)
        server.headers["X-Api-Key"] = "key"
        assert "<title>inferloom</title>" in server.get("/").text
        assert "empty" in server.refusal("/completion", prompt="")
        wait_for(both_answer_alike)
        check_that_it_keeps_to_this_machine(cluster)

        os.kill(replicas_seen().pop(), signal.SIGKILL)
        refused = cluster.run_python(SERVE_ON_ANOTHER_PORT)
        wait_for(is_replaced, seconds=300)

        assert f"with --host 127.0.0.1 --port {server.base_url.port}." in refused.stderr
        assert {answer() for _ in range(8)} == {expected}
        server.process.terminate()
        assert server.process.wait(120) == 0

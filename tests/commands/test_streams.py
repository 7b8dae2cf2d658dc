"""Every byte of a result arrives or the command fails, and a lost message stops nothing."""

import fcntl
import json
import os
import resource
import subprocess

import pytest

from support import cli

UNBUFFERED = {**os.environ, "PYTHONUNBUFFERED": "1"}


@pytest.mark.parametrize("ending", [["-p", "cat", "-p", "dog"], ["--help"]])
def test_a_write_that_is_cut_short_is_a_failure(tiny, tmp_path, ending):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))

    with (tmp_path / "out").open("wb") as out:
        settings = {"stdout": out, "env": UNBUFFERED, "preexec_fn": limit}
        process = cli.start("embed", "-m", tiny.bert, *ending, **settings)
        assert b"File too large" in process.communicate(timeout=120)[1]
    assert process.returncode == 1


def test_a_pipe_that_does_not_block_gets_everything(tiny):
    reader, writer = os.pipe()
    fcntl.fcntl(writer, fcntl.F_SETFL, os.O_NONBLOCK)
    text = "a" * 100_000  # its ids are one write, several times what a pipe holds
    arguments = ["tokenize", "-m", tiny.llama, "--ids", "-p", text]
    with cli.start(*arguments, stdout=writer, env=UNBUFFERED) as process:
        os.close(writer)
        with os.fdopen(reader, "rb") as pipe:
            assert json.load(pipe) == [97] * len(text)
    assert process.returncode == 0


@pytest.mark.parametrize("before", [None, lambda: os.close(2)], ids=["no reader", "closed"])
def test_a_closed_stderr_stops_nothing(tiny, saved, tmp_path, before):
    reader, writer = os.pipe()
    os.close(reader)
    out = tmp_path / "out.jsonl"
    arguments = ["-m", tiny.bert, "--lines", saved(f"{'x' * 300}\na\nb\n"), "-o", out, "--progress"]
    streams = {"stdout": subprocess.DEVNULL, "stderr": writer, "preexec_fn": before}
    process = cli.start("embed", *arguments, **streams)
    os.close(writer)

    assert process.wait(120) == 1  # for the line that is too long
    assert [json.loads(line)["index"] for line in out.read_text().splitlines()] == [0, 1, 2]

"""Runs the `inferloom` program: inside this process, which is quick, or as a process of its own."""

import contextlib
import io
import json
import subprocess
import sys

import attrs
import click

from inferloom._cli import _take_plugins, main

PROGRAM = [sys.executable, "-m", "inferloom"]


@attrs.frozen
class Outcome:
    code: int
    out: str
    err: str

    @property
    def records(self):
        """The JSON value on each line of stdout. NaN and Infinity are no JSON."""
        return [json.loads(line, parse_constant=_refuse) for line in self.out.splitlines()]


def _refuse(constant):
    raise ValueError(f"{constant} is not JSON")


def run(*arguments, stdin=b"", code=0):
    """Run a command in this process and check its exit code."""
    data = stdin.encode() if isinstance(stdin, str) else stdin
    out, err = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in range(2))
    real_stdin, sys.stdin = sys.stdin, io.TextIOWrapper(io.BufferedReader(io.BytesIO(data)))
    try:
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            exit_code = main([str(argument) for argument in arguments])
    finally:
        sys.stdin = real_stdin
    outcome = Outcome(exit_code, out.buffer.getvalue().decode(), err.buffer.getvalue().decode())
    assert outcome.code == code, outcome
    return outcome


def refusal(*arguments, stdin=b"", code=1):
    """The message of a command that has to fail with no result. 2 is the code for bad usage."""
    outcome = run(*arguments, stdin=stdin, code=code)
    assert outcome.out == ""
    return outcome.err


def parse(arguments, registry):
    """Check a command's flags and their values, and run nothing."""
    name, *others = _take_plugins(arguments)[1]
    with contextlib.suppress(click.exceptions.Exit):  # from --help
        registry.commands[name].build(registry).make_context(name, others)


def start(*arguments, **settings):
    """Start a command as a process, with pipes for its output unless `settings` say otherwise."""
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([*PROGRAM, *map(str, arguments)], **pipes | settings)

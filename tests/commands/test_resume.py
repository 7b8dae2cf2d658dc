"""An interrupted run is finished to the same bytes, and never mixed with a different one."""

import fcntl
import shutil
import signal
import time
from pathlib import Path

import pytest

from support import cli

VERSION_1 = Path(__file__).parent / "resume_version_1"
# Only this backend promises the same bits however the inputs fall into batches.
EXACT = ("--backend", "cpu", "-t", 1)
LINES = f"one\n{'x' * 300}\n\ntwo\nthree\n"


def journal_of(out):
    return out.with_name(f".{out.name}.resume")


def interrupt(out, size):
    """Leave a finished output as a kill would have after `size` bytes."""
    out.write_bytes(out.read_bytes()[:size])
    journal_of(out).write_text(journal_of(out).read_text().removesuffix("finished\n"))


@pytest.fixture
def unfinished(tiny, saved, tmp_path):
    """The arguments of a run that has written one line and a little more, and its output."""
    out = tmp_path / "out.jsonl"
    arguments = {"-m": tiny.llama, "--lines": saved("a\nb\nc\n"), "-o": out, "-n": 4, "-s": 1}
    cli.run("generate", *flat(arguments))
    interrupt(out, out.read_bytes().index(b"\n") + 5)
    return arguments, out


def flat(arguments):
    return [part for pair in arguments.items() for part in pair]


@pytest.mark.parametrize(
    ("command", "kind", "name"),
    [
        (["generate", "-n", 5, "-s", 1], "llama", "out.txt"),
        (["chat", "-n", 5, "-s", 1, "--logprobs", 1], "llama", "out.jsonl"),
        (["embed"], "bert", "out.jsonl"),
        (["embed"], "bert", "out.npy"),
    ],
)
def test_resume_from_any_byte_gives_the_same_file(tiny, saved, tmp_path, command, kind, name):
    out = tmp_path / name
    arguments = [
        *command,
        "-m",
        getattr(tiny, kind),
        "--lines",
        saved(LINES),
        *EXACT,
        "-o",
        out,
        "--resume",
    ]
    cli.run(*arguments, code=1)
    whole = out.read_bytes()

    for size in (0, 1, len(whole) // 3, len(whole) * 2 // 3, len(whole) - 1, len(whole)):
        interrupt(out, size)
        assert "1 of 5 inputs failed" in cli.run(*arguments, code=1).err
        assert out.read_bytes() == whole


@pytest.mark.parametrize(
    ("command", "kind", "name", "count"),
    [
        (["generate", "-n", 8, "-s", 1], "llama", "out.jsonl", 500),
        (["embed"], "bert", "o.npy", 3000),
    ],
)
def test_kill_9_and_resume_gives_the_same_file(tiny, saved, tmp_path, command, kind, name, count):
    lines = saved("".join(f"text {number}\n" for number in range(count)))
    arguments = [*command, "-m", getattr(tiny, kind), "--lines", lines, *EXACT, "-o"]
    out, unbroken = tmp_path / name, tmp_path / f"unbroken-{name}"
    cli.run(*arguments, unbroken)

    with cli.start(*arguments, out) as process:
        while process.poll() is None and not (out.exists() and out.stat().st_size > 1000):
            time.sleep(0.001)
        process.kill()

    assert process.returncode == -signal.SIGKILL
    assert out.stat().st_size < unbroken.stat().st_size
    assert "Resuming after" in cli.run(*arguments, out, "--resume").err
    assert out.read_bytes() == unbroken.read_bytes()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"-s": 2}, "seed was 1 and is now 2"),
        ({"--temp": 0}, "temperature was not set and is now 0.0"),
        ({"--template": "x{}"}, "template was '{}'"),
        ({"--quantize": "q8_0"}, "quantize was not set"),
        ({"-c": 128}, "context was 256"),
        ({"-ctk": "f32"}, "cache_type_k was 'f16'"),
    ],
)
def test_resume_refuses_other_settings(unfinished, change, cause):
    arguments, out = unfinished
    before = out.read_bytes()
    assert cause in cli.refusal("generate", *flat(arguments | change), "--resume")
    assert out.read_bytes() == before


def test_resume_knows_model_and_input_by_content(tiny, unfinished, tmp_path, saved):
    arguments, out = unfinished
    moved = tmp_path / "model.gguf"
    again = ["generate", *flat(arguments | {"-m": moved, "-t": 1}), "--resume"]

    shutil.copy(tiny.other_llama, moved)
    assert "a different model" in cli.refusal(*again)
    shutil.copy(tiny.llama, moved)
    saved("a\nb\nd\n")
    assert "different input" in cli.refusal(*again)
    saved("a\nb\nc\n")
    assert "command was 'generate'" in cli.refusal("chat", *again[1:])
    piped = flat(arguments | {"-m": moved, "--lines": "-"})
    outcome = cli.run("generate", *piped, "--resume", stdin="a\r\nb\r\nc")
    assert "Resuming after 1 of 3" in outcome.err
    assert len(out.read_text().splitlines()) == 3


def test_unfinished_output_is_not_overwritten_by_accident(unfinished):
    arguments, out = unfinished
    assert "Add --resume" in cli.refusal("generate", *flat(arguments))
    out.unlink()
    cli.run("generate", *flat(arguments | {"-s": 2}))
    cli.run("generate", *flat(arguments | {"-s": 3}))


def test_run_that_cannot_start_leaves_the_disk_as_it_was(tiny, saved, tmp_path):
    lines, old = saved("a\n"), saved("precious\n", "old.txt")
    for out in (old, tmp_path / "new.txt"):
        assert "cannot generate" in cli.refusal(
            "generate", "-m", tiny.bert, "--lines", lines, "-o", out
        )
    assert sorted(tmp_path.iterdir()) == [lines, old]
    assert old.read_text() == "precious\n"


@pytest.mark.parametrize(
    ("journal", "cause"),
    [
        (None, "is missing"),
        ("", "is damaged"),
        ('{"version": 1}\n', "is damaged"),
        ('{"version": 2}\n', "version 2"),
    ],
)
def test_resume_needs_a_sound_journal(unfinished, journal, cause):
    arguments, out = unfinished
    journal_of(out).unlink()
    if journal is not None:
        journal_of(out).write_text(journal)
    assert cause in cli.refusal("generate", *flat(arguments), "--resume")


def test_two_runs_never_share_an_output(unfinished):
    arguments, out = unfinished
    with out.open("rb") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert "Another run" in cli.refusal("generate", *flat(arguments), "--resume")


def test_journal_of_version_1_still_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(VERSION_1, tmp_path / "run"))
    stored = Path("out.jsonl").read_text().splitlines()
    arguments = "-m model.bin --backend numpy --lines lines.txt -o out.jsonl -n 3 --temp 0 --resume"

    outcome = cli.run("generate", *arguments.split(), code=1)

    assert "Resuming after 2 of 4" in outcome.err
    assert "1 of 4 inputs failed" in outcome.err
    lines = Path("out.jsonl").read_text().splitlines()
    assert (lines[:2], len(lines)) == (stored[:2], 4)

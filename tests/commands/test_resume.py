"""An interrupted run is finished to the same bytes, and never mixed with a different one."""

import fcntl
import json
import shutil
import signal
import time
from pathlib import Path

import pytest

from inferloom.registry import discover
from inferloom_command_kit import ModelOptions
from inferloom_commands._identity import fingerprint
from support import assets, cli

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
        (["generate", "-n", 5, "-s", 1, "-l", "10+5", "-l", "34+5"], "llama", "out.csv"),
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
        ('{"version": 2}\n', "is damaged"),
        ('{"version": 3}\n', "version 3"),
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


@pytest.mark.parametrize(("version", "indices"), [(1, [0, 1, 2, 3]), (2, [0, 1, 2])])
def test_blank_json_lines_count_as_they_did_when_the_run_began(
    tmp_path, monkeypatch, version, indices
):
    monkeypatch.chdir(shutil.copytree(VERSION_1.with_name("resume_json_lines"), tmp_path / "run"))
    out = Path(f"version_{version}.jsonl")
    arguments = f"--backend numpy --jsonl lines.jsonl -o {out} -n 3 --temp 0 --resume"

    outcome = cli.run("generate", "-m", VERSION_1 / "model.bin", *arguments.split())

    assert f"Resuming after 2 of {len(indices)}" in outcome.err
    records = list(map(json.loads, out.read_text().splitlines()))
    assert [record["index"] for record in records] == indices
    assert [record["id"] for record in records if "id" in record] == [1, 2, 3]


def test_an_output_of_version_1_is_finished_as_json_although_it_is_named_csv(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(VERSION_1.with_name("resume_json_lines"), tmp_path / "run"))
    stored, out = Path("version_1.jsonl"), Path("out.csv")
    stored.rename(out)
    journal_of(stored).rename(journal_of(out))
    arguments = f"--backend numpy --jsonl lines.jsonl -o {out} -n 3 --temp 0 --resume"

    cli.run("generate", "-m", VERSION_1 / "model.bin", *arguments.split())

    assert [json.loads(line)["index"] for line in out.read_text().splitlines()] == [0, 1, 2, 3]


@pytest.mark.reference
@pytest.mark.parametrize(
    ("model", "released"),
    [
        (assets.SMOLLM2, "9236cc9075268b8b"),
        (assets.T5_SMALL, "fb6978e7e3d4313d"),
        (assets.MINILM, "78e88fdd22b13e5c"),
    ],
)
def test_a_folder_is_the_model_that_the_first_release_recorded(model, released):
    """The hash covers a folder's translated keys, which the GGUF fixtures above cannot show."""
    options = ModelOptions(source=str(assets.hub_folder(model)), keywords={})
    assert fingerprint(options, discover()).startswith(released)


def test_output_stays_if_its_journal_cannot_be_written(tiny, saved, tmp_path):
    out = saved("precious\n", "out.jsonl")
    journal_of(out).symlink_to(tmp_path / "no" / "folder")  # this stops root too
    assert "Cannot write" in cli.refusal("embed", "-m", tiny.bert, "--lines", saved("a"), "-o", out)
    assert out.read_text() == "precious\n"


# While FAULT names an exception, the sampler raises it for the prompt "b".
FAULTY_PLUGIN = """
import os
import inferloom
from inferloom.errors import BackendError

class Faulty(inferloom.Sampler):
    def __init__(self, prompt):
        self.prompt = list(prompt)

    def apply(self, logits):
        if self.prompt == [98] and (name := os.environ.get("FAULT")):
            raise {each.__name__: each for each in (KeyError, MemoryError, BackendError)}[name]("x")

@inferloom.hookimpl
def inferloom_samplers():
    create = lambda options, context: Faulty(context.prompt)
    return [inferloom.SamplerKind(name="faulty", order=-1, options=(), create=create)]
"""


@pytest.mark.parametrize(
    ("fault", "name"),
    [
        ("KeyError", "out.jsonl"),
        ("MemoryError", "out.csv"),
        ("BackendError", "out.txt"),
    ],
)
def test_resume_runs_again_what_failed_through_no_fault_of_the_input(
    tiny, saved, tmp_path, monkeypatch, fault, name
):
    plugin, lines = saved(FAULTY_PLUGIN, "faulty.py"), saved("a\nb\nc\nb\nd\n")
    arguments = ["generate", "-m", tiny.llama, "--plugin", plugin, "--lines", lines, *EXACT]
    arguments += ["-n", 4, "-s", 1, "--resume", "-o"]
    out, unbroken = tmp_path / name, tmp_path / f"unbroken-{name}"
    cli.run(*arguments, unbroken)
    monkeypatch.setenv("FAULT", fault)
    for _ in range(2):
        assert "2 of 5 inputs failed" in cli.run(*arguments, out, code=1).err
    interrupt(out, out.stat().st_size - 1)
    monkeypatch.delenv("FAULT")

    assert "Trying again" in cli.run(*arguments, out).err

    assert out.read_bytes() == unbroken.read_bytes()
    assert "Trying again" not in cli.run(*arguments, out).err

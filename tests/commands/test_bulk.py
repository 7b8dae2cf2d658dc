"""One output line for each input, in order, in flat memory."""

import codecs
import gzip
import json
import os
import re
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from inferloom.errors import InvalidInput
from inferloom_command_kit import LocalRunner
from inferloom_commands import _bulk, _job
from inferloom_commands._inputs import Item
from support import cli
from support.tiny_models import tiny_bert, write_gguf

SEEDED = ("-n", 6, "-s", 1, "-t", 1)


def test_blank_and_failed_lines_keep_their_places(tiny, api, saved):
    lines = ["one", "", "x" * 300, " \t", "{two}"]
    arguments = ["generate", "-m", tiny.t5, "--lines", saved("\n".join(lines)), *SEEDED]

    outcome = cli.run(*arguments, "--template", r"<2de>\t{}", "--json", code=1)

    one, two = api(tiny.t5).generate(["<2de>\tone", "<2de>\t{two}"], max_tokens=6)
    assert [each["index"] for each in outcome.records] == [0, 1, 2, 3, 4]
    assert [each["tokens"] for each in outcome.records] == [one.tokens, [], [], [], two.tokens]
    assert ["error" in each for each in outcome.records] == [False, False, True, False, False]
    assert outcome.records[2]["finish_reason"] == "error"
    assert "(line 3): 307" in outcome.err
    assert "1 of 5 inputs failed" in outcome.err


@pytest.mark.parametrize(("byte", "shown"), [(10, r"\n"), (13, r"\r"), (12, r"\x0c"), (92, r"\\")])
def test_plain_answer_stays_on_its_line(tiny, byte, shown):
    arguments = ["-m", tiny.llama, "--lines", "-", "-n", 2, "-l", f"{byte}+100"]
    assert cli.run("generate", *arguments, stdin="a\n\nb\n").out == f"{shown * 2}\n\n{shown * 2}\n"


@pytest.mark.parametrize(
    "data",
    [
        codecs.BOM_UTF8 + "é\u2028a\r\n\r\nb\r\n".encode(),
        "é\u2028a\r\n\r\nb".encode("utf-16"),
        "é\u2028a\r\rb\r".encode(),
    ],
)
def test_lines_are_read_as_people_save_them(tiny, saved, data):
    arguments = ["generate", "-m", tiny.llama, "--json", *SEEDED, "--lines"]
    expected = cli.run(*arguments, saved("é\u2028a\n\nb\n")).records
    assert [each.get("prompt_tokens") for each in expected] == [6, None, 1]
    assert cli.run(*arguments, saved(data)).records == expected


def test_wrong_encoding_is_found_before_any_work(tiny, saved):
    lines = saved(b"fine\n" * 5000 + "café\n".encode("cp1252"))
    message = cli.refusal("embed", "-m", tiny.bert, "--lines", lines)
    assert "line 5,001 has the byte 0xE9. Save it as UTF-8" in message


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ('[{"text": "a"}, {"text": "b"}]', "holds a JSON array"),
        ('\n[\n  "a"\n]\n', "holds a JSON array"),
        (gzip.compress(b'"a"\n', mtime=0), "compressed with gzip"),
    ],
)
def test_a_file_of_another_kind_is_named(tiny, saved, data, cause):
    assert cause in cli.refusal("embed", "-m", tiny.bert, "--jsonl", saved(data))


def test_a_blank_json_line_is_no_record(tiny, saved, tmp_path):
    out = tmp_path / "out.npy"
    lines = saved('\n"a"\n \n7\n"b"\n\n')
    outcome = cli.run("embed", "-m", tiny.bert, "--jsonl", lines, "-o", out, code=1)
    assert np.isnan(np.load(out)[:, 0]).tolist() == [False, True, False]
    assert "index 1 (line 4)" in outcome.err


@pytest.mark.parametrize("counted", [1, 3])
def test_input_that_changes_during_the_run_is_an_error(tiny, saved, monkeypatch, counted):
    monkeypatch.setattr(_bulk, "count_and_hash", lambda inputs: (counted, ""))
    lines = saved("a\nb\n")
    arguments = ["-m", tiny.bert, "--lines", lines, "-o", lines.with_suffix(".npy")]
    assert "changed while" in cli.refusal("embed", *arguments)


def test_ids_pass_through_and_each_bad_line_says_why(tiny, saved):
    cases = [
        ('{"id": "é\\u2028\\ud800", "text": "a"}', "é\u2028\ud800", None),
        ('{"id": 12345678901234567890123, "prompt": "a", "x": 1}', 12345678901234567890123, None),
        ('\ufeff{"id": {"k": [null]}, "input": "a"}', {"k": [None]}, None),
        ('"a"', None, None),
        ('{"id": 1, "body": "a"}', 1, "has 'id', 'body'. Choose a key with --field"),
        ('{"id": 2, "text": "a", "prompt": "b"}', 2, "exactly one"),
        ('{"id": 3, "text": null}', 3, "must be a string"),
        ('{"id": 4, "text": "\\ud800"}', 4, "surrogate"),
        ('{"id": NaN, "text": "a"}', None, "valid JSON"),
        ("[1]", None, "object or string"),
        ("a", None, "--lines takes plain text"),
        ("[" * 100_000, None, "nested too deeply"),
    ]
    path = saved("".join(f"{line}\n" for line, _, _ in cases))

    records = cli.run("embed", "-m", tiny.bert, "--jsonl", path, code=1).records

    for record, (_, id, cause) in zip(records, cases, strict=True):
        assert record.get("id") == id
        assert (record["embedding"] is None) == ("error" in record) == (cause is not None)
        assert (cause or "") in record.get("error", "")


def test_field_chooses_the_key(tiny, saved):
    arguments = ["generate", "-m", tiny.llama, *SEEDED, "--field", "body", "--jsonl"]
    (record,) = cli.run(*arguments, saved('{"text": "a", "body": "four"}')).records
    assert record["prompt_tokens"] == 4


def test_output_file_progress_bar_and_format_by_suffix(tiny, saved, tmp_path):
    arguments = ["generate", "-m", tiny.llama, "--lines", saved("a\nb\n"), *SEEDED]
    out = tmp_path / "out.jsonl"

    outcome = cli.run(*arguments, "-o", out, "--progress")

    assert outcome.out == ""
    assert "2/2" in outcome.err
    printed = cli.run(*arguments, "--json")
    assert out.read_text() == printed.out
    assert "2/2" not in printed.err


def test_output_may_be_a_named_pipe(tiny, saved, tmp_path):
    pipe, received = tmp_path / "pipe", []
    os.mkfifo(pipe)
    reader = threading.Thread(target=lambda: received.append(pipe.read_text()), daemon=True)
    reader.start()
    cli.run("embed", "-m", tiny.bert, "--lines", saved("a\nb\n"), "-o", pipe)
    reader.join(60)
    assert [json.loads(line)["index"] for line in received[0].splitlines()] == [0, 1]
    assert pipe.is_fifo()


@given(st.text("tbe", max_size=40), st.integers(1, 6), st.integers(1, 9))
def test_order_holds_however_far_the_model_reads_ahead(kinds, ahead, limit):
    """Texts, blank lines and bad lines, of which only so many may wait in memory."""
    read = 0

    def items():
        nonlocal read
        for read, kind in enumerate(kinds, 1):
            error = InvalidInput("e") if kind == "e" else None
            yield Item(index=read - 1, is_blank=kind == "b", error=error)

    def compute(model, items):
        held = []
        for item in items:
            held.append({"kind": "t", "of": item.index})
            if len(held) == ahead:
                yield held.pop(0)
        yield from held

    job = _job.Job(compute=compute, failed={"kind": "e"}, blank={"kind": "b"})
    seen = ""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_job, "_MAX_WAITING", limit)
        for record in job.records(LocalRunner(None), items()):
            assert record["index"] == record.get("of", len(seen)) == len(seen) >= read - limit
            seen += record["kind"]
    assert seen == kinds


@pytest.mark.slow
@pytest.mark.parametrize("name", ["out.npy", "out.jsonl"])
def test_100_000_texts_take_no_more_memory_than_35_000(saved, tmp_path, name):
    model = write_gguf(tiny_bert(vocabulary=True, layers=1), tmp_path / "model.gguf")
    out = tmp_path / name

    def peak_megabytes(count):
        lines = saved("".join(f"text {number}\n" for number in range(count)))
        with cli.start("embed", "-m", model, "-t", 1, "--lines", lines, "-o", out) as process:
            peak = 0
            while process.poll() is None:
                # getrusage would count the memory of this process too, from before the exec.
                status = Path(f"/proc/{process.pid}/status").read_text()
                peak = max([peak, *map(int, re.findall(r"VmHWM:\s*(\d+)", status))])
                time.sleep(0.05)
        assert process.returncode == 0
        return peak / 1024

    # Each text brings a new word, and the tokenizer's cache of them is full at 32,768.
    few, many = peak_megabytes(35_000), peak_megabytes(100_000)

    print(f"peak memory: {few:.1f} MB for 35,000 texts, {many:.1f} MB for 100,000")
    assert 0 < many < few + 5  # the further vectors alone would take 16 MB
    rows = np.load(out) if name.endswith("npy") else out.read_bytes().splitlines()
    assert len(rows) == 100_000

"""`tokenize`, `info`, `plugins` and `bench`."""

import collections
import itertools
import struct
import sys
import time

import attrs
import pytest

import inferloom_command_kit
from inferloom import registry
from inferloom._plugins import discovery
from support import cli
from support.scripted import WatchedBackend
from support.tiny_models import BOS, EOS, tiny_llama


def test_tokenize(tiny):
    def printed(*flags):
        return cli.run("tokenize", "-m", tiny.bert, *flags)

    assert printed("-p", "aé", "--json").records[0]["tokens"] == [BOS, 97, 0xC3, 0xA9, EOS]
    assert printed("-p", "ab", "-p", "c", "--ids", "--no-bos").out == "[97, 98]\n[99]\n"
    assert printed("-p", "</s>", "--count").out == "6\n"
    assert printed("-p", "</s>", "--count", "--parse-special").out == "3\n"
    assert printed("-p", f"[97, 195 169,{EOS}]", "--decode").out == "aé</s>\n"
    pieces = [line.split(" -> ")[1] for line in printed("-p", r"\né").out.splitlines()]
    assert pieces == ["'<s>'", r"'\n'", r"'\xc3'", r"'\xa9'", "'</s>'"]
    no_start = ["--override-kv", "tokenizer.ggml.add_bos_token=bool:false"]
    assert printed("-p", "a", "--ids", *no_start).records == [[97, EOS]]


@pytest.mark.parametrize("kind", ["llama", "t5", "bert", "reranker"])
def test_info_agrees_with_the_loaded_model(tiny, api, kind):
    path = getattr(tiny, kind)
    (shown,) = cli.run("info", "-m", path, "--json", "--tensors", "--metadata").records
    loaded = attrs.asdict(api(path).info) | {"jobs": list(api(path).info.jobs)}
    for key in ("architecture", "jobs", "context", "parameters", "weight_bytes", "embedding_width"):
        assert shown[key] == loaded[key]
    assert shown["has_chat_template"] == (kind == "llama")
    assert shown["tensors"]["token_embd.weight"]["shape"] == [262, 64]
    assert shown["metadata"]["general.architecture"] == shown["architecture"]
    text = cli.run("info", "-m", path, "--tensors", "--metadata").out
    assert f"{shown['parameters']:,}" in text
    assert "(262 items)" in text


def test_info_lists_the_tensors_of_a_model_that_no_plugin_runs(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "novel"}')
    header = b'{"wte.weight": {"dtype": "F32", "shape": [2, 3], "data_offsets": [0, 24]}}'
    (tmp_path / "model.safetensors").write_bytes(
        struct.pack("<Q", len(header)) + header + bytes(24)
    )

    outcome = cli.run("info", "-m", tmp_path, "--tensors", "--metadata", code=1)

    assert outcome.out == "model_type  novel\n\nwte.weight  F32  2, 3  24\n"
    assert "no plugin is installed" in outcome.err


def test_info_reads_no_matrix(monkeypatch):
    def refuse(start, stop):
        raise AssertionError("a matrix was read")

    whole = tiny_llama()
    matrices = {name: tensor for name, tensor in whole.tensors.items() if len(tensor.shape) == 2}
    unreadable = whole.with_tensors(
        {name: attrs.evolve(tensor, read=refuse) for name, tensor in matrices.items()}
    )
    monkeypatch.setattr("inferloom.sources._open", lambda *arguments, **keywords: unreadable)

    (shown,) = cli.run("info", "-m", "any", "--quantize", "Q8_0", "--json").records

    assert shown["weight_types"]["Q8_0"] == len(matrices)


def test_plugins_lists_what_each_provides_and_what_is_wrong(saved, monkeypatch):
    broken = registry.Plugin(name="broken", origin="broken 1.0", error="ImportError: no such thing")
    installed = discovery._installed()
    monkeypatch.setattr(discovery, "_installed", lambda: (*installed, broken))
    rival = saved(
        """
import inferloom
from inferloom.backend import Backend

@inferloom.hookimpl
def inferloom_backends():
    return [Backend(name="numpy", compile=None, unavailable=lambda: "It is raining.")]
""",
        "rival.py",
    )
    reports = {each["name"]: each for each in cli.run("plugins", "--json").records}
    assert "top_k" in reports["sampling"]["provides"]["sampler"]
    assert reports["broken"]["error"] == broken.error

    text = cli.run("plugins", "--plugin", rival).out
    assert "broken (broken 1.0)\n  FAILED to load: ImportError: no such thing" in text
    assert "The backend 'numpy' is replaced by inferloom_plugin_rival" in text
    assert "cannot run here: It is raining." in text

    twice = cli.run("plugins", "--plugin", rival, "--plugin", rival).out
    assert twice.count("'numpy' is claimed more than once") == 2


@pytest.fixture
def watch(monkeypatch):
    """Records every step, under a clock that shows how many tokens have been computed."""
    watch = WatchedBackend()
    discover = registry.discover
    monkeypatch.setattr("inferloom._cli.discover", lambda plugins: discover([watch]))
    monkeypatch.setattr(time, "perf_counter", lambda: sum(len(step.tokens) for step in watch.steps))
    return watch


def bench(model, flags):
    return cli.run("bench", "-m", model, "--backend", "watched", "--json", *flags.split()).records[
        0
    ]


def test_bench_times_exactly_the_tokens_that_it_counts(tiny, watch):
    report = bench(tiny.llama, "-p 100 -n 7 -r 3")

    assert report["backend"] == "watched"
    assert report["prompt_samples"] == report["decode_samples"] == [1, 1, 1]
    assert report["prompt_tokens_per_second"] == report["decode_tokens_per_second"] == 1
    prompts = [tuple(step.tokens) for step in watch.steps if len(step.tokens) > 1]
    assert len(set(prompts)) == len(prompts) == 4  # a warm-up, and never the same tokens
    assert set(map(len, prompts)) == {100}


def test_bench_at_a_depth_with_parallel_sequences(tiny, watch):
    report = bench(tiny.llama, "-p 32 -n 9 -r 2 -d 64 -np 3 --no-warmup")

    assert report["prompt_samples"] == report["decode_samples"] == [1, 1]
    positions = collections.Counter(itertools.chain(*(step.positions for step in watch.steps)))
    assert {positions[position] for position in range(64)} == {3}  # the depth ran only once
    assert positions[95] == 3 * 2


@pytest.mark.parametrize(("kind", "tests"), [("t5", ["prompt", "decode"]), ("bert", ["prompt"])])
def test_bench_table(tiny, kind, tests):
    outcome = cli.run("bench", "-m", getattr(tiny, kind), "-p", 8, "-n", 4, "-r", 2, "-t", 1)
    rows = outcome.out.splitlines()[1:]
    assert [row.split()[0] for row in rows] == tests
    assert all("±" in row for row in rows)


def test_download_bar_shows_each_task_on_a_terminal(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    with inferloom_command_kit.download_bar() as progress:
        progress("model.gguf", 1_000_000, 4_000_000)
        progress("tokenizer.json", 0, 500)
    printed = capsys.readouterr()
    assert printed.out == ""
    assert "model.gguf:  25%" in printed.err
    assert "tokenizer.json" in printed.err

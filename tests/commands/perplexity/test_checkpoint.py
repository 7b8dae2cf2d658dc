import json
import shutil
import signal
import time
from pathlib import Path

import attrs
import pytest

from inferloom import InferloomError, Tensor
from inferloom.errors import InvalidInput
from inferloom_perplexity import compare, perplexity
from support import cli, tiny_models

VERSION_1 = Path(__file__).with_name("version_1")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.jsonl"


@pytest.fixture
def measure(tiny, story, path):
    def run(**changes):
        usual = {"model": tiny.llama, "text": story, "checkpoint": path, "context": 32}
        return perplexity(**usual | changes, threads=1)

    return run


def test_a_run_that_was_interrupted_and_killed_ends_on_the_same_figure(tiny, saved, story, path):
    arguments = ("perplexity", "-m", tiny.llama, "-f", saved(story * 50), "-c", 128, "-t", 1)
    arguments += ("--shuffle", "--json")
    path.touch()
    for sent, code in [(signal.SIGINT, 130), (signal.SIGKILL, -signal.SIGKILL)]:
        size = path.stat().st_size
        with cli.start(*arguments, "--checkpoint", path) as process:
            while path.stat().st_size < size + 1000 and process.poll() is None:
                time.sleep(0.002)
            process.send_signal(sent)
            out, err = process.communicate()
        assert (process.returncode, out) == (code, b"")
        assert (b"The same command goes on from here" in err) == (sent == signal.SIGINT)

    assert cli.run(*arguments, "--checkpoint", path).out == cli.run(*arguments).out


@pytest.mark.parametrize("backend", ["numpy", "cpu"])
def test_a_file_cut_anywhere_resumes_with_only_the_missing_chunks(measure, path, backend):
    options = {"backend": backend, "chunks": 5, "quantize": "Q8_0"}
    unbroken = measure(**options)
    whole = path.read_bytes()
    header = whole.index(b"\n")
    for size in (0, 5, 100, header, header + 1, header + 30, header + 250, len(whole) - 1):
        path.write_bytes(whole[:size])
        run = []

        assert measure(**options, on_chunk=run.append) == unbroken
        assert len(run) == 5 - max(whole[:size].count(b"\n") - 1, 0)
        assert path.read_bytes() == whole


def test_a_resumed_run_may_go_further_or_less_far(measure):
    for limit in ({"chunks": 3}, {"precision": 0.5}, {}, {"precision": 0.5}, {"chunks": 2}):
        options = {"shuffle": True, **limit}
        assert measure(**options) == measure(**options, checkpoint=None)


def test_a_file_that_an_editor_has_saved_resumes(measure, path):
    measure(chunks=2)
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n") + b"\r\n \r\n")

    assert measure(chunks=4) == measure(chunks=4, checkpoint=None)
    assert measure(chunks=4, on_chunk=pytest.fail).chunks == 4


def test_a_model_and_a_text_may_move(measure, tiny, story, saved, tmp_path):
    first = measure()
    moved = shutil.copy(tiny.llama, tmp_path / "moved.gguf")
    resaved = saved(story.encode("utf-16"))

    assert measure(model=moved, text=resaved, on_chunk=pytest.fail).perplexity == first.perplexity


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"text": "Another text. " * 10}, "a different text"),
        ({"context": 16}, "context was 32 and is now 16"),
        ({"protocol": "whole"}, "protocol was 'llama.cpp' and is now 'whole'"),
        ({"shuffle": True}, "seed was not set and is now 0"),
        ({"quantize": "q8_0"}, "quantize was not set and is now 'Q8_0'"),
        ({"cache_type_v": "f32"}, "cache_type_v was 'f16' and is now 'f32'"),
        ({"backend": "numpy"}, "backend was 'cpu' and is now 'numpy'"),
        ({"overrides": {"llama.rope.freq_base": 500.0}}, "a different model"),
        ({"overrides": {"tokenizer.ggml.add_bos_token": True}}, "a different tokenizer"),
    ],
)
def test_another_run_is_refused_and_the_file_kept(measure, path, change, message):
    measure(chunks=2)
    before = path.read_bytes()

    with pytest.raises(InvalidInput, match=message):
        measure(**change)
    assert path.read_bytes() == before


def test_one_changed_weight_makes_another_model(measure):
    model = tiny_models.tiny_llama(vocabulary=True)
    weights = model.tensors["blk.1.ffn_up.weight"].to_numpy()
    weights[17, 5] += 1
    changed = model.with_tensors({"blk.1.ffn_up.weight": Tensor.from_array("changed", weights)})
    measure(model=model, chunks=1)

    with pytest.raises(InvalidInput, match="a different model"):
        measure(model=changed)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b'"version": 1', b'"version": 2', "version 2"),
        (b'"run"', b'"ran"', "damaged"),
        (b'"index": 1', b'"index": 0', "damaged"),
        (b'"total": ', b'"total": NaN, "was": ', "damaged"),
        (b'{"loss"', b"{loss", "damaged"),
        (b'{"format"', b"My notes", "is no checkpoint"),
    ],
)
def test_a_damaged_or_foreign_file_is_refused_and_kept(measure, path, old, new, message):
    measure(chunks=3)
    path.write_bytes(damaged := path.read_bytes().replace(old, new))

    with pytest.raises(InvalidInput, match=message):
        measure()
    assert path.read_bytes() == damaged


def test_a_place_that_cannot_hold_a_checkpoint_is_refused(measure, tmp_path):
    with pytest.raises(InvalidInput, match="not a plain file"):
        measure(checkpoint=tmp_path)
    with pytest.raises(InferloomError, match=r"Cannot write .*No such file"):
        measure(checkpoint=tmp_path / "absent" / "run.jsonl")
    with pytest.raises(InvalidInput, match="Another run is using"):
        measure(on_chunk=lambda estimate: measure())


@pytest.fixture
def old_run(tmp_path):
    """Files of version 1, each with two of five chunks done. They are never made again."""
    folder = shutil.copytree(VERSION_1, tmp_path / "old")
    options = {"text": folder / "text.txt", "context": 8, "shuffle": True, "threads": 1}
    return folder, options | {"backend": "numpy", "cache_type_k": "f32", "cache_type_v": "f32"}


def test_a_checkpoint_of_version_1_resumes(old_run):
    folder, options = old_run
    path, run = folder / "run.jsonl", []
    stored = [json.loads(line)["loss"] for line in path.read_text().splitlines()[1:]]

    report = perplexity(folder / "model.bin", checkpoint=path, on_chunk=run.append, **options)

    assert [estimate.chunks for estimate in run] == [3, 4, 5]
    assert list(map(attrs.asdict, report.chunk_losses[:2])) == stored
    assert report.perplexity == pytest.approx(
        perplexity(folder / "model.bin", **options).perplexity
    )


def test_a_comparison_of_version_1_resumes_and_its_logits_serve_a_new_candidate(old_run):
    folder, options = old_run
    model, run = folder / "model.bin", []

    base, old, itself = compare(
        model,
        quantize="Q4_0",
        cache_types="f32:f16",
        checkpoint=folder / "comparison",
        chunks=2,
        on_chunk=lambda name, estimate: run.append(name),
        **options,
    ).rows

    assert run == ["cache f32:f16"] * 2
    assert itself.kl_mean < 1e-5 < old.kl_mean and itself.top_token_agreement == 1
    assert itself.perplexity == pytest.approx(base.perplexity, rel=1e-3)

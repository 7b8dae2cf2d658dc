import csv
import hashlib
import math
import shutil
import time
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

import inferloom
from inferloom import InferloomError
from inferloom.errors import BackendError, InvalidInput
from inferloom_perplexity import compare, perplexity
from support import cli, tiny_models
from support.references import log_softmax

OPTIONS = {"context": 64, "chunks": 10, "threads": 1}


@pytest.fixture(scope="module")
def finished(tiny, story, tmp_path_factory):
    """A comparison, and the checkpoint from which other tests get it without running a model."""
    folder = tmp_path_factory.mktemp("finished")
    (folder / "story.txt").write_text(story)
    models = (tiny.llama, tiny.other_llama)
    result = compare(*models, quantize="q4_0", text=story, checkpoint=folder / "run", **OPTIONS)
    arguments = ("compare", *models, "--quantize", "Q4_0", "-f", folder / "story.txt", "-c", 64)
    arguments += ("--chunks", 10, "-t", 1, "--checkpoint", folder / "run")
    return SimpleNamespace(result=result, folder=folder / "run", arguments=arguments)


def test_the_figures_equal_a_computation_from_logits(finished, tiny, story):
    windows = np.array(list(story[:640].encode())).reshape(10, 64)

    def logprobs(path, **options):
        with inferloom.load(path, threads=1, **options) as model:
            return np.array([log_softmax(model.logits(ids))[32:63] for ids in windows])

    def losses(rows):
        return -np.take_along_axis(rows, windows[:, 33:, None], axis=2).mean(axis=(1, 2))

    base = logprobs(tiny.llama)
    candidates = [logprobs(tiny.other_llama), logprobs(tiny.llama, quantize="Q4_0")]
    for row, candidate in zip(finished.result.rows, [base, *candidates], strict=True):
        kl = (np.exp(base) * (base - candidate)).sum(axis=2)
        added = losses(candidate) - losses(base)
        margin = 2.2622 * added.std(ddof=1) / math.sqrt(10)
        ends = math.exp(losses(base).mean()) * np.expm1(
            added.mean() + np.array([-margin, 0, margin])
        )
        low, high = row.difference_interval
        assert row.perplexity == pytest.approx(math.exp(losses(candidate).mean()), rel=1e-5)
        assert [low, row.difference, high] == pytest.approx(ends, rel=1e-3)
        assert row.kl_mean == pytest.approx(kl.mean(), rel=1e-4)
        assert row.kl_percentiles == pytest.approx(
            {at: np.percentile(kl, float(at)) for at in row.kl_percentiles}, rel=2e-3
        )
        assert row.top_token_agreement == np.mean(base.argmax(axis=2) == candidate.argmax(axis=2))


def test_pairing_is_tighter_than_two_separate_runs(finished, tiny, story):
    base, _, quantized = finished.result.rows
    alone = perplexity(tiny.llama, story, quantize="Q4_0", **OPTIONS)

    assert quantized.perplexity == pytest.approx(alone.perplexity, rel=1e-6)
    assert quantized.standard_error == pytest.approx(alone.standard_error, rel=1e-5)
    separate = 2 * 1.96 * math.hypot(base.standard_error, alone.standard_error)
    assert np.ptp(quantized.difference_interval) < separate / 2


def test_a_model_against_itself_has_no_divergence_and_is_charged_only_its_own_memory(tiny, story):
    ballast = np.ones(400 << 20, np.uint8)
    base, same = compare(tiny.llama, tiny.llama, text=story, **OPTIONS).rows

    assert same.kl_mean < 1e-7 and (same.difference, same.top_token_agreement) == (0, 1)
    assert 20 << 20 < base.peak_memory_bytes < ballast.nbytes / 2
    assert base.weight_bytes == pytest.approx(tiny.llama.stat().st_size, rel=0.05)
    assert base.prompt_tokens_per_second > 0 and base.decode_tokens_per_second > 0


def test_table_json_and_csv_hold_the_same_figures(finished):
    rows = finished.result.rows
    lines = cli.run(*finished.arguments).out.splitlines()
    (record,) = cli.run(*finished.arguments, "--json").records
    listed = list(csv.DictReader(cli.run(*finished.arguments, "--csv").out.splitlines()))

    assert [row.name for row in rows] == ["llama.gguf", "other_llama.gguf", "Q4_0"]
    assert record["tokens_scored"] == 310 and "tokens scored  310 of 2,000" in lines
    for row, line, entry, cells in zip(rows, lines[1:4], record["rows"], listed, strict=True):
        assert line.startswith(row.name) and f" {row.perplexity:.4f}" in line
        assert entry["kl_mean"] == float(cells["kl_mean"]) == row.kl_mean
        assert entry["kl_percentiles"]["99"] == float(cells["kl_p99"]) == row.kl_percentiles["99"]
        assert entry["difference_interval"][0] == float(cells["difference_low"])
    assert f"{rows[2].kl_mean:.3g}" in lines[3]


def test_max_memory_names_the_closest_model_that_fits(finished, tmp_path):
    folder = shutil.copytree(finished.folder, tmp_path / "run")
    journal = folder / "base.jsonl"
    peak = finished.result.rows[0].peak_memory_bytes
    journal.write_text(journal.read_text().replace(f": {peak},", f": {8 << 30},"))
    arguments = (*finished.arguments[:-1], folder, "--max-memory")

    def best(size):
        return cli.run(*arguments, size, "--json").records[0]["best"]

    assert [best(size) for size in ("8G", "7.9gb", "1M")] == ["llama.gguf", "Q4_0", None]
    assert "best that fits  Q4_0, with" in cli.run(*arguments, "500MiB").out
    assert "none; the smallest" in cli.run(*arguments, "1M").out
    assert "with a unit" in cli.refusal(*arguments, "8", code=2)


def quality(result):
    return [(row.chunk_losses, row.kl_mean, row.kl_percentiles) for row in result.rows]


def test_an_interrupted_comparison_goes_on_to_the_same_figures(finished, tiny, story, tmp_path):
    run = []

    def stop_twice(name, estimate):
        run.append((name, estimate.chunks))
        assert len(psutil.Process().children()) == others + 1
        if estimate.chunks == 4:
            raise KeyboardInterrupt

    def attempt():
        options = {"checkpoint": tmp_path / "run", "on_chunk": stop_twice, **OPTIONS}
        return compare(tiny.llama, quantize=["Q4_0"], text=story, **options)

    others = len(psutil.Process().children())
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            attempt()
        with (tmp_path / "run" / "base.logits").open("ab") as logits:
            logits.write(b"the start of a chunk that a kill cut off")

    assert quality(attempt()) == quality(finished.result)[::2]
    assert run == [(name, done) for name in ("llama.gguf", "Q4_0") for done in range(1, 11)]
    assert len(psutil.Process().children()) == others


def test_a_killed_comparison_leaves_no_process_and_no_file(tiny, saved, story, tmp_path):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    arguments = ("compare", tiny.llama, "--quantize", "Q8_0", "-f", saved(story * 50), "-c", 128)
    environment = psutil.Process().environ() | {"TMPDIR": str(scratch)}
    with cli.start(*arguments, "-t", 1, "--progress", env=environment) as process:
        assert process.stderr.read(1)
        (worker,) = psutil.Process(process.pid).children()
        process.kill()
        assert b"Traceback" not in process.stderr.read()

    deadline = time.monotonic() + 30
    while psutil.pid_exists(worker.pid) and not has_ended(worker):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    assert list(scratch.iterdir()) == []


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_worker_that_dies_or_fails_is_reported(tiny, story):
    others = set(psutil.Process().children())

    def kill_worker(name, estimate):
        (worker,) = set(psutil.Process().children()) - others
        worker.kill()

    with pytest.raises(BackendError, match="ended with the code -9"):
        compare(tiny.llama, quantize="Q8_0", text=story, on_chunk=kill_worker, **OPTIONS)
    with pytest.raises(BackendError, match="Did you mean 'numpy'"):
        compare(tiny.llama, quantize="Q8_0", text=story, backend="numpi", **OPTIONS)


@pytest.mark.parametrize("place", [8, 500, None])
def test_damaged_logits_are_never_used(finished, tiny, story, tmp_path, place):
    folder = shutil.copytree(finished.folder, tmp_path / "run")
    stored = bytearray((folder / "base.logits").read_bytes())
    if place is None:
        del stored[-1]
    else:
        stored[place] ^= 2
    (folder / "base.logits").write_bytes(stored)

    with pytest.raises(InvalidInput, match="damaged, or not of version 1"):
        compare(tiny.llama, quantize="Q8_0", text=story, checkpoint=folder, **OPTIONS)


def test_mistakes_are_found_before_any_model_runs(finished, tiny, story, tmp_path, monkeypatch):
    respelled = tiny_models.tiny_llama(vocabulary=True)
    tokens = respelled.metadata["tokenizer.ggml.tokens"]
    tokens[65], tokens[66] = tokens[66], tokens[65]
    respelled = tiny_models.write_gguf(respelled, tmp_path / "respelled.gguf")
    monkeypatch.setattr("subprocess.Popen", pytest.fail)
    monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(free=1000))

    for candidates, options, message in [
        ([], {}, "nothing to compare"),
        ([tmp_path / "absent.gguf"], {}, "does not exist"),
        ([respelled], {}, "another vocabulary"),
        ([tiny.t5], {}, "only a decoder-only model"),
        ([], {"quantize": "Q4_O"}, "Did you mean"),
        ([], {"cache_types": "f16:q4"}, "KEYS:VALUES"),
        ([tiny.llama], {"checkpoint": respelled}, "is a folder"),
        ([tiny.llama], {"checkpoint": finished.folder}, "a different model"),
        ([tiny.llama], {}, "logits need .* Take fewer chunks"),
    ]:
        with pytest.raises(InferloomError, match=message):
            compare(tiny.other_llama, *candidates, text=story, **options, **OPTIONS)
    assert "ends in .png" in cli.refusal(*finished.arguments, "--plot", tmp_path / "plot.txt")
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    assert "[plot]" in cli.refusal(*finished.arguments, "--plot", tmp_path / "plot.png")


@pytest.mark.reference
def test_the_plot_names_every_model(finished, tmp_path):
    cli.run(*finished.arguments, "--plot", tmp_path / "plot.svg")

    drawn = (tmp_path / "plot.svg").read_text()
    for label in ("llama.gguf (base)", "other_llama.gguf", "Q4_0", "weights (MiB)", "perplexity"):
        assert f"<!-- {label} -->" in drawn


def test_a_resumed_comparison_finds_its_calibrated_file_and_hashes_the_base_once(
    tiny, story, saved, tmp_path, monkeypatch
):
    hashed, weights_hash = [], inferloom.Checkpoint.weights_hash

    def counted(checkpoint):
        hashed.append((checkpoint.source, weights_hash(checkpoint)))
        return hashed[-1][1]

    monkeypatch.setattr(inferloom.Checkpoint, "weights_hash", counted)
    text = saved(story * 2)
    options = OPTIONS | {"text": story, "chunks": 1, "quantize": "Q8_0", "calibrate": text}
    without_checkpoint = compare(tiny.llama, **options)
    compare(tiny.llama, checkpoint=tmp_path / "run", **options)
    hashed.clear()

    resumed = compare(tiny.llama, checkpoint=tmp_path / "run", **options)

    assert resumed.rows[-1].perplexity == without_checkpoint.rows[-1].perplexity
    (base,) = (digest for source, digest in hashed if source == str(tiny.llama))
    recipe = f"{base} Q8_0 calibrated".encode() + hashlib.sha256(text.read_bytes()).digest()
    assert (tmp_path / f"run/calibrated-{hashlib.sha256(recipe).hexdigest()[:16]}.gguf").exists()


def test_calibrate_of_another_type_is_refused(tiny, story):
    with pytest.raises(InvalidInput, match="path, True or False, not None"):
        compare(tiny.llama, text=story, quantize="Q8_0", calibrate=None, **OPTIONS)

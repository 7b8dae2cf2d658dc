import hashlib
import math
import pickle

import numpy as np
import pytest

import inferloom
from inferloom import Tensor
from inferloom.errors import ContextOverflow, InvalidInput, UnsupportedJob
from inferloom_perplexity import perplexity
from inferloom_perplexity._perplexity import score_chunks
from inferloom_perplexity._protocol import Chunk
from support import cli, tiny_models
from support.references import log_softmax

# For 100 tokens and a window of 32: (the window's start, its first scored token, its end).
WINDOWS = {
    "llama.cpp": ({}, [(0, 17, 32), (32, 49, 64), (64, 81, 96)]),
    "whole": ({"protocol": "whole"}, [(0, 1, 32), (32, 33, 64), (64, 65, 96)]),
    "stride": (
        {"stride": 8},
        [
            (0, 1, 32),
            *((start, start + 24, start + 32) for start in range(8, 72, 8)),
            (72, 96, 100),
        ],
    ),
}


@pytest.mark.parametrize("add_bos", [False, True])
@pytest.mark.parametrize("protocol", WINDOWS)
def test_each_protocol_equals_a_computation_from_logits(tiny, story, protocol, add_bos):
    options, windows = WINDOWS[protocol]
    text = story[: 99 - add_bos] + "."
    ids = [tiny_models.BOS] * add_bos + list(text.encode())
    overrides = {"tokenizer.ggml.add_bos_token": add_bos, "tokenizer.ggml.add_eos_token": True}
    with inferloom.load(tiny.llama, threads=1, overrides=overrides) as model:
        report = perplexity(model, text, context=32, **options)
        by_window = []
        for start, first, end in windows:
            logprobs = log_softmax(
                model.logits([ids[0 if add_bos else start], *ids[start + 1 : end]])
            )
            by_window.append([-logprobs[at - start - 1, ids[at]] for at in range(first, end)])

    losses = np.concatenate(by_window)
    expected = math.exp(losses.mean())
    assert report.perplexity == pytest.approx(expected, rel=1e-5)
    assert report.standard_error == pytest.approx(
        expected * losses.std() / math.sqrt(len(losses) - 1), rel=1e-5
    )
    assert [chunk.loss for chunk in report.chunk_losses] == pytest.approx(
        list(map(np.mean, by_window)), rel=1e-5
    )
    assert (report.protocol, report.text_tokens) == (protocol, 100)
    assert report.tokens_scored == {"llama.cpp": 45, "whole": 93, "stride": 99}[protocol]
    assert report.bos_token == (tiny_models.BOS if add_bos else None)


@pytest.mark.parametrize("protocol", WINDOWS)
def test_uniform_logits_give_the_size_of_the_vocabulary(story, protocol):
    zeros = Tensor.from_array("zeros", np.zeros((tiny_models.BYTE_VOCABULARY_SIZE, 64)))
    uniform = tiny_models.tiny_llama(vocabulary=True).with_tensors({"output.weight": zeros})

    report = perplexity(uniform, story[:100], context=32, threads=1, **WINDOWS[protocol][0])

    assert report.perplexity == pytest.approx(tiny_models.BYTE_VOCABULARY_SIZE, rel=1e-6)


def test_the_report_states_how_the_figure_was_measured(tiny, api, story, story_file):
    arguments = ("perplexity", "-m", tiny.llama, "-f", story_file, "-c", 32, "--stride", 8, "-t", 1)
    arguments += ("--chunks", 3)
    expected = perplexity(api(tiny.llama), story, context=32, stride=8, chunks=3)

    (record,) = cli.run(*arguments, "--json").records
    lines = [" ".join(line.split()) for line in cli.run(*arguments).out.splitlines()]

    assert (record["perplexity"], record["chunks"]) == (expected.perplexity, 3)
    assert record["standard_error"] == expected.standard_error
    assert record["chunk_losses"] == [
        {"index": index, "tokens": tokens, "loss": expected.chunk_losses[index].loss}
        for index, tokens in enumerate([31, 8, 8])
    ]
    assert lines == [
        f"perplexity {expected.perplexity:.4f} ± {expected.standard_error:.5f}",
        f"model {tiny.llama} on {expected.backend}",
        "cache f16 keys, f16 values",
        "protocol stride (a window every 8 tokens)",
        "context 32",
        "BOS none",
        "chunks 3 of 247, in the text's order",
        "tokens scored 47 of 2,000",
        f"text SHA-256 {hashlib.sha256(story_file.read_bytes()).hexdigest()}",
        "normalized nothing",
    ]


def test_the_bar_shows_the_running_estimate(tiny, story_file):
    arguments = ("perplexity", "-m", tiny.llama, "-f", story_file, "-c", 32, "-t", 1, "--json")
    outcome = cli.run(*arguments, "--progress")

    first = math.exp(outcome.records[0]["chunk_losses"][0]["loss"])
    assert f"1/62 [00:00<?, ?chunk/s, {first:.4f}]" in outcome.err
    assert cli.run(*arguments).err == ""


def test_each_cache_type_gives_a_figure_of_its_own_near_the_exact_one(tmp_path, story_file):
    checkpoint = tiny_models.tiny_llama(vocabulary=True, head_size=32)
    path = tiny_models.write_gguf(checkpoint, tmp_path / "model.gguf")
    figures = []
    for keys, values in [("f32", "f32"), ("f16", "f16"), ("q8_0", "f32"), ("f32", "q8_0")]:
        flags = ("-c", 64, "-t", 1, "-ctk", keys, "-ctv", values, "--json")
        (record,) = cli.run("perplexity", "-m", path, "-f", story_file, *flags).records
        assert (record["cache_type_k"], record["cache_type_v"]) == (keys, values)
        figures.append(record["perplexity"])

    assert len(set(figures)) == 4
    assert figures == pytest.approx([figures[0]] * 4, rel=0.01)


def test_the_job_and_its_results_can_cross_to_another_process(tiny, api):
    chunks = [Chunk(7, [1, 2, 3, 4], 2), Chunk(3, [5, 6, 7], 1)]
    job, sent = pickle.loads(pickle.dumps((score_chunks, chunks)))

    losses = pickle.loads(pickle.dumps(list(job(api(tiny.llama), sent))))

    assert [(loss.index, loss.total) for loss in losses] == [
        (7, pytest.approx(-api(tiny.llama).score([1, 2], [3, 4]).logprob)),
        (3, pytest.approx(-api(tiny.llama).score([5], [6, 7]).logprob)),
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"context": 2}, "context=2 .* at least 3"),
        ({"stride": 32}, "stride=32 .* at most 31"),
        ({"protocol": "stride"}, "needs a stride"),
        ({"protocol": "whole", "stride": 8}, "no other takes one"),
        ({"protocol": "half"}, "not one of llama.cpp, whole, stride"),
        ({"chunks": 0}, "chunks=0"),
        ({"seed": 1}, "unless the chunks are shuffled"),
        ({"precision": 5}, "precision=5.0 .* at most 1"),
        ({"checkpoint": "run.jsonl"}, "checkpoint= needs the model's source"),
        ({"quantize": "q4_0"}, "quantize= needs the model's source"),
    ],
)
def test_a_bad_option_is_named(tiny, api, story, options, message):
    with pytest.raises(InvalidInput, match=message):
        perplexity(api(tiny.llama), story, **{"context": 32} | options)


def test_a_model_that_cannot_do_the_job_says_why(tiny, api, story):
    for path in (tiny.t5, tiny.bert):
        with pytest.raises(UnsupportedJob, match="only a decoder-only model"):
            perplexity(api(path), story, context=32)
    with pytest.raises(ContextOverflow, match="512 is more than the 256"):
        perplexity(api(tiny.llama), story)


@pytest.mark.parametrize(
    "flags", [("-c", 0), ("--precision", 5), ("--precision", "nan%"), ("-f", "other.txt")]
)
def test_a_flag_that_could_be_misread_is_refused(tiny, story_file, flags):
    assert "Error:" in cli.refusal("perplexity", "-m", tiny.llama, "-f", story_file, *flags, code=2)

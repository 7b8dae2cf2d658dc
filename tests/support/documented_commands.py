"""What each command in the manual has to give. A check gets its output, and runs in its folder."""

import csv
import json
import re
from pathlib import Path

import gguf
import numpy as np

import inferloom
from support import assets

SEED = 1
INPUT_FILES = {
    "english.txt": "Good morning.\n\nThank you.\n",
    "texts.txt": "a cat\nrain\n",
    "reviews.csv": 'stars,review\n5,"Warm, soft wool."\n',
    "documents.jsonl": '{"id": "x", "text": "a cat"}\n{"id": "y", "text": "rain"}\n',
}

_checks = {}


def check_of(pattern):
    """Register the check of the command whose arguments match `pattern` from their start."""
    return lambda check: _checks.setdefault(pattern, check)


def checks_of(words):
    return [check for pattern, check in _checks.items() if re.match(pattern, " ".join(words))]


def from_python(source, method, given, plugin=None, **options):
    plugins = [assets.ROOT / "examples" / plugin / f"my_{plugin}.py"] if plugin else []
    with inferloom.load(source, plugins=plugins) as model:
        return getattr(model, method)(given, **options)


def continuation(source, prompt, **options):
    return from_python(source, "generate", prompt, seed=SEED, **options).text + "\n"


def reply(*messages):
    messages = [{"role": role, "content": content} for role, content in messages]
    return from_python(assets.SMOLLM2, "chat", messages, seed=SEED).text + "\n"


def check_vectors(vectors):
    expected = from_python(assets.MINILM, "embed", ["a cat", "rain"])
    np.testing.assert_allclose(vectors, expected, atol=1e-5)


@check_of("generate .*Once upon a time")
def story(out):
    assert out == continuation(assets.SMOLLM2, "Once upon a time", max_tokens=64, temperature=0)


@check_of("generate .*--no-repeat-ngram")
def no_repeat(out):
    options = {"plugin": "no_repeat", "max_tokens": 32, "no_repeat_ngram": 2}
    assert out == continuation(assets.SMOLLM2, "la la la", **options)


@check_of("generate -m openai-community/gpt2")
def gpt2(out):
    options = {"plugin": "gpt2", "max_tokens": 16, "temperature": 0}
    assert out == continuation(assets.GPT2, "The capital of France is", **options)


@check_of("generate .*--beams")
def translation(out):
    assert out == "Guten Morgen.\n"


@check_of("generate .*german.txt")
def translated_lines(out):
    assert Path("german.txt").read_text().splitlines() == ["Guten Morgen.", "", "Vielen Dank."]


@check_of("chat .*--system")
def one_answer(out):
    assert out == reply(("system", "Be brief."), ("user", "What is a loom?"))


@check_of("chat .*summaries.csv")
def summaries(out):
    with Path("summaries.csv").open(encoding="utf-8-sig", newline="") as file:
        header, row = csv.reader(file)
    assert (header[:2], row[:2]) == (["stars", "review"], ["5", "Warm, soft wool."])
    assert row[2].strip() == reply(("user", "Summarize: Warm, soft wool.")).strip()


@check_of(r"chat -m \S+$")
def conversation(out):
    assert out == reply(("user", "Hello"))


@check_of("embed .*--similarity")
def similarities(out):
    cosines = np.array([line.split()[1:4] for line in out.splitlines()[1:]], float)
    np.testing.assert_array_equal(cosines, cosines.T)
    assert cosines.diagonal().tolist() == [1, 1, 1]
    assert cosines[0, 1] > 0.7 > 0.4 > cosines[0, 2]  # a cat is like a kitten, not like rain


@check_of("embed .*vectors.npy")
def matrix(out):
    check_vectors(np.load("vectors.npy"))


@check_of("embed .*vectors.jsonl")
def vector_lines(out):
    records = list(map(json.loads, Path("vectors.jsonl").read_text().splitlines()))
    assert [record["id"] for record in records] == ["x", "y"]
    check_vectors([record["embedding"] for record in records])


@check_of("rerank")
def ranking(out):
    best, worst = (line.split(maxsplit=2) for line in out.splitlines())
    assert (best[1:], worst[1:]) == (["0", "Cats eat fish."], ["1", "It rains."])
    assert float(best[0]) > float(worst[0])


@check_of("convert")
def converted(out):
    assert "Q4_K" in {tensor.tensor_type.name for tensor in gguf.GGUFReader("smollm2.gguf").tensors}
    options = {"max_tokens": 8, "temperature": 0}
    assert "Paris" in continuation("smollm2.gguf", "The capital of France is", **options)


@check_of("bench")
def speeds(out):
    rows = re.findall(r"^(prompt 512|decode 64) .* ([\d,.]+) ± [\d,.]+$", out, re.MULTILINE)
    assert [test for test, _ in rows] == ["prompt 512", "decode 64"]
    assert all(float(speed.replace(",", "")) > 0 for _, speed in rows)


@check_of("verify")
def verified(out):
    assert {"ops", "outputs", "tokenizer"} <= set(re.findall(r"^ok +(\w+)", out, re.MULTILINE))
    assert "FAILED" not in out

"""`embed` and `rerank`."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from support import cli
from support.tiny_models import tiny_bert, write_gguf

TEXTS = ["pear", "pear", "plum\ntart"]
PROMPTS = [part for text in TEXTS for part in ("-p", text)]


def vectors(*arguments):
    records = cli.run("embed", *arguments).records
    assert [record["index"] for record in records] == [*range(len(records))]
    return np.array([record["embedding"] for record in records], np.float32)


@pytest.mark.parametrize(
    ("kind", "flags", "options"),
    [
        ("bert", [], {}),
        ("bert", ["--pooling", "cls", "--json"], {"pooling": "cls"}),
        ("bert", ["--embd-normalize", -1], {"normalize": False}),
        ("t5", ["--embd-normalize", 2], {"normalize": True}),
        (
            "llama",
            ["--instruction", r"Find:\n", "--bidirectional", "--pooling", "mean"],
            {"instruction": "Find:\n", "bidirectional": True, "pooling": "mean"},
        ),
    ],
)
def test_each_prompt_gives_the_apis_vector(tiny, api, kind, flags, options):
    path = getattr(tiny, kind)
    assert_allclose(
        vectors("-m", path, *PROMPTS, *flags), api(path).embed(TEXTS, **options), atol=1e-5
    )


@pytest.mark.parametrize("norm", [0, 1, 3, 200])
def test_llama_cpps_other_norms(tiny, api, norm):
    raw = api(tiny.bert).embed("pear", normalize=False).astype(np.float64)
    length = np.abs(raw).max() / 32760 if norm == 0 else (np.abs(raw) ** norm).sum() ** (1 / norm)
    (vector,) = vectors("-m", tiny.bert, "-p", "pear", "--embd-normalize", norm)
    assert_allclose(vector, raw / length, rtol=1e-4)


def test_pooling_none_gives_a_vector_for_each_token(tiny, api):
    (states,) = vectors("-m", tiny.bert, "-p", "pear", "--pooling", "none")
    assert_array_equal(states, api(tiny.bert).token_states("pear"))


@pytest.fixture(scope="module")
def prompted(tmp_path_factory):
    prompts = {"inferloom.prompt_names": ["query"], "inferloom.prompts": ["Q: "]}
    checkpoint = tiny_bert(vocabulary=True, settings=prompts)
    return write_gguf(checkpoint, tmp_path_factory.mktemp("prompted") / "bert.gguf")


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        (["--prefix", "Q: "], {"prompt": "Q: "}),
        (["--prompt-name", "query", "--dimensions", 8], {"prompt": "Q: ", "dimensions": 8}),
        (["--parse-special"], {"parse_special": True}),
    ],
)
def test_prompts_dimensions_and_special_tokens(prompted, api, flags, options, tmp_path):
    output = tmp_path / "vectors.npy"
    cli.run("embed", "-m", prompted, "--lines", "-", "-o", output, *flags, stdin="a </s> b\n")
    assert_allclose(np.load(output), api(prompted).embed(["a </s> b"], **options), atol=1e-6)


def test_a_wrong_prompt_name_fails_once(prompted):
    message = cli.refusal(
        "embed", "-m", prompted, "--lines", "-", "--prompt-name", "x", stdin="a\nb"
    )
    assert message.count("No prompt is named 'x'") == 1


def test_truncation_is_only_on_request(tiny, api):
    assert "--truncate" in cli.refusal("embed", "-m", tiny.bert, "-p", "x" * 300)
    (vector,) = vectors("-m", tiny.bert, "-p", "x" * 300, "--truncate")
    assert_array_equal(vector, api(tiny.bert).embed("x" * 254))


def test_npy_has_a_row_for_each_input(tiny, api, tmp_path):
    path = tmp_path / "out.NPY"
    expected = api(tiny.bert).embed(["a", "", "b"])

    assert cli.run("embed", "-m", tiny.bert, "-p", "a", "-p", "", "-p", "b", "-o", path).out == ""
    assert_allclose(np.load(path), expected, atol=1e-5)

    lines = f"a\n\n{'x' * 300}\nb"
    outcome = cli.run("embed", "-m", tiny.bert, "--lines", "-", "-o", path, stdin=lines, code=1)
    assert "index 2 (line 3): 302 tokens exceed the context of 256" in outcome.err
    assert np.load(path).dtype == np.float32
    assert_allclose(np.load(path), np.insert(expected, 2, np.nan, axis=0), atol=1e-5)

    cli.run("embed", "-m", tiny.bert, "--lines", "-", "-o", path)
    assert np.load(path).shape == (0, 64)


def test_similarity_is_the_cosine_whatever_the_norm(tiny, api):
    units = api(tiny.bert).embed(TEXTS, normalize=True)
    arguments = ["embed", "-m", tiny.bert, *PROMPTS, "--similarity", "--embd-normalize", -1]

    rows = [record["similarity"] for record in cli.run(*arguments, "--json").records]
    assert_allclose(rows, units @ units.T, atol=1e-5)
    cosine = f"{rows[2][0]:.3f}"
    last = cli.run(*arguments).out.splitlines()[-1]
    assert last.split() == ["2", cosine, cosine, "1.000", r"plum\ntart"]
    many = ["embed", "-m", tiny.bert, "--lines", "-", "--similarity"]
    assert "1,000 texts" in cli.refusal(*many, stdin="a\n" * 1001)


def test_rerank_prints_the_best_first(tiny, api, saved):
    documents = ["a plum", "rain", "", "pears and more pears"]
    expected = api(tiny.reranker).rerank("fruit", documents)
    arguments = ["rerank", "-m", tiny.reranker, "-q", "fruit"]
    jsonl = "".join(json.dumps({"id": text.upper(), "text": text}) + "\n" for text in documents)

    for source in (documents, ["--lines", saved("\n".join(documents))]):
        records = cli.run(*arguments, *source, "--json").records
        assert [each["index"] for each in records] == [each.index for each in expected]
        assert_allclose([each["score"] for each in records], [e.score for e in expected], atol=1e-5)

    best = documents[expected[0].index]
    (record,) = cli.run(*arguments, "--jsonl", saved(jsonl), "--top", 1).records
    assert record["id"] == best.upper()
    first_line = cli.run(*arguments, *documents).out.splitlines()[0]
    assert first_line.split() == [f"{expected[0].score:.4f}", str(expected[0].index), *best.split()]
    assert "line 5: The line is not JSON" in cli.refusal(*arguments, "--jsonl", saved(jsonl + "{"))

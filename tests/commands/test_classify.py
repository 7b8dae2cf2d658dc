"""The `classify` command, and the flags for prompts, dimensions and adapters."""

import csv
import json

import numpy as np
import pytest
from numpy.testing import assert_allclose

from support import cli
from support.adapters import random_adapter
from support.references import load
from support.tiny_encoders import tiny_classifier
from support.tiny_models import tiny_bert, tiny_llama, write_gguf

PROMPTS = {"inferloom.prompt_names": ["query"], "inferloom.prompts": ["Q: "]}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, llama = tmp_path_factory.mktemp("classify"), tiny_llama(vocabulary=True)
    bert = tiny_bert(vocabulary=True, settings=PROMPTS)
    made = {
        "classifier": tiny_classifier(vocabulary=True),
        "tagger": tiny_classifier(["S-X", "S-Y"], tags=True, vocabulary=True),
        "bert": bert,
        "for-bert": random_adapter(bert)[0],
        "llama": llama,
        "first": random_adapter(llama)[0],
        "second": random_adapter(llama, seed=1)[0],
    }
    return {name: write_gguf(each, folder / f"{name}.gguf") for name, each in made.items()}


def records(*arguments, **settings):
    return [json.loads(line) for line in cli.run(*arguments, **settings).out.splitlines()]


def best(path, inputs):
    with load(path, "cpu") as model:
        return [(own[0].label, pytest.approx(own[0].score)) for own in model.classify(inputs)]


def test_labels_come_best_first(files):
    found = records("classify", "-m", files["classifier"], "-p", "tea", "-p", "plum", "--top", 2)
    assert [(x["label"], x["score"]) for x in found] == best(files["classifier"], ["tea", "plum"])
    assert [len(x["labels"]) for x in found] == [2, 2]
    (paired,) = records("classify", "-m", files["classifier"], "-p", "tea", "--pair", "plum")
    assert [(paired["label"], paired["score"])] == best(files["classifier"], [("tea", "plum")])


def test_a_table_of_pairs_keeps_its_rows(files, tmp_path):
    table, output = tmp_path / "in.csv", tmp_path / "out.csv"
    table.write_text(f"text;Other\ntea;plum\n;tart\n{'x' * 300};a\n")
    flags = ["--csv", table, "--pair-field", "other", "-o", output]
    assert (
        "1 of 3 inputs failed" in cli.run("classify", "-m", files["classifier"], *flags, code=1).err
    )
    first, blank, long = csv.DictReader(output.read_text("utf-8-sig").splitlines(), delimiter=";")
    assert [(first["label"], float(first["score"]))] == best(files["classifier"], [("tea", "plum")])
    assert (blank["label"], blank["error"]) == ("", "") and "--truncate" in long["error"]
    flags[3] = "another"
    assert "one column named 'another'" in cli.refusal(
        "classify", "-m", files["classifier"], *flags
    )


def test_json_lines_of_pairs(files):
    lines = '{"text": "tea", "b": "plum"}\n{"text": "tea"}\n"tea"\n'
    flags = ["--jsonl", "-", "--pair-field", "b"]
    first, *others = records("classify", "-m", files["classifier"], *flags, stdin=lines, code=1)
    assert [(first["label"], first["score"])] == best(files["classifier"], [("tea", "plum")])
    assert "'b'" in others[0]["error"] and "both texts" in others[1]["error"]


def test_a_token_classifier_gives_entities(files):
    (found,) = records("classify", "-m", files["tagger"], "-p", "plum  tart")
    spans = [(each["text"], each["start"], each["end"]) for each in found["entities"]]
    assert spans == [("plum", 0, 4), ("tart", 6, 10)]
    assert "no pairs" in cli.refusal(
        "classify", "-m", files["tagger"], "-p", "a", "--pair", "b", code=2
    )
    assert "cannot classify" in cli.refusal("classify", "-m", files["bert"], "-p", "a")


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        (["--prefix", "Q: "], {"prompt": "Q: "}),
        (["--prompt-name", "query", "--dimensions", 8], {"prompt": "Q: ", "dimensions": 8}),
        (["--parse-special"], {"parse_special": True}),
    ],
)
def test_embeds_options(files, flags, options, tmp_path):
    output = tmp_path / "vectors.npy"
    cli.run("embed", "-m", files["bert"], "--lines", "-", "-o", output, *flags, stdin="a </s> b\n")
    with load(files["bert"], "cpu") as model:
        assert_allclose(np.load(output), model.embed(["a </s> b"], **options), atol=1e-6)


def test_a_wrong_prompt_name_fails_once(files):
    message = cli.refusal(
        "embed", "-m", files["bert"], "--lines", "-", "--prompt-name", "x", stdin="a\nb"
    )
    assert message.count("No prompt is named 'x'") == 1


def test_a_single_adapter_applies_and_several_need_a_choice(files):
    generate = ["generate", "-m", files["llama"], "-p", "a", "-n", 6, "--temp", 0, "--json"]
    both = ["--lora", files["first"], "--lora", f"other={files['second']}"]
    with load(files["llama"], "cpu", adapters={n: files[n] for n in ("first", "second")}) as model:
        texts = {
            n: model.generate("a", max_tokens=6, temperature=0, adapter=n).text
            for n in (None, "first", "second")
        }
    assert len(set(texts.values())) == 3
    assert records(*generate, *both[:2])[0]["text"] == texts["first"]
    assert records(*generate, *both, "--adapter", "other")[0]["text"] == texts["second"]
    assert "--adapter: first, other" in cli.refusal(*generate, *both, code=2)
    assert "--adapter: first, other" in cli.refusal(*generate, *both, "--adapter", "", code=2)
    assert "Two adapters are named" in cli.refusal(*generate, *both[:2] * 2, code=2)
    assert "is an adapter" in cli.refusal("generate", "-m", files["first"], "-p", "a")


def test_a_run_does_not_resume_with_another_adapter(files, tmp_path):
    lines, output, adapter = tmp_path / "in.txt", tmp_path / "out.jsonl", tmp_path / "a.gguf"
    lines.write_text("tea\n" + "x" * 300)
    adapter.write_bytes(files["for-bert"].read_bytes())
    embed = ["embed", "-m", files["bert"], "--lines", lines, "-o", output, "--lora", adapter]
    cli.run(*embed, code=1)
    assert "Trying again" in cli.run(*embed, "--resume", code=1).err
    write_gguf(random_adapter(tiny_bert(vocabulary=True), seed=1)[0], adapter)
    assert "model" in (message := cli.refusal(*embed, "--resume")) and "Trying again" not in message

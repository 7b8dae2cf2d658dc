"""The `classify` command."""

import csv

import pytest

from support import cli
from support.references import load
from support.tiny_encoders import tiny_classifier
from support.tiny_models import tiny_bert, write_gguf


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classify")
    made = {
        "classifier": tiny_classifier(vocabulary=True),
        "tagger": tiny_classifier(["S-X", "S-Y"], tags=True, vocabulary=True),
        "bert": tiny_bert(vocabulary=True),
    }
    return {name: write_gguf(each, folder / f"{name}.gguf") for name, each in made.items()}


def records(*arguments, **settings):
    return cli.run(*arguments, **settings).records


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

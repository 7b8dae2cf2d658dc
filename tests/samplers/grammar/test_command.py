import json

import pytest

from support import cli, tiny_models

LINES = 'root ::= ("- " [a-c]+ "\\n")+\n'


@pytest.fixture
def model_file(tmp_path):
    path = tmp_path / "tiny.gguf"
    tiny_models.write_gguf(tiny_models.tiny_llama(vocabulary=True, layers=1), path)
    return path


def test_it_checks_a_grammar_however_it_was_saved(tmp_path):
    (tmp_path / "lines.gbnf").write_text(LINES, "utf-16", newline="\r\n")
    assert cli.run("grammar", tmp_path / "lines.gbnf").out == "The grammar is valid.\n"
    assert "line 2, column 7" in cli.refusal("grammar", "--grammar", LINES + "x ::= y")


def test_it_says_where_a_text_goes_wrong():
    assert "matches" in cli.run("grammar", "--grammar", LINES, "-f", "-", stdin="- a\n- b\n").out
    message = cli.refusal("grammar", "--grammar", LINES, "-p", "- a\n- bé")
    assert "line 2, column 4: found 'é', expected '\\n', 'a', 'b' or 'c'" in message
    assert "column 3: it ends, expected" in cli.refusal("grammar", "--regex", "é{3}", "-p", "éé")


def test_a_json_file_is_a_schema_and_a_last_newline_is_no_part_of_a_text(tmp_path):
    (tmp_path / "schema.json").write_text('{"type": "integer"}')
    outcome = cli.run("grammar", tmp_path / "schema.json", "-f", "-", "--json", stdin="12\n")
    assert outcome.records == [{"valid": True, "matches": True}]


def test_it_takes_exactly_one_constraint():
    cli.refusal("grammar", code=2)
    cli.refusal("grammar", "--regex", "a", "-j", "{}", code=2)


def test_token_items_need_a_model(model_file):
    assert "tokenizer" in cli.refusal("grammar", "--grammar", "root ::= <[5]>")
    assert "valid" in cli.run("grammar", "--grammar", "root ::= <[5]>", "-m", model_file).out


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        ("-j", json.dumps({"const": 12})),
        ("--grammar", 'root ::= "12"'),
        ("--regex", "12"),
        ("--choices", "12"),
        ("--json-schema-file", json.dumps({"const": 12})),
        ("--grammar-file", 'root ::= "12"\n'),
    ],
)
def test_generate_takes_llama_cpps_flags(model_file, tmp_path, flag, value):
    if flag.endswith("-file"):
        (tmp_path / "constraint").write_text(value)
        value = tmp_path / "constraint"
    outcome = cli.run("generate", "-m", model_file, "-p", "a", "-t", 1, "--json", flag, value)
    assert outcome.records[0]["text"] == "12"

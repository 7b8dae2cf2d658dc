"""CSV files in and out."""

import csv
import json

import numpy as np
import pytest

from inferloom_commands._inputs import Inputs
from support import cli

TEXTS = ["one, two; three", 'a "b"\nc']
COMMAS = 'id,Text\n1,"one, two; three"\n2,"a ""b""\nc"\n'


def rows_of(path, delimiter=","):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file, delimiter=delimiter))


@pytest.mark.parametrize(
    "table",
    [
        COMMAS,
        'id;TEXT\r\n1;"one, two; three"\r\n;\r\n\r\n2;"a ""b""\r\nc"',
        'id\t text \t\n1\tone, two; three\t\n2\t"a ""b""\nc"\n',
        'sep=|\nid|text\n1|one, two; three\n2|"a ""b""\nc"\n',
        'id, text\n1, "one, two; three"\n2, "a ""b""\nc"\n',
        'text\none, two; three\n\n"a ""b""\nc"\n',
        f"Reviews; exported in May\n\n{COMMAS},\n",
        f"Text,\n,\n{COMMAS}",
        f"Exported,in May\n{COMMAS}",
        f'"sep="\n{COMMAS}',
    ],
)
def test_a_table_is_read_as_it_was_meant(saved, table):
    items = Inputs(path=str(saved(table)), kind="csv", field="text").items()
    assert [(item.index, item.text) for item in items] == list(enumerate(TEXTS))


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ("Title\nid;body\n1;a\n", "Line 2 has 'id', 'body'"),
        ("", "It is empty"),
        ("id,type,body\n1,image,a\n2,text,b\n3,text,c\n", "could be line 1, which has 'id'"),
        ("text,text\na,b\n", "could each be the input"),
        ("text,prompt\na,b\n", "Choose one with --field"),
        ("text,a;text\n", "by commas or by semicolons"),
        ('id,text\n1,"a\nb"\n2,"c\n3,d\n', "line 4: the row cannot be read"),
        ('id,text\n1,"a" said b\n', "text follows a closing quote"),
    ],
)
def test_an_ambiguous_table_is_refused_before_any_work(tiny, saved, table, cause):
    assert cause in cli.refusal("embed", "-m", tiny.bert, "--csv", saved(table))


def test_every_bulk_command_reads_a_table(tiny, saved):
    lines = [json.dumps({"id": str(id), "text": text}) for id, text in enumerate(TEXTS, 1)]
    for command in (
        ["generate", "-m", tiny.llama, "-n", 3, "--temp", 0],
        ["chat", "-m", tiny.llama, "-n", 3, "--temp", 0],
        ["embed", "-m", tiny.bert, "--backend", "cpu"],
        ["rerank", "-m", tiny.reranker, "--backend", "cpu", "-q", "a"],
    ):
        outcome = cli.run(*command, "--csv", "-", "--field", "TEXT", stdin=COMMAS)
        assert outcome.out == cli.run(*command, "--jsonl", saved("\n".join(lines))).out


def test_the_output_keeps_the_columns_and_adds_the_result(tiny, tmp_path):
    out = tmp_path / "out.csv"
    table = 'Title\nanswer;text\n-5;"é\n;"\n;\n6\n7;a;b\n'
    arguments = ["-m", tiny.llama, "-n", 2, "-l", "90+100", "--csv", "-", "-o", out]

    outcome = cli.run("generate", *arguments, stdin=table, code=1)

    *rows, failed = rows_of(out, ";")
    assert rows == [
        ["answer", "text", "answer_2", "finish_reason", "error"],
        ["-5", "é\n;", "ZZ", "length", ""],
        ["6", "", "", "stop", ""],
    ]
    assert "has 3 cells, and the header 2" in failed[-1]
    for remark in ("header is on line 2", "(line 7)", "rows (1) are blank"):
        assert remark in outcome.err


@pytest.mark.parametrize("answer", ["=1+1", "+1", "-A1", "@SUM(A1)", " \n=1", "\t1"])
def test_an_answer_is_never_a_formula(tiny, tmp_path, answer):
    out, grammar = tmp_path / "out.csv", f"root ::= {json.dumps(answer)}"
    cli.run("generate", "-m", tiny.llama, "-p", "a", "--grammar", grammar, "-o", out)
    assert rows_of(out)[1] == ["a", f"'{answer}", "stop", ""]


def test_a_table_holds_each_line_without_its_template(tiny, tmp_path):
    arguments = ["-m", tiny.llama, "-n", 1, "--lines", "-", "--template", "Say: {}"]
    cli.run("generate", *arguments, "-o", tmp_path / "out.csv", stdin="a\n=b\n")
    assert [row[0] for row in rows_of(tmp_path / "out.csv")] == ["text", "a", "'=b"]


def test_vectors_and_similarities_in_a_table(tiny, api, saved, tmp_path):
    out = tmp_path / "out.csv"
    arguments = ["embed", "-m", tiny.bert, "--csv", saved(COMMAS), "-o", out]
    cli.run(*arguments)
    vectors = [json.loads(row[2]) for row in rows_of(out)[1:]]
    np.testing.assert_allclose(vectors, api(tiny.bert).embed(TEXTS), atol=1e-4)

    cli.run(*arguments, "--similarity")
    header, first, _ = rows_of(out)
    assert header == ["id", "Text", "similarity_0", "similarity_1"]
    assert float(first[2]) == pytest.approx(1, abs=1e-5)


def test_a_table_given_as_lines_gets_a_note(tiny, saved):
    assert "use --csv" in cli.run("embed", "-m", tiny.bert, "--lines", saved(COMMAS, "a.CSV")).err

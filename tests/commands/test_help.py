"""`--help`, `--version` and shell completion."""

import importlib.metadata
import shlex

import pytest

from inferloom.registry import discover
from support import cli


def test_version_is_the_distributions():
    assert cli.run("--version").out == f"inferloom {importlib.metadata.version('inferloom')}\n"


@pytest.mark.parametrize("name", sorted(discover().commands))
def test_help_ends_with_examples_that_parse(name):
    shown = cli.run(name, "--help").out
    examples = shown.rpartition("\nExample")[2].splitlines()[1:]

    assert cli.run(name, "-h").out == shown
    assert any(" -" in example for example in examples)
    for words in map(shlex.split, examples):
        assert words[:2] == ["inferloom", name]
        cli.parse(words[1:], discover())


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("ge", ["plain,generate"]),
        ("generate -ngl 3 --min-p", ["plain,--min-p"]),
        ("generate -m mod", ["file,mod"]),
        ("convert mod", ["file,mod"]),
        ("chat --backend c", ["plain,cpu", "plain,cuda"]),
        ("info --quantize q8", ["plain,Q8_0"]),
    ],
)
def test_bash_completes(monkeypatch, capsys, line, offered):
    monkeypatch.setenv("_INFERLOOM_COMPLETE", "bash_complete")
    monkeypatch.setenv("COMP_WORDS", f"inferloom {line}")
    monkeypatch.setenv("COMP_CWORD", str(len(line.split())))

    with pytest.raises(SystemExit, match="0"):
        cli.main([])

    assert capsys.readouterr().out.split() == offered

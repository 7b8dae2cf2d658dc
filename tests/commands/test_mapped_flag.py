"""`--mapped` reaches the backend from every command that runs a model as its flags say."""

import pytest

from inferloom.registry import discover
from support import cli, serving


@pytest.fixture(autouse=True)
def packed(tmp_path, monkeypatch):
    monkeypatch.setenv("INFERLOOM_CACHE", str(tmp_path))
    return tmp_path / "packed"


@pytest.mark.parametrize(
    ("command", "model", "flags"),
    [
        ("generate", "llama", ["-p", "a", "-n", 4, "--temp", 0]),
        ("generate", "t5", ["-p", "a", "-n", 4, "--temp", 0]),
        ("chat", "llama", ["-p", "a", "-n", 4, "--temp", 0]),
        ("embed", "bert", ["-p", "a"]),
        ("rerank", "reranker", ["-q", "a", "b"]),
    ],
)
def test_the_output_is_the_same_from_a_packed_copy(command, model, flags, tiny, packed):
    arguments = [command, "-m", getattr(tiny, model), "-t", 1, *flags]
    expected = cli.run(*arguments).out
    assert not packed.exists()

    assert cli.run(*arguments, "--mapped").out == expected
    assert len(list(packed.glob("*.packed"))) == 1


def test_perplexity_and_each_variant_of_compare_get_a_copy(tiny, saved, packed):
    flags = ["-f", saved("a story " * 20), "-c", 32, "--chunks", 2, "-t", 1, "--mapped"]

    cli.run("perplexity", "-m", tiny.other_llama, *flags)
    assert len(list(packed.glob("*.packed"))) == 1
    cli.run("compare", tiny.llama, "--quantize", "Q8_0", *flags)
    assert len(list(packed.glob("*.packed"))) == 3


def test_the_server_says_where_its_copy_lies(tiny, packed):
    with serving.launch("-m", tiny.llama, "-t", 1, "--mapped") as client:
        (copy,) = packed.glob("*.packed")
        assert str(copy) in client.log()


def test_whatever_takes_a_backend_takes_the_flag():
    registry = discover()
    commands = [each.build(registry) for each in registry.commands.values()]
    flags = [{flag for each in command.params for flag in each.opts} for command in commands]

    assert {"--mapped" in each for each in flags if "--backend" in each} == {True}

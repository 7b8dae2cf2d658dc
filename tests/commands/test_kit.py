"""The command kit, as an outside plugin uses it."""

import click
import pytest

import inferloom_command_kit as kit
from inferloom import InferloomError
from inferloom.errors import InvalidInput
from inferloom.registry import discover
from support import cli, pickling_cluster


def shown_for(message, *arguments):
    registry = discover()

    @kit.command("fail")
    @kit.generation_flags(registry)
    @click.option("--truncate", is_flag=True)
    @kit.chat_template_flag
    @kit.model_flags()
    def fail(**values):
        raise InvalidInput(message)

    with pytest.raises(InferloomError) as caught:
        fail.main(arguments or ["-m", "model.gguf"], standalone_mode=False)
    return str(caught.value)


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        ("Ask for it (truncate=True).", "Ask for it (--truncate)."),
        (
            "The cache's type: cache_type_k='f32' helps.",
            "The cache's type: --cache-type-k 'f32' helps.",
        ),
        ("Give one with chat_template=, or not.", "Give one with --chat-template-file, or not."),
        ("max_tokens=9 exceeds context=8.", "--max-tokens 9 exceeds --ctx-size 8."),
        ("Set speculate=False.", "Set --no-speculate."),
        ('seed="it\'s seed=1" is bad; see seed=.', '--seed "it\'s seed=1" is bad; see --seed.'),
        (r"'a\' seed=1' needs seed=2", r"'a\' seed=1' needs --seed 2"),
    ],
)
def test_a_message_names_the_commands_flags(message, shown):
    assert shown_for(message) == shown


@pytest.mark.parametrize(
    "message",
    [
        "This command has no flag for pooling='mean'.",
        "'Set truncate=True and seed=1' is no token.",
        "The text 'was cut short, seed=1",
        "https://example.org/?seed=1 and llama.context=8",
    ],
)
def test_other_text_stays(message):
    assert shown_for(message) == message


def test_a_path_that_the_user_typed_stays():
    shown = shown_for("Cannot read run seed=1.gguf; set seed=2.", "-m", "run seed=1.gguf")
    assert shown == "Cannot read run seed=1.gguf; set --seed 2."


def test_a_failed_input_names_flags_in_its_record(tiny):
    outcome = cli.run("embed", "-m", tiny.bert, "--lines", "-", stdin="x" * 300, code=1)
    assert outcome.records[0]["error"].endswith("--truncate.")


def test_a_warning_names_flags(tiny):
    outcome = cli.run("generate", "-m", tiny.llama, "-p", "a", "-n", 1, "-c", 9000)
    assert "inferloom: --ctx-size 9000 is more than" in outcome.err


def test_a_journal_of_another_format_is_left_alone(tmp_path):
    path, run = tmp_path / "journal", {"data": "abc", "settings": {"sizes": (1, 2)}}
    for earlier in ([], [7]):
        with kit.open_journal(path, run, format="mine") as journal:
            assert journal.records(int) == earlier
            journal.add(7)
    before = path.read_bytes()

    with (
        pytest.raises(InvalidInput, match="no checkpoint"),
        kit.open_journal(path, run, format="m"),
    ):
        pass
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (before, [path])


@pytest.fixture
def cluster(monkeypatch):
    return pickling_cluster.install(monkeypatch)


@pytest.mark.parametrize(
    ("kind", "command"),
    [
        ("llama", "generate -n 4 -s 1 --json --lines"),
        ("llama", "chat -n 4 -s 1 --system Hi --json --lines"),
        ("bert", "embed --lines"),
        ("llama", "perplexity -c 8 --json -f"),
    ],
)
def test_any_cluster_plugin_gives_the_results_of_one_process(tiny, saved, cluster, kind, command):
    lines = saved("The first line\n\nThe third line\n")
    arguments = [*command.split(), lines, "-m", getattr(tiny, kind), "-t", 1]

    outcome = cli.run(*arguments, "--mock", "there", "--workers", 3)

    assert outcome.out == cli.run(*arguments).out
    assert (cluster.connections, len(cluster.blocks)) == ([("there", 3)], 3)


def test_two_clusters_are_refused(cluster):
    flags = ["--lines", "-", "--mock", "a", "--ray", "b"]
    assert "only one of --mock or --ray" in cli.refusal("embed", "-m", "m", *flags, code=2)

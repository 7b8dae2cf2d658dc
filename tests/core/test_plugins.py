import pytest

from inferloom._cli import main
from inferloom.errors import PluginError
from inferloom.registry import discover
from support.scripted import ScriptPlugin

GREETER = """
import click
import inferloom
from inferloom.command import Command

@click.command()
@click.option("--fail", is_flag=True)
def greet(fail):
    if fail:
        raise inferloom.InferloomError("No greeting today.")
    click.echo("hello")

@inferloom.hookimpl
def inferloom_commands():
    return [Command(name="greet", summary="Say hello.", build=lambda registry: greet)]
"""


@pytest.fixture
def plugin_file(tmp_path):
    def write(source):
        path = tmp_path / "mine.py"
        path.write_text(source)
        return str(path)

    return write


def test_every_built_in_plugin_loads_and_registers_something():
    plugins = discover().plugins

    assert {"llama", "cpu", "gguf"} <= {plugin.name for plugin in plugins}
    assert [plugin for plugin in plugins if plugin.error or not plugin.records] == []


def test_a_plugin_file_adds_a_command_from_anywhere_on_the_line(plugin_file, capsys):
    path = plugin_file(GREETER)

    assert main(["--plugin", path, "greet"]) == main(["greet", f"--plugin={path}"]) == 0
    assert capsys.readouterr().out == "hello\nhello\n"


def test_exit_codes_tell_failure_from_wrong_usage(plugin_file, capsys):
    assert main(["--plugin", plugin_file(GREETER), "greet", "--fail"]) == 1
    assert capsys.readouterr() == ("", "inferloom: error: No greeting today.\n")
    assert main(["genrate"]) == 2
    assert "Did you mean 'generate'?" in capsys.readouterr().err


def test_the_bare_program_shows_a_first_command(capsys):
    assert main([]) == 0
    assert "inferloom chat -m HuggingFaceTB/SmolLM2-135M-Instruct" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("import no_such_module", "ModuleNotFoundError"),
        ("raise SystemExit('needs a licence')", "failed to load: SystemExit: needs a licence"),
        ("x = 1", "registers nothing"),
        ("@inferloom.hookimpl\ndef inferloom_oracles(): return []", "may need a newer one"),
        ("@inferloom.hookimpl\ndef inferloom_ops(version): return []", "newer one.*version"),
        ("@inferloom.hookimpl\ndef inferloom_ops(): return 1", "must return a list"),
        ("@inferloom.hookimpl\ndef inferloom_ops(): return ['x']", "inferloom_ops returned 'x'"),
    ],
)
def test_a_faulty_plugin_file_is_explained(plugin_file, source, message):
    with pytest.raises(PluginError, match=message):
        discover([plugin_file(f"import inferloom\n{source}")])


def test_one_plugin_needs_no_list():
    assert "script" in discover(ScriptPlugin()).options


@pytest.mark.parametrize("error", ["RuntimeError", "SystemExit"])
def test_an_installed_plugin_that_fails_is_reported_and_stops_nothing(beside_installed, error):
    report = beside_installed("broken", f"raise {error}('out of order')")()

    assert f"{error}: out of order" in report
    assert "llama" in report

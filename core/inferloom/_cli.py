"""The `inferloom` program: finds the commands that plugins register, and reports failures."""

import logging
import os
import sys
from collections.abc import Sequence

import click

from inferloom._cli_streams import guarded_streams
from inferloom.errors import InferloomError, suggest
from inferloom.registry import Registry, discover

_HELP = """Run language models from GGUF files, Hugging Face folders or the hub.

\b
Try this first; it downloads 270 MB:
  inferloom chat -m HuggingFaceTB/SmolLM2-135M-Instruct -p "Why is the sky blue?"
"""


class _Commands(click.Group):
    """Builds only the command that is used."""

    def __init__(self, registry: Registry):
        super().__init__("inferloom", help=_HELP, invoke_without_command=True, callback=_greet)
        self.context_settings["help_option_names"] = ["-h", "--help"]
        self._registry = registry
        click.option(
            "--plugin",
            type=click.Path(),
            metavar="FILE",
            expose_value=False,
            help="Load a plugin from a Python file. Repeatable, anywhere on the line.",
        )(self)
        click.version_option(package_name="inferloom", message="%(prog)s %(version)s")(self)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(self._registry.commands)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        commands = self._registry.commands
        if cmd_name in commands:
            return commands[cmd_name].build(self._registry)
        if ctx.resilient_parsing or cmd_name.startswith("-"):
            return None
        ctx.fail(
            f"No command is named {cmd_name!r}.{suggest(cmd_name, commands)} {commands.listing()}"
        )

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        rows = sorted((each.name, each.summary) for each in self._registry.commands.claims())
        with formatter.section("Commands"):
            formatter.write_dl(rows)


def _greet() -> None:
    context = click.get_current_context()
    if context.invoked_subcommand is None:
        click.echo(context.get_help())


def _take_plugins(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """Plugins declare commands and flags, so they have to be loaded before any parsing."""
    plugins: list[str] = []
    others: list[str] = []
    remaining = iter(arguments)
    for argument in remaining:
        if argument == "--":
            others += [argument, *remaining]
        elif argument.startswith("--plugin="):
            plugins.append(argument.removeprefix("--plugin="))
        elif argument == "--plugin" and (path := next(remaining, None)) is not None:
            plugins.append(path)
        else:
            others.append(argument)
    return plugins, others


def _log_to_stderr() -> logging.Handler:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("inferloom: %(message)s"))
    logger = logging.getLogger("inferloom")
    logger.addHandler(handler)
    level = os.environ.get("INFERLOOM_LOG", "").upper()
    if level in logging.getLevelNamesMapping():
        logger.setLevel(level)
    elif level:
        logger.warning("INFERLOOM_LOG=%r is no level; use debug, info, warning or error.", level)
    return handler


@guarded_streams()
def main(arguments: Sequence[str] | None = None) -> int:
    plugins, others = _take_plugins(sys.argv[1:] if arguments is None else arguments)
    handler = _log_to_stderr()
    try:
        code = _Commands(discover(plugins)).main(others, "inferloom", standalone_mode=False)
        return code if isinstance(code, int) else 0
    except InferloomError as error:
        click.echo(f"inferloom: error: {error}", err=True)
        return 1
    except click.ClickException as error:
        error.show()
        return error.exit_code
    except OSError as error:  # such as a full disk under what click or a plugin prints itself
        click.echo(f"inferloom: error: {error}", err=True)
        logging.getLogger("inferloom").debug("It was raised here:", exc_info=True)
        return 1
    except (click.Abort, KeyboardInterrupt):
        return 130
    finally:
        logging.getLogger("inferloom").removeHandler(handler)

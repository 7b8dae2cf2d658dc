"""Texts from `-p`, `-f` or a pipe."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import click

from inferloom_command_kit import bundle, escaped_text, read_prompt

STANDARD_INPUT = "-"

_ESCAPE_FLAG = click.option(
    "-e",
    "--escape/--no-escape",
    default=True,
    is_eager=True,
    help=r"Read \n, \r, \t, \', \", \\ and \xNN in arguments (never in files). On by default.",
)


def prompt_flags(noun: str, *, required: bool = False) -> Callable[[Any], Any]:
    """Add `-p`, `-f` and `--escape`. The command gets a list of `texts`.

    If a text is `required` and neither flag gives one, it is read from a pipe.
    """

    def texts(prompt: Sequence[str], file: Sequence[str], escape: bool) -> list[str]:
        if prompt and file:
            raise click.UsageError("Give either -p or -f, not both.")
        given = [*prompt, *map(read_prompt, file)]
        return or_piped(given) if required else given

    return bundle(
        "texts",
        texts,
        click.option(
            "-p",
            "--prompt",
            multiple=True,
            type=escaped_text,
            metavar="TEXT",
            help=f"One {noun}, newlines and all. May be repeated.",
        ),
        click.option(
            "-f",
            "--file",
            multiple=True,
            metavar="FILE",
            help=f"A file that holds one {noun}; - is standard input. May be repeated.",
        ),
        _ESCAPE_FLAG,
    )


def or_piped(texts: list[str]) -> list[str]:
    """The texts of `-p` or `-f`, or else the one that is piped in."""
    if texts:
        return texts
    if sys.stdin is not None and not sys.stdin.isatty() and (text := read_prompt(STANDARD_INPUT)):
        return [text]
    raise click.UsageError("There is no text. Give it with -p TEXT or -f FILE, or pipe it in.")

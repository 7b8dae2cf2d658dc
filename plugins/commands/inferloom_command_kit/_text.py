"""Text from arguments, in which backslash escapes apply, and from files, in which none do."""

import io
import re
import sys
import weakref
from collections.abc import MutableMapping, Sequence
from typing import cast

import click

import inferloom_files as files
from inferloom.errors import InvalidInput
from inferloom_command_kit._flags import Decorator, bundle
from inferloom_command_kit._output import note

STANDARD_INPUT = "-"

_ESCAPES_ON = "inferloom.escapes"
_ESCAPE = re.compile(rb"""\\(?:x([0-9a-fA-F]{2})|([nrt'"\\]))""")
_LETTERS = {b"n": b"\n", b"r": b"\r", b"t": b"\t"}

# Keeps each reader alive, as collecting it would close standard input.
_readers: MutableMapping[object, files.TextReader] = weakref.WeakKeyDictionary()


def escaped_text(text: str) -> str:
    """A click type that applies llama.cpp's escapes. Any other backslash stays."""
    data = text.encode(errors="surrogateescape")
    if click.get_current_context().meta.get(_ESCAPES_ON, True):
        data = _ESCAPE.sub(_unescaped, data)
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        raise click.BadParameter(f"it is not UTF-8 text, at byte {error.start}.") from None


def _unescaped(match: re.Match[bytes]) -> bytes:
    return bytes([int(match[1], 16)]) if match[1] else _LETTERS.get(match[2], match[2])


_ESCAPE_FLAG: Decorator = click.option(
    "-e",
    "--escape/--no-escape",
    default=True,
    is_eager=True,
    expose_value=False,
    callback=lambda context, flag, on: context.meta.update({_ESCAPES_ON: on}),
    help=r"Read \n, \r, \t, \', \", \\ and \xNN in arguments (never in files). On by default.",
)


def standard_input() -> files.TextReader:
    if sys.stdin is None:
        raise InvalidInput("Standard input is closed, so there is nothing to read.")
    if sys.stdin in _readers:
        raise click.UsageError("Standard input can be read only once. Put one text in a file.")
    stream = cast(io.BufferedReader, sys.stdin.buffer)
    _readers[sys.stdin] = files.text_reader(stream, "Standard input")
    return _readers[sys.stdin]


def read_prompt(path: str) -> str:
    """A file's text less the one newline that an editor ends it with."""
    text = standard_input().read() if path == STANDARD_INPUT else files.read_text(path)
    note_blank_ending(text, "Standard input" if path == STANDARD_INPUT else path)
    return text.removesuffix("\n")


def note_blank_ending(text: str, name: str) -> None:
    """Warn of blank lines at the end of a file: they change the text, and are easy to miss."""
    _, line_end, last_line = text.removesuffix("\n").rpartition("\n")
    if line_end and not last_line.strip():
        note(f"{name} ends with blank lines, which count as part of its text.")


def prompt_flags(noun: str, *, required: bool = False) -> Decorator:
    """Add `-p`, `-f` and `--escape`. The command gets a list of `texts`.

    If a text is `required` and neither flag gives one, it is read from a pipe.
    """

    def texts(prompt: Sequence[str], file: Sequence[str]) -> list[str]:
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

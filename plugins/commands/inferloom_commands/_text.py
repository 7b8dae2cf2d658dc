"""Text from the command line, where escapes count, and from files, where they never do."""

import io
import re
import sys
import weakref
from collections.abc import MutableMapping, Sequence
from typing import cast

import click

import inferloom_files as files
from inferloom.errors import InvalidInput
from inferloom_commands._flags import Decorator, Flag, bundle
from inferloom_commands._output import note

STANDARD_INPUT = "-"

_ESCAPES_ON = "inferloom.escapes"
_ESCAPE = re.compile(rb"""\\(?:x([0-9a-fA-F]{2})|([nrt'"\\]))""")
_LETTERS = {b"n": b"\n", b"r": b"\r", b"t": b"\t"}

# A reader is kept, since dropping it would close the stream beneath it.
_readers: MutableMapping[object, files.TextReader] = weakref.WeakKeyDictionary()


def escaped_text(text: str) -> str:
    """The type of a flag whose value may hold llama.cpp's escapes. Others stay as they are."""
    data = text.encode(errors="surrogateescape")
    if click.get_current_context().meta.get(_ESCAPES_ON, True):
        data = _ESCAPE.sub(_unescaped, data)
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        raise click.BadParameter(f"it is not UTF-8 text, at byte {error.start}.") from None


def _unescaped(match: re.Match[bytes]) -> bytes:
    return bytes([int(match[1], 16)]) if match[1] else _LETTERS.get(match[2], match[2])


escape_flag: Decorator = click.option(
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
    """They may be meant, so they stay, but an editor does not show them."""
    _, line_end, last_line = text.removesuffix("\n").rpartition("\n")
    if line_end and not last_line.strip():
        note(f"{name} ends with blank lines, which count as part of its text.")


def prompt_flags(noun: str) -> Decorator:
    """Add `-p` and `-f`. The command gets their `texts`."""

    def texts(prompt: Sequence[str], file: Sequence[str]) -> list[str]:
        if prompt and file:
            raise click.UsageError("Give either -p or -f, not both.")
        return [*prompt, *map(read_prompt, file)]

    return bundle(
        "texts",
        texts,
        Flag(
            ["-p", "--prompt"],
            multiple=True,
            type=escaped_text,
            metavar="TEXT",
            help=f"One {noun}, newlines and all. May be repeated.",
        ),
        Flag(
            ["-f", "--file"],
            multiple=True,
            metavar="FILE",
            help=f"A file that holds one {noun}; - is standard input. May be repeated.",
        ),
    )


def or_piped(texts: list[str]) -> list[str]:
    """The texts of `-p` or `-f`, or else the one that is piped in."""
    if texts:
        return texts
    if sys.stdin is not None and not sys.stdin.isatty() and (text := read_prompt(STANDARD_INPUT)):
        return [text]
    raise click.UsageError("There is no text. Give it with -p TEXT or -f FILE, or pipe it in.")

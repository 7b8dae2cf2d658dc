"""Text from arguments, in which backslash escapes apply, and from files, in which none do."""

import io
import re
import sys
import weakref
from collections.abc import MutableMapping
from typing import cast

import click

import inferloom_files as files
from inferloom.errors import InvalidInput
from inferloom_command_kit._output import note

_ESCAPE = re.compile(rb"""\\(?:x([0-9a-fA-F]{2})|([nrt'"\\]))""")
_LETTERS = {b"n": b"\n", b"r": b"\r", b"t": b"\t"}

# Keeps each reader alive, as collecting it would close standard input.
_readers: MutableMapping[object, files.TextReader] = weakref.WeakKeyDictionary()


def escaped_text(text: str) -> str:
    """A click type that applies llama.cpp's escapes. Any other backslash stays.

    An eager flag named `escape` turns them off.
    """
    data = text.encode(errors="surrogateescape")
    if click.get_current_context().params.get("escape", True):
        data = _ESCAPE.sub(_unescaped, data)
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        raise click.BadParameter(f"it is not UTF-8 text, at byte {error.start}.") from None


def _unescaped(match: re.Match[bytes]) -> bytes:
    return bytes([int(match[1], 16)]) if match[1] else _LETTERS.get(match[2], match[2])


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
    text = standard_input().read() if path == "-" else files.read_text(path)
    note_blank_ending(text, "Standard input" if path == "-" else path)
    return text.removesuffix("\n")


def note_blank_ending(text: str, name: str) -> None:
    """Warn of blank lines at the end of a file: they change the text, and are easy to miss."""
    _, line_end, last_line = text.removesuffix("\n").rpartition("\n")
    if line_end and not last_line.strip():
        note(f"{name} ends with blank lines, which count as part of its text.")

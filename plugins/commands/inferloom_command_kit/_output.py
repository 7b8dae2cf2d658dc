"""Results go to stdout, as UTF-8 whatever the locale; progress and timings go to stderr."""

import json
import math
import os
import re
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import click
import numpy as np

from inferloom import InferloomError
from inferloom_command_kit._appending import STDOUT, append_bytes, writing

if TYPE_CHECKING:
    from tqdm import tqdm

# Characters that `json.dumps` leaves unescaped, but that control a terminal or end a line.
_UNSAFE_IN_JSON = re.compile("[\x7f-\x9f\u2028\u2029\ud800-\udfff]")
_UNSAFE_IN_LINE = re.compile("[\\\\\x00-\x08\x0a-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")
_UNSAFE_ON_TERMINAL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def print_line(text: str = "", *, end: str = "\n") -> None:
    """Print text unchanged, except that control codes are escaped for a terminal."""
    if sys.stdout is None:
        raise InferloomError("Cannot write to standard output: it is closed.")
    text += end
    if sys.stdout.isatty():
        text = _UNSAFE_ON_TERMINAL.sub(_escaped, text)
    with writing(STDOUT):
        sys.stdout.flush()
    # Python's layers above the file lose count of a write that is cut short.
    file = getattr(sys.stdout.buffer, "raw", sys.stdout.buffer)
    append_bytes(file, text.encode(errors="backslashreplace"), STDOUT)


def abandon_stdout() -> None:
    """Point stdout at the null device, so that the flush at exit does not fail once more."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def print_json(value: Any) -> None:
    print_line(json_line(value))


def table(rows: Iterable[Sequence[str]]) -> str:
    cells = [[one_line(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "".join("  ".join(map(str.ljust, row, widths)).rstrip() + "\n" for row in cells)


def note(text: str, *, end: str = "\n") -> None:
    if sys.stderr is not None and sys.stderr.isatty():
        text = _UNSAFE_ON_TERMINAL.sub(_escaped, text)
    click.echo(text + end, nl=False, err=True)


def json_line(value: Any) -> str:
    """Strict JSON on one line, with null for a number that is not finite."""
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False, default=_plain)
    except ValueError:
        text = json.dumps(_finite(value), ensure_ascii=False)
    return _UNSAFE_IN_JSON.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def one_line(text: str) -> str:
    """Write line breaks, other control codes and the backslash as Python's escapes."""
    return _UNSAFE_IN_LINE.sub(_escaped, text)


def progress_bar(*, wanted: bool | None = None, **settings: Any) -> "tqdm[Any]":
    """A tqdm bar on stderr. Unless `wanted` decides, only a terminal shows it."""
    from tqdm import tqdm

    hidden = None if wanted is None else not wanted
    return tqdm(file=sys.stderr, disable=hidden, dynamic_ncols=True, **settings)


def _escaped(match: re.Match[str]) -> str:
    # `surrogateescape` keeps a stray byte as U+DC00 plus its value.
    return match[0].encode("unicode_escape").decode().replace("\\udc", "\\x")


def _plain(value: np.ndarray[Any, Any] | np.generic) -> Any:
    # Going through `str` gives a float32 the fewest digits that round-trip.
    return (value.astype(str).astype(float) if value.dtype == np.float32 else value).tolist()


def _finite(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = _plain(value)
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value

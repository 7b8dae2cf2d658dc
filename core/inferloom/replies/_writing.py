"""Writes calls as a format's models do, for a template that does not write them itself."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from inferloom.replies._format import ReplyFormat

Piece: TypeAlias = tuple[str, bool]
"""A text, and whether it is the format's own. Only those may spell control tokens."""


def written_calls(form: ReplyFormat, calls: Sequence[tuple[str, Any]]) -> Iterator[Piece]:
    """A call is a name and its arguments."""
    yield form.openings[0], True
    for index, (name, arguments) in enumerate(calls):
        if index:
            yield form.separator or "\n", True
        slots = {
            "$NAME": [(name, False)],
            "$ID": [(f"{index:09}", False)],
            "$ARGUMENTS": list(_arguments(form, arguments)),
        }
        yield from _filled(form.calls[0], slots)
    yield form.closing, True


def _filled(layout: str, slots: Mapping[str, list[Piece]]) -> Iterator[Piece]:
    for part in re.split(f"({'|'.join(map(re.escape, slots))})", layout):
        yield from slots.get(part, [(part, True)])


def _arguments(form: ReplyFormat, arguments: Any) -> Iterator[Piece]:
    if form.argument is None or not isinstance(arguments, dict):
        yield from _value(form, arguments)
        return
    for index, (key, value) in enumerate(arguments.items()):
        if index:
            yield form.argument_separator, True
        is_raw = form.values == "raw" and isinstance(value, str)
        written = [(value, False)] if is_raw else list(_value(form, value))
        yield from _filled(form.argument, {"$KEY": [(str(key), False)], "$VALUE": written})


def _value(form: ReplyFormat, value: Any) -> Iterator[Piece]:
    if form.values == "python" and isinstance(value, bool | None):
        yield repr(value), False
    elif form.values != "bare keys" or not isinstance(value, str | list | dict):
        yield json.dumps(value, ensure_ascii=False), False
    elif isinstance(value, str):
        assert form.quotes
        yield from ((form.quotes[0], True), (value, False), (form.quotes[1], True))
    else:
        is_object = isinstance(value, dict)
        yield "{" if is_object else "[", False
        for index, item in enumerate(value):
            yield "," * bool(index) + (f"{item}:" if is_object else ""), False
            yield from _value(form, value[item] if is_object else item)
        yield "}" if is_object else "]", False

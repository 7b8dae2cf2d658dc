"""The limits on time and memory for one rendering of a chat template, which is untrusted code.

MiniJinja (3.1) has such limits built in, but it copies strings into Rust, which loses the marks of
`_own_text`. It also differs from the Jinja that transformers renders with: it has no `%`
formatting, `rsplit`, `partition` or `removeprefix`, and `none is iterable` is true there.
"""

import contextlib
import contextvars
import re
import string
import time
from collections.abc import Iterable, Iterator, Mapping, MappingView, Sequence
from typing import Any, TypeVar

# Compiling cannot be interrupted. Its cost grows with the syntax tree's nodes times their names.
MAX_PARTS = 1 << 15
MAX_NAMES = 512

MAX_SECONDS = 3
MAX_VALUE_SIZE = 1 << 22
MAX_TOTAL_SIZE = 1 << 27
ITEM_SIZE = 8
"""Sizes are in characters, and an item of a list or mapping counts as this many more."""

MAX_INTEGER_BITS = 128
_MAX_COMPARISONS = 1 << 30
_WIDE_FIELD = re.compile(r"\d{4}|[*{]")
_PERCENT_FIELD = re.compile(r"%(?:\([^()]*\))?([^a-zA-Z%]*)")

Value = TypeVar("Value")


class OverLimit(Exception):
    """Its message completes the sentence "The chat template ..."."""


class Budget:
    """What one rendering has used. `check_*` only tests a limit; `charge*` adds to the total."""

    def __init__(self) -> None:
        # CPU time, so that a busy machine does not make a good template fail.
        self._deadline = time.thread_time() + MAX_SECONDS
        self._total = 0
        # By id. Each entry holds its object, so that the id cannot be reused.
        self._sizes: dict[int, tuple[object, int]] = {}

    def check_time(self) -> None:
        if time.thread_time() > self._deadline:
            raise OverLimit(f"ran for more than {MAX_SECONDS} seconds")

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Time spent within is not the template's."""
        started = time.thread_time()
        yield
        self._deadline += time.thread_time() - started

    def check_size(self, size: int) -> None:
        """Call before making a value of this size."""
        self.check_time()
        if size > MAX_VALUE_SIZE:
            raise OverLimit(f"needs a text or list of over {MAX_VALUE_SIZE:,} characters")

    def charge_size(self, size: int) -> None:
        self._total += size
        if self._total > MAX_TOTAL_SIZE:
            raise OverLimit(f"makes over {MAX_TOTAL_SIZE:,} characters in all")

    def charge(self, value: Value) -> Value:
        """Call with every value that was made."""
        self.check_size(self.size(value))
        if isinstance(value, str):
            self.charge_size(len(value))
        return value

    def within_limits(self, values: Iterable[Value]) -> Iterator[Value]:
        """Pass the values on, checking the time and their total size at each."""
        total = 0
        for value in values:
            total += ITEM_SIZE + self.size(value)
            self.check_size(total)
            yield value

    def size(self, value: Any) -> int:
        """What a value takes when written out: a list that holds another twice counts it twice."""
        if isinstance(value, str):
            return len(value)
        if isinstance(value, int) and value.bit_length() > MAX_INTEGER_BITS:
            raise OverLimit(f"needs a number of over {MAX_INTEGER_BITS} bits")
        if not isinstance(value, list | tuple | Mapping | MappingView):
            return ITEM_SIZE
        if id(value) not in self._sizes:
            items: Any = [*value, *value.values()] if isinstance(value, Mapping) else value
            self._sizes[id(value)] = value, sum(ITEM_SIZE + self.size(item) for item in items)
            self.charge_size(ITEM_SIZE * (len(items) + 4))
        return self._sizes[id(value)][1]

    def check_operation(
        self, name: str, subject: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        """Refuse an operator, filter or method if this one call could far exceed the limits."""
        given = [*args, *kwargs.values()]
        size, given_size = self.size(subject), sum(map(self.size, given))
        match name:
            case "*":
                for repeated, times in ((subject, given[0]), (given[0], subject)):
                    if isinstance(repeated, str | list | tuple) and isinstance(times, int):
                        self.check_size(self.size(repeated) * times)
            case "-" if any(isinstance(side, MappingView) for side in (subject, *given)):
                raise OverLimit("makes a set")  # colliding hashes could take minutes
            case "**" if abs(given[0]) > MAX_INTEGER_BITS:
                raise OverLimit(f"needs a number of over {MAX_INTEGER_BITS} bits")
            case "%" if isinstance(subject, str):
                self._check_format_fields(_PERCENT_FIELD.findall(subject), size, given_size)
            case "format":
                self._check_format_fields(_brace_fields(subject), size, given_size)
            case "replace":
                old, new, *_ = *args, *(kwargs[key] for key in ("old", "new") if key in kwargs)
                self.check_size(size + str(subject).count(str(old)) * len(str(new)))
            case "indent":
                width = max([4, *(item for item in given if isinstance(item, int))]) + given_size
                self.check_size(size + (len(str(subject).splitlines()) + 1) * width)
            case "strip" | "lstrip" | "rstrip" | "trim" | "rsplit" | "rpartition" | "rfind":
                if size * given_size > _MAX_COMPARISONS:
                    raise OverLimit(f"asks {name} for over {_MAX_COMPARISONS:,} comparisons")

    def _check_format_fields(self, formats: list[str], size: int, given_size: int) -> None:
        if any(_WIDE_FIELD.search(spec) or "(" in spec for spec in formats):
            raise OverLimit("formats a field whose width is computed or over 999")
        self.check_size(size + len(formats) * (given_size + 999))


def _brace_fields(template: str) -> list[str]:
    formats = []
    for _, field, spec, _ in string.Formatter().parse(template):
        if field is not None:
            if "." in field or "[" in field:
                raise OverLimit("reads an attribute through a format string")
            formats.append(spec or "")
    return formats


_current: contextvars.ContextVar[Budget] = contextvars.ContextVar("chat template budget")
budget = _current.get


@contextlib.contextmanager
def fresh_budget() -> Iterator[None]:
    previous = _current.set(Budget())
    try:
        yield
    finally:
        _current.reset(previous)

"""Flags in sections of the help, and groups of flags that reach a command as one value."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import click

Callback: TypeAlias = Callable[..., None]
Decorator: TypeAlias = Callable[[Callback], Callback]

SECTIONS = ("Options", "Many inputs", "Model", "Generation")
PATH_METAVARS = ("FILE", "FOLDER", "SOURCE")

json_flag: Decorator = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


class Flag(click.Option):
    """A flag that `--help` lists under `section`.

    `option` is what the library's messages call it, where that is not the flag's own name.
    """

    def __init__(
        self, names: Sequence[str], *, section: str, option: str | None = None, **settings: Any
    ):
        super().__init__(names, **settings)
        self.section, self.option = section, option


def section_option(section: str) -> Callable[..., Decorator]:
    """`click.option`, for flags that the help lists under `section`."""
    return functools.partial(click.option, cls=Flag, section=section)


def bundle(keyword: str, make: Callable[..., Any], *flags: Decorator) -> Decorator:
    """Combine `click.option`s. The command gets `make(**their values)` as `keyword`."""

    def add_flags(function: Callback) -> Callback:
        for flag in reversed(flags):
            function = flag(function)
        return function

    def decorate(function: Callback) -> Callback:
        names = [flag.name for flag in flags_of(add_flags(lambda: None)) if flag.expose_value]

        @functools.wraps(function)
        def bundled(**values: Any) -> None:
            own = {name: values.pop(name) for name in names if name}
            function(**values, **{keyword: make(**own)})

        return add_flags(bundled)

    return decorate


def flags_of(function: Callback) -> list[click.Parameter]:
    """The flags that decorators have added to a function so far."""
    # click takes them off the function that it makes a command of, so it is given a copy.
    return click.command()(functools.wraps(function)(lambda: None)).params


def byte_count(text: str) -> int:
    """A click type for sizes such as 700M or 2.5GiB. The units are powers of 1,024."""
    if not (
        found := re.fullmatch(r"(\d{1,18}(?:\.\d+)?) *(?:([KMGT])(?:I?B)?)?", text.strip().upper())
    ):
        raise click.BadParameter(f"{text!r} is no number of bytes, such as 700M or 2.5G.")
    return int(float(found[1]) * (1 << 10 * " KMGT".index(found[2] or " ")))

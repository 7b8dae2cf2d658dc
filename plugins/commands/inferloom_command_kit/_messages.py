"""Turns the options that a library's message names, such as `truncate=True`, into flags."""

import contextlib
import logging
import re
from collections.abc import Iterator

import click

from inferloom_command_kit._flags import Flag

# A string as `repr` writes it. One that was cut short has no closing quote, and runs to the end.
_QUOTED = r"""(?<!\w)(?P<quote>['"`])(?:\\.|(?!(?P=quote))[^\\])*(?:(?P=quote)|\\?\Z)"""
_OPTION = r"(?<![^\s(])(?P<name>[a-z][a-z0-9_]*)=(?P<truth>(?:True|False)\b)?"
_STARTS_A_VALUE = re.compile(r"[^\s.,;:)]")


def with_flag_names(message: str) -> str:
    """Name the running command's flags where `message` names the options behind them.

    Text in quotes stays as it is, and so does what the user typed, such as a path.
    """
    context = click.get_current_context(silent=True)
    if context is None:
        return message
    flags = {
        (flag.option if isinstance(flag, Flag) else None) or flag.name: flag
        for flag in context.command.params
        if isinstance(flag, click.Option) and not flag.hidden
    }

    def translate(match: re.Match[str]) -> str:
        if (flag := flags.get(match["name"] or "")) is None:
            return match[0]
        name = _long_name(flag.opts)
        if flag.is_flag and match["truth"] == "False":
            return _long_name(flag.secondary_opts) if flag.secondary_opts else f"no {name}"
        if flag.is_flag and match["truth"] == "True":
            return name
        if match["truth"]:
            return f"{name} {match['truth']}"
        return f"{name} " if _STARTS_A_VALUE.match(message, match.end()) else name

    typed = [re.escape(text) for text in _typed_texts(context) if "=" in text and text in message]
    return re.sub("|".join([_QUOTED, *typed, _OPTION]), translate, message, flags=re.DOTALL)


@contextlib.contextmanager
def flag_names_in_logs() -> Iterator[None]:
    """Apply `with_flag_names` to the library's warnings until the block ends."""

    def translate(record: logging.LogRecord) -> bool:
        if record.levelno == logging.WARNING:
            record.msg, record.args = with_flag_names(record.getMessage()), None
        return True

    with contextlib.ExitStack() as stack:
        # A logger's own filters would miss the records of its children.
        for handler in logging.getLogger("inferloom").handlers:
            handler.addFilter(translate)
            stack.callback(handler.removeFilter, translate)
        yield


def _long_name(names: list[str]) -> str:
    return next((name for name in names if name.startswith("--")), names[0])


def _typed_texts(context: click.Context) -> list[str]:
    groups = (each if isinstance(each, tuple) else [each] for each in context.params.values())
    return [str(value) for group in groups for value in group]

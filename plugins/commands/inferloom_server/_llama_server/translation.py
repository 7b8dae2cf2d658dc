"""Rewrites llama-server's arguments and variables into this server's arguments."""

import functools
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import click

from inferloom_server._llama_server.table import ROWS, Harmless, Meaning, Refused

_PREFIX = "LLAMA_ARG_"
_TRUTHS = dict.fromkeys(("on", "enabled", "true", "1"), True) | dict.fromkeys(
    ("off", "disabled", "false", "0"), False
)
_MODEL_FLAGS = ("-m", "-hf")
_HUB_FLAGS = ("-hft", "--offline", "-hff")
_CACHE_TYPES = {"bf16": "f32"} | dict.fromkeys(("q4_1", "q5_0", "q5_1", "iq4_nl"), "q8_0")

_log = logging.getLogger("inferloom.server")


class _Flag(NamedTuple):
    spellings: tuple[str, ...]
    takes: str
    """`=` for a value, `?` for an optional one, or nothing."""

    variable: str
    meaning: Meaning


class _Use(NamedTuple):
    flag: _Flag | None
    """None for an argument that is none of llama-server's."""

    written: str
    value: str | None = None


@functools.cache
def _flags() -> list[_Flag]:
    rows = ((meaning, row.split()) for meaning, text in ROWS for row in text.split(","))
    return [
        _Flag(
            spellings=tuple(word for word in words if word[0] == "-"),
            takes="".join(word for word in words if word in ("=", "?")),
            variable="".join(word for word in words if word[0] not in "-=?"),
            meaning=meaning,
        )
        for meaning, words in rows
    ]


def accept_llama_servers_set_up(command: click.Command) -> click.Command:
    parse = command.parse_args
    takes_value = {
        name: not option.is_flag
        for option in command.params
        if isinstance(option, click.Option)
        for name in (*option.opts, *option.secondary_opts)
    }

    def parse_translated(ctx: click.Context, args: list[str]) -> list[str]:
        if not (ctx.resilient_parsing or {"-h", "--help"}.intersection(args)):
            args = _translated(args, os.environ, takes_value)
        return parse(ctx, args)

    command.parse_args = parse_translated  # type: ignore[method-assign]
    return command


def _translated(
    arguments: Sequence[str], environment: Mapping[str, str], takes_value: Mapping[str, bool]
) -> list[str]:
    """As in llama-server, a flag wins over its variable."""
    uses = list(_uses_in(arguments, takes_value))
    given = {_subject(use.flag) for use in uses if use.flag}
    from_environment = [
        use for use in _uses_of(environment) if use.flag and _subject(use.flag) not in given
    ]
    if from_environment:
        _log.warning("Reading %s.", ", ".join(use.written for use in from_environment))
    uses = _with_hub_settings_applied(from_environment + uses)
    # A preset gives way to the flags beside it, as the later of two flags wins.
    uses.sort(key=lambda use: not (use.flag and callable(use.flag.meaning) and not use.flag.takes))
    return [argument for use in uses for argument in _rewritten(use)]


def _subject(flag: _Flag) -> str:
    name = flag.spellings[0]
    return "model" if name in _MODEL_FLAGS else flag.variable.lstrip("!") or name


def _uses_in(arguments: Sequence[str], takes_value: Mapping[str, bool]) -> Iterator[_Use]:
    by_spelling = {name: flag for flag in _flags() for name in flag.spellings}
    rest = list(reversed(arguments))
    while rest:
        argument = rest.pop()
        name, equals, value = (
            argument.partition("=") if argument[:2] == "--" else (argument, "", "")
        )
        flag = by_spelling.get(name) or (
            by_spelling.get(name.replace("_", "-")) if name[:2] == "--" else None
        )
        # A plugin's flag keeps its name.
        if flag is None or (name in takes_value and isinstance(flag.meaning, Harmless | Refused)):
            yield _Use(None, argument)
            if takes_value.get(argument) and rest:
                yield _Use(None, rest.pop())
        elif equals:
            yield _Use(flag, name, value)
        elif flag.takes == "=" and not rest:
            raise click.UsageError(f"{name} needs a value.")
        elif flag.takes == "=" or (flag.takes and rest and rest[-1][:1] != "-"):
            yield _Use(flag, name, rest.pop())
        else:
            yield _Use(flag, name)


def _uses_of(environment: Mapping[str, str]) -> Iterator[_Use]:
    by_variable = {flag.variable: flag for flag in _flags() if flag.variable}
    for name in sorted(name for name in environment if name.startswith(_PREFIX)):
        variable, value = name.removeprefix(_PREFIX), environment[name]
        if variable not in by_variable and "!" + variable.removeprefix("NO_") in by_variable:
            variable, value = variable.removeprefix("NO_"), "0" if variable[:3] == "NO_" else value
        flag = by_variable.get(variable)
        if flag is None and "!" + variable not in by_variable:
            raise click.UsageError(
                f"{name} is set, but unknown here, and it may concern answers or access. Unset it."
            )
        if flag is not None and flag.takes:
            yield _Use(flag, name, value)
        elif value.lower() not in _TRUTHS:
            raise click.UsageError(f"{name} must be true or false, not {value!r:.40}.")
        else:
            yield _Use(flag if _TRUTHS[value.lower()] else by_variable.get("!" + variable), name)


def _with_hub_settings_applied(uses: list[_Use]) -> list[_Use]:
    """The hub's library reads its token and its mode from the environment, once it is imported."""
    by_name = {use.flag.spellings[0]: use for use in uses if use.flag}
    token, offline, file = map(by_name.get, _HUB_FLAGS)
    if token:
        os.environ["HF_TOKEN"] = token.value or ""
    if offline:
        os.environ["HF_HUB_OFFLINE"] = "1"
    if file:
        if (repository := by_name.get("-hf")) is None:
            raise click.UsageError(f"{file.written} needs -hf, the repository that holds the file.")
        named = f"{(repository.value or '').partition(':')[0]}:{file.value}"
        uses = [use._replace(value=named) if use is repository else use for use in uses]
    return [use for use in uses if not (use.flag and use.flag.spellings[0] in _HUB_FLAGS)]


def _rewritten(use: _Use) -> list[str]:
    flag, written, value = use
    if flag is None:
        return [written]
    meaning = flag.meaning
    if isinstance(meaning, Refused):
        raise click.UsageError(f"llama-server's {written} is not supported: {meaning.reason}.")
    if isinstance(meaning, Harmless):
        _log.warning("%s changes nothing here: %s.", written, meaning.reason)
        return []
    if callable(meaning):
        try:
            return meaning(value or "")
        except ValueError:
            raise click.UsageError(f"{written} takes a number, not {value!r:.40}.") from None
    name = meaning or flag.spellings[0]
    if name == "-hf" and value is not None:
        # Aliases go by the order of the models, and click keeps that only within one flag.
        return ["-m", value if ":" in value else f"{value}:GGUF"]
    if name in ("-ctk", "-ctv") and value in _CACHE_TYPES:
        _log.warning(
            "%s %s becomes %s, the nearest type that loses no more.",
            written,
            value,
            _CACHE_TYPES[value],
        )
        value = _CACHE_TYPES[value]
    return [name] if value is None else [name, value]

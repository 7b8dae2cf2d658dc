"""Flags made from the declared generation options, so that a plugin's appear by themselves."""

import functools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import click

import inferloom_files as files
from inferloom import Option
from inferloom.registry import Registry
from inferloom_command_kit._flags import Callback, Decorator, bundle, flags_of, section_option
from inferloom_command_kit._text import escaped_text

# llama.cpp's flags for the core's options, and its numbers for "no limit" and "no seed".
_ALIASES = {
    "max_tokens": ("-n", "--n-predict", "--predict"),
    "seed": ("-s",),
    "stop": ("-r", "--reverse-prompt"),
    "show_special": ("-sp", "--special"),
}
_NOT_SET = {"max_tokens": (-1, -2), "seed": (-1,), "reasoning_budget": (-1,)}
# No command takes tools.
_WITHOUT_FLAGS = ("tool_choice", "parallel_tool_calls")

_METAVARS = {int: "N", float: "X"}
_PARSERS: dict[type, Callable[[str], Any]] = {dict: json.loads, int: int, float: float}

_option = section_option("Generation")


def generation_flags(registry: Registry) -> Decorator:
    """The command gets `options`: only those given, so that a model's own defaults apply.

    Put this above the command's other flags, which then keep their names in a clash.
    """
    of_samplers = {each.name for kind in registry.samplers.values() for each in kind.options}
    declared = {
        name: option
        for name, option in registry.options.items()
        if name not in _WITHOUT_FLAGS or name in of_samplers
    }

    def decorate(function: Callback) -> Callback:
        taken = {"-h", "--help"}
        taken.update(*(flag.opts + flag.secondary_opts for flag in flags_of(function)))
        flags = [flag for option in declared.values() for flag in _flags(option, taken)]
        return bundle("options", functools.partial(_given, declared), *flags)(function)

    return decorate


def _flags(option: Option, taken: set[str]) -> Iterator[Decorator]:
    def claim(wanted: Sequence[str]) -> list[str]:
        free = [name for name in dict.fromkeys(wanted) if name not in taken]
        taken.update(free)
        return free

    dashed = option.name.replace("_", "-")
    names = claim([f"--{dashed}"]) or claim([f"--option-{dashed}"])
    names += claim([*option.flags, *_ALIASES.get(option.name, ())])
    settings: dict[str, Any] = {"option": option.name, "help": _help(option)}
    if option.type is bool:
        names[0] += f"/--no-{names[0].removeprefix('--')}"
        settings["default"] = None
    else:
        # click parses only plain numbers. `_parsed` does the rest, for a flag and a file alike.
        settings["type"] = option.type if _is_number(option) else _text_type(option)
        settings["metavar"] = _METAVARS.get(option.type, "TEXT")
        settings["multiple"] = option.type is list
    yield _option(*names, f"value_{option.name}", **settings)

    if file_names := claim(option.file_flags):
        yield _option(
            *file_names,
            f"file_{option.name}",
            metavar="FILE",
            help=f"Read --{dashed} from a file.",
        )


def _is_number(option: Option) -> bool:
    return option.type in (int, float) and option.from_text is None


def _text_type(option: Option) -> Callable[[str], str]:
    return escaped_text if option.type is list and option.from_text is None else str


def _help(option: Option) -> str:
    text = f"{option.help} May be repeated." if option.type is list else option.help
    if option.default is None or option.default is False or option.default == ():
        return text
    return f"{text}  [default: {json.dumps(option.default, default=str)}]"


def _given(declared: Mapping[str, Option], **values: Any) -> dict[str, Any]:
    given = {}
    for name, option in declared.items():
        value, path = values[f"value_{name}"], values.get(f"file_{name}")
        if path is not None:
            if value not in (None, ()):
                raise click.UsageError(f"Give {name} either as text or as a file, not both.")
            text = files.read_text(path)
            value = text.splitlines() if option.type is list else text
        if value not in (None, (), *_NOT_SET.get(name, ())):
            given[name] = _parsed(option, value, path or f"--{name.replace('_', '-')}")
            option.checked(given[name])  # fail now, not after a long download
    return given


def _parsed(option: Option, value: Any, origin: str) -> Any:
    parse = option.from_text or _PARSERS.get(option.type, str)
    try:
        if option.type is list:
            return [parse(text) for text in value]
        return parse(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise click.BadParameter(f"{str(error).rstrip('.')}.", param_hint=origin) from None

"""Checks the tools that a caller offers: mappings, typed functions and Pydantic models."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from inferloom.chat._messages import plain_copy
from inferloom.errors import InvalidInput, suggest
from inferloom.replies import Tool, pydantic_schema

GivenTools: TypeAlias = Sequence[Mapping[str, Any] | Callable[..., Any]]

MAX_TOOLS = 1024
# Without the signs that end a name in some family's layout.
_NAME = re.compile(r"""(?! )[^\x00-\x1f"\\<>()[\]{}]{1,128}(?<! )""")


class Offered(NamedTuple):
    tool: Tool

    definition: dict[str, Any]
    """As a template takes it: `{"type": "function", "function": {...}}`."""


def read_tools(given: GivenTools | None) -> list[Offered]:
    if given is None:
        return []
    if not isinstance(given, list | tuple):
        raise InvalidInput(f"tools must be a list of mappings or functions, not {given!r:.60}.")
    if len(given) > MAX_TOOLS:
        raise InvalidInput(f"There are {len(given):,} tools; the limit is {MAX_TOOLS:,}.")
    offered = [_offered(each, f"tools[{index}]") for index, each in enumerate(given)]
    names = [each.tool.name for each in offered]
    if len(set(names)) < len(names):
        raise InvalidInput(f"Two tools have the same name, {max(names, key=names.count)!r}.")
    return offered


def chosen(offered: list[Offered], choice: str | Mapping[str, str] | None) -> list[Offered]:
    """The tools that the model is shown under a `tool_choice`."""
    if isinstance(choice, Mapping):
        by_name = {each.tool.name: each for each in offered}
        if (name := choice["name"]) not in by_name:
            raise InvalidInput(
                f"tool_choice names {name!r:.80}, but no tool has that name."
                + suggest(name[:128], by_name)
            )
        return [by_name[name]]
    if choice == "required" and not offered:
        raise InvalidInput("tool_choice is 'required', but there are no tools.")
    return [] if choice == "none" else offered


def _offered(given: Any, where: str) -> Offered:
    if not (isinstance(given, Mapping) or callable(given)):
        raise InvalidInput(
            f"{where} must be a mapping, a typed function or a Pydantic model, not {given!r:.60}."
        )
    definition = plain_copy(given if isinstance(given, Mapping) else _described(given), where)
    if not isinstance(definition.get("function"), dict):
        definition.pop("type", None)
        definition = {"type": "function", "function": definition}
    function = definition["function"]
    name, parameters = function.get("name"), function.get("parameters")
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise InvalidInput(
            f"{where} needs a 'name' of 1 to 128 characters without quotes or brackets, "
            f"not {name!r:.80}."
        )
    if parameters is None:
        parameters = {"type": "object", "properties": {}}
    if not isinstance(parameters, dict) or parameters.get("type", "object") != "object":
        raise InvalidInput(f"The parameters of the tool {name!r} must be an object's schema.")
    tool = Tool(
        name=name,
        description=str(function.get("description") or ""),
        parameters=parameters,
        strict=function.pop("strict", None) is True,
    )
    return Offered(tool, definition)


def _described(source: Callable[..., Any]) -> dict[str, Any]:
    schema = pydantic_schema(source)
    # A class without a docstring would inherit Pydantic's own.
    description = (
        schema.pop("description", "") if isinstance(source, type) else inspect.getdoc(source)
    )
    schema.pop("title", None)
    return {
        "name": getattr(source, "__name__", None),
        "description": description or "",
        "parameters": schema,
    }

"""The options that shape a chat's prompt and say how its reply is read, and those of infilling."""

import functools
import json
from collections.abc import Callable, Mapping
from typing import Any

from inferloom._options.option import Option

_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max", "default")
_REASONING_FORMATS = ("auto", "deepseek", "deepseek-legacy", "none")
_CHOICES = ("auto", "none", "required")


def _one_of(*allowed: str) -> Callable[[str], str]:
    def check(value: str) -> str:
        if value not in allowed:
            raise ValueError(f"it must be one of {', '.join(allowed)}")
        return value

    return check


def _tool_choice(value: Any) -> str | dict[str, str]:
    match value:
        case str() if value in _CHOICES:
            return value
        case str(name) | {"function": {"name": str(name)}} | {"name": str(name)}:
            return {"name": name}
        case _ if callable(value) and hasattr(value, "__name__"):
            return {"name": value.__name__}
    raise ValueError(f"it must be one of {', '.join(_CHOICES)}, or a tool or its name")


def _files(value: Any) -> tuple[tuple[str, str], ...]:
    pairs = tuple(map(tuple, value.items() if isinstance(value, Mapping) else value))
    if not all(list(map(type, pair)) == [str, str] for pair in pairs):
        raise ValueError("it must map names to texts, or list such pairs")
    return pairs


_for_chat = functools.partial(Option, only_for="chat")
_for_prompts = functools.partial(Option, only_for="generate")

CHAT_OPTIONS = (
    _for_chat(
        name="reasoning_effort",
        type=str,
        convert=_one_of(*_EFFORTS),
        help=f"How much a model thinks: {', '.join(_EFFORTS[:-1])}.",
    ),
    _for_chat(
        name="reasoning_budget",
        type=int,
        minimum=0,
        help="Close the thought after this many tokens, and in time to leave room for the answer.",
    ),
    _for_chat(
        name="reasoning_format",
        type=str,
        convert=_one_of(*_REASONING_FORMATS),
        help="Where a <think> thought goes: apart (deepseek), into the content (none), or both "
        "(deepseek-legacy).",
    ),
    _for_chat(
        name="continue_final_message",
        type=bool,
        default=False,
        help="Go on with the last message, which is the assistant's.",
    ),
    _for_chat(
        name="add_generation_prompt",
        type=bool,
        default=True,
        help="End the prompt with the opening of the assistant's turn.",
    ),
    _for_chat(
        name="tool_choice",
        type=object,
        convert=_tool_choice,
        from_text=str,
        help="auto, none, required, or the name of the tool to call.",
    ),
    _for_chat(
        name="parallel_tool_calls",
        type=bool,
        default=True,
        help="Allow several calls in one answer.",
    ),
)

INFILL_OPTIONS = (
    _for_prompts(
        name="suffix", type=str, help="Write what belongs between the prompt and this text."
    ),
    _for_prompts(
        name="other_files",
        type=object,
        convert=_files,
        from_text=json.loads,
        help='With suffix, files that the model sees first, such as {"a.py": "x = 1"}.',
    ),
)

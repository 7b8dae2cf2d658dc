"""Recasts earlier thoughts, calls and results into the form that a template lays out."""

import hashlib
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from inferloom.chat import _own_text as own_text
from inferloom.chat._abilities import Abilities, Message, with_thought
from inferloom.errors import InvalidInput
from inferloom.replies import ReplyFormat, Tool
from inferloom.replies._writing import Piece, written_calls

THOUGHT_KEYS = ("reasoning_content", "reasoning", "thinking")

_SHORT_ID = re.compile("[A-Za-z0-9]{9}")
_EXAMPLE_CALL = ("the tool's name", {"its argument": "a value"})


def thought_of(message: Message) -> str:
    found = (message.get(key) for key in THOUGHT_KEYS)
    return next((each for each in found if each and isinstance(each, str)), "")


def with_thoughts_placed(messages: list[Message], can: Abilities) -> list[Message]:
    return [
        each if each.keys().isdisjoint(THOUGHT_KEYS) else _with_thought_placed(each, can)
        for each in messages
    ]


def _with_thought_placed(message: Message, can: Abilities) -> Message:
    thought = thought_of(message)
    message = {key: value for key, value in message.items() if key not in THOUGHT_KEYS}
    if not thought or message["role"] != "assistant":
        return message
    if message["content"] and "tool_calls" in message and not can.takes_thought_beside_content:
        thought, message["content"] = f"{thought}\n\n{message['content']}", ""
    return with_thought(message, thought, can.thought_field)


def complete_calls(messages: list[Message]) -> None:
    """Give each call OpenAI's full form, and each result the id of its call."""
    unanswered: list[str] = []
    for index, message in enumerate(messages):
        if "tool_calls" in message:
            calls = enumerate(message["tool_calls"])
            message["tool_calls"] = [_whole_call(call, f"{index}/{n}") for n, call in calls]
            unanswered = [call["id"] for call in reversed(message["tool_calls"])]
        elif message["role"] == "tool":
            next_id = unanswered.pop() if unanswered else _short_id(str(index))
            message["tool_call_id"] = str(message.get("tool_call_id") or next_id)


def _whole_call(call: dict[str, Any], place: str) -> dict[str, Any]:
    function = call.get("function", call)
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise InvalidInput("An earlier tool call lacks its function's name or arguments.")
    plain = {"name": function["name"], "arguments": function.get("arguments") or {}}
    return call | {
        "id": str(call.get("id") or _short_id(place)),
        "type": "function",
        "function": plain,
    }


def _short_id(source: str) -> str:
    return hashlib.sha256(source.encode()).hexdigest()[:9]


def for_template_with_calls(messages: list[Message], can: Abilities) -> list[Message]:
    ids = [(each, "tool_call_id") for each in messages if each["role"] == "tool"]
    ids += [(call, "id") for each in messages for call in each.get("tool_calls", ())]
    foreign = [(owner, key) for owner, key in ids if not _SHORT_ID.fullmatch(owner[key])]
    if foreign and not can.takes_any_id:
        for owner, key in foreign:
            owner[key] = _short_id(owner[key])
    if (
        any(len(each.get("tool_calls", ())) > 1 for each in messages)
        and not can.writes_several_calls
    ):
        messages = list(_one_call_a_turn(messages))
    for message in messages:
        if "tool_calls" in message and message["content"] == "":
            message["content"] = can.content_beside_calls
    return messages


def _one_call_a_turn(messages: list[Message]) -> Iterator[Message]:
    """Each call is followed by its own result."""
    moved: dict[int, Message] = {}
    for index, message in enumerate(messages):
        if index in moved:
            continue
        if len(calls := message.get("tool_calls", ())) < 2:
            yield message
            continue
        places = itertools.takewhile(
            lambda at: messages[at]["role"] == "tool", range(index + 1, len(messages))
        )
        moved = {at: messages[at] for at in places}
        results: dict[str, list[Message]] = {}
        for result in moved.values():
            results.setdefault(result["tool_call_id"], []).append(result)
        for number, call in enumerate(calls):
            turn = {"role": "assistant", "content": ""} if number else message
            yield turn | {"tool_calls": [call]}
            yield from results.pop(call["id"], ())
        yield from itertools.chain.from_iterable(results.values())


def write_calls_as_text(messages: list[Message], form: ReplyFormat, *, own: bool) -> None:
    """With `own`, the format is the model's own, so its markers may be control tokens."""
    for message in messages:
        if calls := message.pop("tool_calls", None):
            pairs = [(call["function"]["name"], call["function"]["arguments"]) for call in calls]
            message["content"] = _joined(
                [(message["content"], False), *written_calls(form, pairs)], own
            )


def with_results_as_text(messages: list[Message]) -> list[Message]:
    turns: list[Message] = []
    for are_results, run in itertools.groupby(messages, lambda each: each["role"] == "tool"):
        if are_results:
            results = (f"<tool_response>\n{each['content']}\n</tool_response>" for each in run)
            turns.append({"role": "user", "content": "\n".join(results)})
        else:
            turns += run
    return turns


def teach_tools(
    messages: list[Message], tools: Sequence[Tool], form: ReplyFormat, *, own: bool
) -> None:
    """Describe the tools before the first user message. Some templates have no system role."""
    described = (
        {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
        for tool in tools
    )
    listing = "\n".join(json.dumps(each, ensure_ascii=False) for each in described)
    lesson = (
        f"You can use these tools, each given with a JSON Schema of its arguments:\n{listing}\n\n"
        "To use one, write the following, and you will be sent its result:\n"
    )
    first = next((each for each in messages if each["role"] == "user"), messages[0])
    example = written_calls(form, [_EXAMPLE_CALL])
    first["content"] = _joined(
        [(lesson, False), *example, (f"\n\n{first['content'] or ''}", False)], own
    )


def _joined(pieces: Iterable[Piece], own: bool) -> str:
    return own_text.join(
        [own_text.own(text) if own and is_own else text for text, is_own in pieces]
    )

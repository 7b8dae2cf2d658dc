"""Checks a conversation, and copies it into the form that templates expect."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from inferloom.errors import InvalidInput, suggest
from inferloom.results import ToolCall
from inferloom.tokenizer import check_text

ROLES = ("system", "developer", "user", "assistant", "tool")
MAX_NESTING = 64

Messages: TypeAlias = Sequence[Mapping[str, Any]]
Tools: TypeAlias = Sequence[Mapping[str, Any]]


class Conversation(list[dict[str, Any]]):
    """A checked copy of messages, in the form that templates expect.

    Every `content` is a string, and a tool call's JSON `arguments` a mapping. Whatever takes
    messages takes this without checking it again, so edits have to keep that form.
    """

    def __init__(self, messages: Messages):
        is_checked = isinstance(messages, Conversation)
        super().__init__(map(dict, messages) if is_checked else _check_messages(messages))


def _check_messages(messages: Messages) -> list[dict[str, Any]]:
    checked = plain_objects(messages, "messages")
    if not checked:
        raise InvalidInput("There are no messages. A chat needs at least one.")
    for index, message in enumerate(checked):
        where = f"messages[{index}]"
        role = message.get("role")
        if role not in ROLES:
            raise InvalidInput(
                f"{where} has the role {role!r:.40}.{suggest(str(role)[:40], ROLES)} "
                f"The roles are {', '.join(ROLES)}."
            )
        # Clients send null for "no calls", and templates only ask whether the key is there.
        if calls := message.pop("tool_calls", None):
            listed = plain_objects(calls, f"{where}.tool_calls")
            message["tool_calls"] = [_with_parsed_arguments(call, where) for call in listed]
        content = message.get("content")
        may_be_null = calls or role in ("assistant", "tool")
        message["content"] = "" if content is None and may_be_null else _text_of(content, where)
    return checked


def _text_of(content: Any, where: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise InvalidInput(
            f"{where} needs a 'content' that is a string or a list of text parts, "
            f"not {content!r:.40}."
        )
    for index, part in enumerate(plain_objects(content, f"{where}.content")):
        if part.get("type") != "text":
            raise InvalidInput(
                f"{where}.content[{index}] is of the type {part.get('type')!r:.40}, "
                "but only 'text' parts are supported."
            )
        if not isinstance(part.get("text"), str):
            raise InvalidInput(f"{where}.content[{index}] needs a 'text' that is a string.")
    return "\n".join(part["text"] for part in content)


def _with_parsed_arguments(call: dict[str, Any], where: str) -> dict[str, Any]:
    function = call.get("function")
    if isinstance(function, dict) and isinstance(function.get("arguments"), str):
        try:
            parsed = json.loads(function["arguments"] or "{}")
        except (ValueError, RecursionError):
            return call  # what a model once wrote goes back to it as it was
        if isinstance(parsed, dict):
            function["arguments"] = plain_copy(parsed, f"{where}.tool_calls")
    return call


def plain_objects(values: Any, where: str) -> list[dict[str, Any]]:
    if not isinstance(values, list | tuple):
        raise InvalidInput(f"{where} must be a list of mappings, not {values!r:.60}.")
    for index, value in enumerate(values):
        if not isinstance(value, Mapping):
            raise InvalidInput(f"{where}[{index}] must be a mapping, not {value!r:.60}.")
    return [
        dict(value) if _is_flat_ascii(value) else plain_copy(value, f"{where}[{index}]")
        for index, value in enumerate(values)
    ]


def _is_flat_ascii(mapping: Mapping[Any, Any]) -> bool:
    """A fast path for the usual message, of which a request may hold 100,000s."""
    for key, value in mapping.items():
        if not (type(key) is type(value) is str and key.isascii() and value.isascii()):
            return False
    return True


def plain_copy(value: Any, where: str, depth: int = 0) -> Any:
    """A copy in JSON's types alone, so that a template reaches none of the caller's objects."""
    if depth > MAX_NESTING:
        raise InvalidInput(f"{where} is nested more than {MAX_NESTING} levels deep.")
    if isinstance(value, str):
        try:
            return check_text(value)
        except InvalidInput as error:
            raise InvalidInput(f"{where}: {error}") from None
    if value is None or type(value) in (bool, int, float):
        return value
    if isinstance(value, list | tuple):
        return [plain_copy(item, where, depth + 1) for item in value]
    if isinstance(value, ToolCall):
        function = {"name": value.name, "arguments": value.arguments}
        value = {"id": value.id, "type": "function", "function": function}
    if isinstance(value, Mapping) and all(isinstance(key, str | int) for key in value):
        return {
            plain_copy(key, where): plain_copy(item, where, depth + 1)
            for key, item in value.items()
        }
    raise InvalidInput(f"{where} holds a {type(value).__name__}, which is not JSON data.")

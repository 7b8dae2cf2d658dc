"""Turning a conversation into a prompt with the model's chat template."""

import contextlib
import functools
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from inferloom._templates import own_text
from inferloom._templates.limits import OverLimit, fresh_budget
from inferloom.errors import InvalidInput, suggest
from inferloom.tokenizer import Tokenizer, check_text

__all__ = ["ChatTemplate"]

ROLES = ("system", "developer", "user", "assistant", "tool")
MAX_TEMPLATE_CHARACTERS = 1 << 17
MAX_NESTING = 64

Messages = Sequence[Mapping[str, Any]]
Tools = Sequence[Mapping[str, Any]]


class ChatTemplate:
    """Safe to use from several threads. Only the template's own text can spell a control token."""

    def __init__(self, source: str, tokenizer: Tokenizer):
        from inferloom._templates.sandbox import compile_template

        if isinstance(source, str) and len(source) > MAX_TEMPLATE_CHARACTERS:
            raise InvalidInput(
                f"The chat template has {len(source):,} characters; "
                f"the limit is {MAX_TEMPLATE_CHARACTERS:,}."
            )
        # A template's name or path is valid Jinja too, and would take the place of every prompt.
        if not isinstance(source, str) or not ("{{" in source or "{%" in source):
            raise InvalidInput(
                f"A chat template is Jinja source, not {source!r:.40}. "
                "Give the template's text, not its name or its path."
            )
        self.source = source
        self._tokenizer = tokenizer
        self._named_tokens = {
            name: own_text.own(text) if isinstance(text, str) else list(map(own_text.own, text))
            for name, text in tokenizer.named_tokens.items()
        }
        with _explained("cannot be compiled"):
            self._template = compile_template(source)

    def render(
        self,
        messages: Messages,
        *,
        tools: Tools | None = None,
        add_generation_prompt: bool = True,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """The prompt as text, to be looked at: only `encode` can tell markers from messages."""
        return check_text(self._render(messages, tools, add_generation_prompt, variables))

    def encode(
        self,
        messages: Messages,
        *,
        tools: Tools | None = None,
        add_generation_prompt: bool = True,
        variables: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """The prompt's ids, with the tokenizer's BOS in front unless the template put it there."""
        text = self._render(messages, tools, add_generation_prompt, variables)
        ids = self._tokenizer.encode_marked(text, functools.partial(own_text.is_own, text))
        prefix = list(self._tokenizer.prefix_tokens)
        return ids if ids[: len(prefix)] == prefix else prefix + ids

    def _render(
        self,
        messages: Messages,
        tools: Tools | None,
        add_generation_prompt: bool,
        variables: Mapping[str, Any] | None,
    ) -> str:
        given = {
            # A role is one of a few known words, and templates build markers out of it.
            "messages": [
                message | {"role": own_text.own(message["role"])}
                for message in check_messages(messages)
            ],
            "tools": None if tools is None else _objects(tools, "tools"),
            "add_generation_prompt": bool(add_generation_prompt),
        }
        extra = _plain({} if variables is None else variables, "variables")
        if not isinstance(extra, dict):
            raise InvalidInput("A template's variables must be a mapping of names to values.")
        if taken := sorted(given.keys() & extra.keys()):
            raise InvalidInput(f"{taken[0]!r} is an argument of its own, not a template variable.")
        with _explained("failed on these messages"), fresh_budget():
            return self._template.render({"documents": None} | self._named_tokens | extra | given)


def check_messages(messages: Messages) -> list[dict[str, Any]]:
    """Copy a conversation into the form that templates expect, or say what is wrong with it.

    Every `content` becomes a string, and a tool call's JSON `arguments` become a mapping.
    """
    checked = _objects(messages, "messages")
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
            listed = _objects(calls, f"{where}.tool_calls")
            message["tool_calls"] = [_with_parsed_arguments(call, where) for call in listed]
        content = message.get("content")
        message["content"] = "" if content is None and calls else _text_of(content, where)
    return checked


def _text_of(content: Any, where: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise InvalidInput(
            f"{where} needs a 'content' that is a string or a list of text parts, "
            f"not {content!r:.40}."
        )
    for index, part in enumerate(_objects(content, f"{where}.content")):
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
            function["arguments"] = _plain(parsed, f"{where}.tool_calls")
    return call


def _objects(values: Any, where: str) -> list[dict[str, Any]]:
    if not isinstance(values, list | tuple):
        raise InvalidInput(f"{where} must be a list of mappings, not {values!r:.60}.")
    for index, value in enumerate(values):
        if not isinstance(value, Mapping):
            raise InvalidInput(f"{where}[{index}] must be a mapping, not {value!r:.60}.")
    return [_plain(value, f"{where}[{index}]") for index, value in enumerate(values)]


def _plain(value: Any, where: str, depth: int = 0) -> Any:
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
        return [_plain(item, where, depth + 1) for item in value]
    if isinstance(value, Mapping) and all(isinstance(key, str | int) for key in value):
        return {_plain(key, where): _plain(item, where, depth + 1) for key, item in value.items()}
    raise InvalidInput(f"{where} holds a {type(value).__name__}, which is not JSON data.")


@contextlib.contextmanager
def _explained(failure: str) -> Iterator[None]:
    from inferloom._templates.sandbox import Refusal

    way_out = "Another can be given with --chat-template-file, or chat_template= in Python."
    try:
        yield
    except Refusal as error:
        raise InvalidInput(f"The chat template refuses these messages: {error!s:.500}") from None
    except OverLimit as error:
        raise InvalidInput(
            f"The chat template {error}, which is past its limits. "
            f"Either the messages are too long or the template is at fault. {way_out}"
        ) from None
    except Exception as error:  # a template is a program, and can fail in any way
        line = f" at line {error.lineno}" if getattr(error, "lineno", None) else ""  # type: ignore[attr-defined]
        raise InvalidInput(
            f"The chat template {failure}{line} ({type(error).__name__}: {error!s:.300}). {way_out}"
        ) from error

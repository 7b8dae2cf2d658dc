"""A chat request as the model is to see it: its messages, its tools and their grammar."""

import itertools
import json
from collections.abc import Sequence
from typing import Any

import attrs

from inferloom import Model
from inferloom.chat import Conversation
from inferloom_server._bodies import ChatBody, Function, JsonObject, Tool
from inferloom_server._errors import Refusal
from inferloom_server._tool_calls import CallReader
from inferloom_server._tool_formats import TAGGED, call_text, native_format, tool_grammar

_TOOL_INSTRUCTIONS = """You can use these tools, each given with a JSON Schema of its arguments:
{tools}

To use one, write the following, and you will be sent its result:
<tool_call>
{{"name": "the tool's name", "arguments": {{"its argument": "a value"}}}}
</tool_call>

"""


@attrs.frozen(kw_only=True)
class Chat:
    messages: Conversation

    options: JsonObject
    """The keywords of `Model.chat`."""

    opener: str | None = None
    only_at_start: bool = False

    def reader(self) -> CallReader:
        return CallReader(self.opener, only_at_start=self.only_at_start)


def read_chat(model: Model, body: ChatBody, options: JsonObject) -> Chat:
    messages = Conversation(body.messages)
    options = options | {"parse_special": False}
    functions = _offered(body)
    template = model.chat_template
    if template is None:
        if functions:
            raise Refusal(400, "Tools need a chat template, and this model has none.")
        return Chat(messages=messages, options=options)
    for message in messages:
        if message["role"] == "developer" and "developer" not in template.source:
            message["role"] = "system"
    if not (functions or any(map(_concerns_tools, messages))):
        return Chat(messages=messages, options=options)

    answer_schema = options.get("json_schema")
    form = native_format(template)
    tools = [Tool(function=function).model_dump() for function in functions]
    # Where a call is bare JSON, it could not be told from an answer under a schema.
    if form is None or (form.only_at_start and answer_schema is not None):
        form = TAGGED
        messages[:] = _as_plain_turns(messages, functions)
    elif functions:
        options["tools"] = tools
    if not functions:
        return Chat(messages=messages, options=options)

    if "grammar" in options:
        raise Refusal(400, "Tools bring a grammar of their own; give tools or grammar, not both.")
    grammar = tool_grammar(
        form,
        model.tokenizer,
        functions,
        required=body.tool_choice != "auto",
        parallel=body.parallel_tool_calls and not isinstance(body.tool_choice, Tool),
        answer_schema=answer_schema,
    )
    return Chat(
        messages=messages,
        options=options | {"grammar": grammar, "json_schema": None, "show_special": True},
        opener=form.opener,
        only_at_start=form.only_at_start or answer_schema is not None,
    )


def _offered(body: ChatBody) -> list[Function]:
    functions = {tool.function.name: tool.function for tool in body.tools}
    choice = body.tool_choice
    if len(functions) < len(body.tools):
        raise Refusal(400, "Two tools have the same name.", param="tools")
    if isinstance(choice, Tool):
        if (name := choice.function.name) not in functions:
            raise Refusal(400, f"tool_choice names {name!r}, but no tool has that name.")
        return [functions[name]]
    if choice == "required" and not functions:
        raise Refusal(400, "tool_choice is 'required', but there are no tools.")
    return [] if choice == "none" else list(functions.values())


def _concerns_tools(message: JsonObject) -> bool:
    return message["role"] == "tool" or "tool_calls" in message


def _as_plain_turns(messages: list[JsonObject], functions: Sequence[Function]) -> list[JsonObject]:
    """Spell out tools, calls and results for a template that would drop them."""
    turns: list[JsonObject] = []
    for are_results, run in itertools.groupby(messages, lambda each: each["role"] == "tool"):
        if are_results:
            results = (f"<tool_response>\n{each['content']}\n</tool_response>" for each in run)
            turns.append({"role": "user", "content": "\n".join(results)})
        else:
            turns += map(_with_calls_as_text, run)
    if functions:
        # Not in a system message, which some templates refuse.
        first = next((turn for turn in turns if turn["role"] == "user"), turns[0])
        lines = (json.dumps(function.model_dump(), ensure_ascii=False) for function in functions)
        first["content"] = _TOOL_INSTRUCTIONS.format(tools="\n".join(lines)) + first["content"]
    return turns


def _with_calls_as_text(message: JsonObject) -> JsonObject:
    turn = dict(message)
    calls = map(_call_as_text, turn.pop("tool_calls", ()))
    return turn | {"content": turn["content"] + "\n".join(calls)}


def _call_as_text(call: Any) -> str:
    match call:
        case {"function": {"name": name, "arguments": arguments}}:
            return f"{TAGGED.opener}\n{call_text(TAGGED, name, arguments)}\n{TAGGED.closer}"
    raise Refusal(400, "An earlier tool call lacks its function's name or arguments.")

"""Anthropic's `/v1/messages`, and the counting of its tokens."""

import json
import re
import secrets
from collections.abc import AsyncIterator, Iterator
from typing import Annotated, Any, ClassVar, Literal

from fastapi import APIRouter, Response
from pydantic import Field

from inferloom import Completion
from inferloom_openai import response_schema
from inferloom_server._answers import Answers
from inferloom_server._blocks import Block, BlockEvent, Blocks
from inferloom_server._bodies import FailFast, Fields, GenerationBody, JsonObject, described
from inferloom_server._errors import Refusal
from inferloom_server._events import EventStream
from inferloom_server._json import respond_off_the_loop
from inferloom_server._reading import JsonRoute
from inferloom_server._service import Service, TheService
from inferloom_server._turns import Turn, function_of, start_turn

router = APIRouter(route_class=JsonRoute)

Content = Annotated[
    str | Annotated[list[JsonObject], FailFast], described("a text or a list of blocks")
]

# Claude Code puts this first. It differs in every request, which would spoil the prefix cache.
_BILLING_NOTE = re.compile(r"\Ax-anthropic-billing-header:(?: \w+=[^;\s]*;)*\n*")
_SIGNATURE = "unsigned"  # some clients send a thought back only if it has one
_PING = b'event: ping\ndata: {"type":"ping"}\n\n'
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class Message(Fields):
    role: Literal["user", "assistant", "system"]
    content: Content


class ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Fields):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = None


class OutputConfig(Fields):
    effort: str | None = None
    format: JsonObject | None = None


class MessagesBody(GenerationBody):
    CALL: ClassVar[str] = "chat"

    messages: Annotated[list[Message], FailFast] = Field(
        examples=[[{"role": "user", "content": "Hello"}]]
    )
    system: Content = ""
    tools: Annotated[list[JsonObject], FailFast] = Field([])
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking | None = None
    stop_sequences: list[str] | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: JsonObject | None = None
    metadata: JsonObject = Field({})


def _turn(service: Service, body: MessagesBody) -> Turn:
    system = (
        [{"type": "text", "text": body.system}] if isinstance(body.system, str) else body.system
    )
    if system and isinstance(first := system[0].get("text"), str):
        first = _BILLING_NOTE.sub("", first)
        system = [system[0] | {"text": first}, *system[1:]] if first else system[1:]
    messages: list[JsonObject] = [{"role": "system", "content": system}] if system else []
    messages += (each for message in body.messages for each in _messages_of(message))
    last = messages[-1] if messages else {}
    choice, thinking = body.tool_choice, body.thinking
    choices = {"any": "required", "tool": {"name": choice.name}, "none": "none"}
    thinks = thinking is not None and thinking.type != "disabled"
    fields = {
        "stop": body.stop_sequences,
        "tool_choice": choices.get(choice.type),
        "parallel_tool_calls": False if choice.disable_parallel_tool_use else None,
        "reasoning_effort": "none" if thinking and not thinks else body.output_config.effort,
        "reasoning_budget": thinking.budget_tokens if thinking else None,
        "template_variables": {"enable_thinking": True} if thinks else None,
        "json_schema": response_schema(body.output_config.format or body.output_format),
        "continue_final_message": (last.get("role") == "assistant" and "tool_calls" not in last)
        or None,
        "reasoning_format": "deepseek",
    }
    service.report_unusable_tools(
        str(each["type"]) for each in body.tools if not _is_function(each)
    )
    functions = (
        each | {"parameters": each.get("input_schema")} for each in body.tools if _is_function(each)
    )
    return Turn(messages=messages, tools=list(map(function_of, functions)), fields=fields)


def _is_function(tool: JsonObject) -> bool:
    return tool.get("type") in (None, "custom")


def _messages_of(message: Message) -> Iterator[JsonObject]:
    """Each result is a message, and comes first. The library refuses other blocks by name."""
    if isinstance(message.content, str):
        yield {"role": message.role, "content": message.content}
        return
    parts, calls, thoughts = [], [], []
    for block in message.content:
        match block.get("type"):
            case "tool_result":
                yield {
                    "role": "tool",
                    "tool_call_id": block.get("tool_use_id"),
                    "content": _result(block),
                }
            case "tool_use":
                function = {"name": block.get("name"), "arguments": block.get("input")}
                calls.append({"id": block.get("id"), "type": "function", "function": function})
            case "thinking":
                thoughts.append(str(block.get("thinking") or ""))
            case "redacted_thinking":  # only Anthropic can read it
                pass
            case _:
                parts.append(block)
    others = {"tool_calls": calls, "reasoning_content": "\n".join(thoughts)}
    others = {key: value for key, value in others.items() if value}
    if parts or others or not message.content:
        yield {"role": message.role, "content": parts} | others


def _result(block: JsonObject) -> Any:
    """No template has a place for `is_error`, so the text says it."""
    content = block.get("content") or ""
    if not block.get("is_error"):
        return content
    return (
        [{"type": "text", "text": "Error:"}, *content]
        if isinstance(content, list)
        else f"Error:\n{content}"
    )


class _Message:
    def __init__(self, answers: Answers):
        self.blocks = Blocks()
        self._answers = answers
        self._id = f"msg_{secrets.token_hex(12)}"

    def whole(self) -> JsonObject:
        blocks = (each for each in self.blocks.blocks if not (each.kind == "call" and each.is_cut))
        content = {"content": [_block(each, is_open=False) for each in blocks]}
        return self._opening() | content | self._ending() | {"usage": _usage(self._answers.done[0])}

    async def events(self) -> AsyncIterator[JsonObject]:
        yield {"type": "message_start", "message": self._opening()}
        async for chunk in self._answers:
            for block_event in self.blocks.events(chunk):
                for event in _events_of(block_event):
                    yield event | {"index": block_event.block.index}
        yield {
            "type": "message_delta",
            "delta": self._ending(),
            "usage": _usage(self._answers.done[0]),
        }
        yield {"type": "message_stop"}

    def _opening(self) -> JsonObject:
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self._answers.served.name,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": {"input_tokens": len(self._answers.requests[0].tokens), "output_tokens": 0},
        }

    def _ending(self) -> JsonObject:
        done = self._answers.done[0]
        if done.finish_reason == "length":
            reason = "max_tokens"
        elif done.stop_string is not None:
            reason = "stop_sequence"
        else:
            reason = "tool_use" if done.tool_calls else "end_turn"
        return {"stop_reason": reason, "stop_sequence": done.stop_string}


def _block(block: Block, *, is_open: bool) -> JsonObject:
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    if block.kind == "reasoning":
        return {
            "type": "thinking",
            "thinking": block.text,
            "signature": "" if is_open else _SIGNATURE,
        }
    arguments = {} if is_open else json.loads(block.text)
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}


def _events_of(event: BlockEvent) -> Iterator[JsonObject]:
    if event.action == "open":
        yield {"type": "content_block_start", "content_block": _block(event.block, is_open=True)}
    elif event.action == "add":
        kind, key = _DELTAS[event.block.kind]
        yield {"type": "content_block_delta", "delta": {"type": kind, key: event.text}}
    else:
        if event.block.kind == "reasoning":
            delta = {"type": "signature_delta", "signature": _SIGNATURE}
            yield {"type": "content_block_delta", "delta": delta}
        yield {"type": "content_block_stop"}


def _usage(done: Completion) -> JsonObject:
    """Unlike OpenAI's, Anthropic's input tokens leave out the cached ones."""
    return {
        "input_tokens": done.usage.prompt_tokens - done.usage.cached_tokens,
        "cache_read_input_tokens": done.usage.cached_tokens,
        "output_tokens": len(done.tokens),
    }


@router.post("/v1/messages")
async def messages(body: MessagesBody, service: TheService) -> Response:
    answers = await start_turn(service, body, lambda: _turn(service, body), only_one=True)
    message = _Message(answers)
    if body.stream:
        return EventStream(
            answers,
            message.events(),
            is_named=True,
            failure=Refusal.anthropic_body,
            keep_alive=_PING,
        )
    return await answers.whole(message.whole, message.blocks.take)


@router.post("/v1/messages/count_tokens")
async def count_tokens(body: MessagesBody, service: TheService) -> Response:
    model = service.pick(body.model, "generate").model

    def counted() -> JsonObject:
        messages, options = _turn(service, body).for_library(service, model, body)
        return {"input_tokens": len(model.chat_tokens(messages, **options))}

    return await respond_off_the_loop(counted)

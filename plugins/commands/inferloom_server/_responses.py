"""OpenAI's `/v1/responses`, without stored state: a request brings its whole conversation."""

import itertools
import secrets
import time
from collections.abc import AsyncIterator, Iterator
from typing import Annotated, Any, ClassVar

from fastapi import APIRouter, Response
from pydantic import Field

from inferloom import Completion
from inferloom_openai import response_schema
from inferloom_server._answers import Answers
from inferloom_server._blocks import Block, BlockEvent, Blocks
from inferloom_server._bodies import FailFast, Fields, GenerationBody, JsonObject, described
from inferloom_server._errors import Refusal
from inferloom_server._events import EventStream
from inferloom_server._reading import JsonRoute
from inferloom_server._service import Service, TheService
from inferloom_server._turns import Turn, function_of, start_turn

router = APIRouter(route_class=JsonRoute)

_STATEFUL_FIELDS = ("previous_response_id", "conversation", "prompt", "background")
_TEXT_PARTS = ("input_text", "output_text")
_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_STREAMED_AS = {
    "reasoning": "reasoning_text",
    "text": "output_text",
    "call": "function_call_arguments",
}


class Reasoning(Fields):
    effort: str | None = None


class Text(Fields):
    format: JsonObject | None = None


class ResponsesBody(GenerationBody):
    CALL: ClassVar[str] = "chat"

    input: Annotated[
        str | Annotated[list[JsonObject], FailFast], described("a text or a list of items")
    ] = Field("", examples=["Hello"])
    instructions: str | None = None
    tools: Annotated[list[JsonObject], FailFast] = Field([])
    reasoning: Reasoning = Reasoning()
    text: Text = Text()
    max_output_tokens: int | None = None
    metadata: dict[str, str] = Field({})
    store: bool = False


def _turn(service: Service, body: ResponsesBody) -> Turn:
    for name in _STATEFUL_FIELDS:
        if body.others.get(name):
            reason = "This server stores nothing, so send the whole conversation as input."
            raise Refusal(400, f"{name} is not supported. {reason}", param=name)
    items = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
    if not body.input:
        raise Refusal(400, "input is empty. Give a text, or a list of items.", param="input")
    opening = [{"role": "system", "content": body.instructions}] if body.instructions else []
    service.report_unusable_tools(
        str(each.get("type")) for each in body.tools if not _is_function(each)
    )
    fields = {
        "max_tokens": body.max_output_tokens,
        "reasoning_effort": body.reasoning.effort,
        "json_schema": response_schema(body.text.format),
        "reasoning_format": "deepseek",
    }
    tools = [function_of(each) for each in body.tools if _is_function(each)]
    return Turn(messages=opening + _messages(items), tools=tools, fields=fields)


def _is_function(tool: JsonObject) -> bool:
    return tool.get("type") == "function"


def _messages(items: list[JsonObject]) -> list[JsonObject]:
    """An answer's thought, text and calls are items of their own, which make one message here."""
    messages: list[JsonObject] = []

    def answer(*later_parts: str) -> JsonObject:
        last = messages[-1] if messages else {}
        if last.get("role") != "assistant" or not last.keys().isdisjoint(later_parts):
            messages.append({"role": "assistant"})
        return messages[-1]

    for index, item in enumerate(items):
        match {"type": "message"} | item:
            case {"type": "message", "role": "assistant"}:
                answer("content", "tool_calls")["content"] = _content(item.get("content"))
            case {"type": "message"}:
                messages.append(
                    {"role": item.get("role"), "content": _content(item.get("content"))}
                )
            case {"type": "reasoning"}:
                if thought := _thought(item.get("content") or item.get("summary")):
                    answer("reasoning_content", "content", "tool_calls")["reasoning_content"] = (
                        thought
                    )
            case {"type": "function_call"}:
                function = {"name": item.get("name"), "arguments": item.get("arguments")}
                call = {"id": item.get("call_id"), "type": "function", "function": function}
                answer().setdefault("tool_calls", []).append(call)
            case {"type": "function_call_output"}:
                result = {
                    "tool_call_id": item.get("call_id"),
                    "content": _content(item.get("output")),
                }
                messages.append({"role": "tool"} | result)
            case _:
                raise Refusal(
                    400,
                    f"input[{index}] is of the type {item['type']!r:.60}. Supported are message, "
                    "reasoning, function_call and function_call_output.",
                    param="input",
                )
    return messages


def _thought(parts: Any) -> str:
    listed = (part for part in parts if isinstance(part, dict)) if isinstance(parts, list) else ()
    return "\n".join(part["text"] for part in listed if isinstance(part.get("text"), str))


def _content(given: Any) -> Any:
    """Parts that are no text stay as they are, for the library to refuse by name."""
    if not isinstance(given, list):
        return given
    return [
        part | {"type": "text"}
        if isinstance(part, dict) and part.get("type") in _TEXT_PARTS
        else part
        for part in given
    ]


class _Response:
    def __init__(self, answers: Answers, body: ResponsesBody):
        self.blocks = Blocks()
        self._answers, self._body = answers, body
        self._key, self._created = secrets.token_hex(12), int(time.time())
        self._sequence = itertools.count()

    def whole(self) -> JsonObject:
        done = self._answers.done[0]
        is_cut = done.finish_reason == "length"
        return self._object("incomplete" if is_cut else "completed") | {
            "output": [self._item(block, is_open=False) for block in self.blocks.blocks],
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "usage": _usage(done),
        }

    async def events(self) -> AsyncIterator[JsonObject]:
        for stage in ("created", "in_progress"):
            yield self._event(stage, response=self._object("in_progress"))
        async for chunk in self._answers:
            for block_event in self.blocks.events(chunk):
                for event in self._events_of(block_event):
                    yield event
        whole = self.whole()
        yield self._event(whole["status"], response=whole)

    def failure(self, refusal: Refusal) -> JsonObject:
        code = "invalid_prompt" if refusal.status_code < 500 else "server_error"
        error = {"code": code, "message": refusal.detail}
        return self._event("failed", response=self._object("failed") | {"error": error})

    def _object(self, status: str) -> JsonObject:
        body = self._body
        return {
            "id": f"resp_{self._key}",
            "object": "response",
            "created_at": self._created,
            "model": self._answers.served.name,
            "status": status,
            "output": [],
            "error": None,
            "incomplete_details": None,
            "instructions": body.instructions,
            "max_output_tokens": body.max_output_tokens,
            "metadata": body.metadata,
            "parallel_tool_calls": body.others.get("parallel_tool_calls", True),
            "tool_choice": body.others.get("tool_choice", "auto"),
            "tools": list(filter(_is_function, body.tools)),
            "store": False,
        }

    def _event(self, kind: str, **fields: Any) -> JsonObject:
        return {"type": f"response.{kind}", "sequence_number": next(self._sequence), **fields}

    def _item_id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self._key}{block.index}"

    def _item(self, block: Block, *, is_open: bool) -> JsonObject:
        status = "in_progress" if is_open else "incomplete" if block.is_cut else "completed"
        item = {"id": self._item_id(block), "status": status}
        if block.kind == "call":
            call = {"call_id": block.call_id, "name": block.name, "arguments": block.text}
            return item | {"type": "function_call"} | call
        content = {"content": [] if is_open else [_part(block)]}
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": []} | content
        return item | {"type": "message", "role": "assistant"} | content

    def _events_of(self, event: BlockEvent) -> Iterator[JsonObject]:
        block, stream = event.block, _STREAMED_AS[event.block.kind]
        place: JsonObject = {"item_id": self._item_id(block), "output_index": block.index}
        has_part = block.kind != "call"
        place |= {"content_index": 0} if has_part else {}
        logprobs: JsonObject = {"logprobs": []} if block.kind == "text" else {}
        if event.action == "open":
            item = self._item(block, is_open=True)
            yield self._event("output_item.added", output_index=block.index, item=item)
            if has_part:
                yield self._event("content_part.added", **place, part=_part(block))
        elif event.action == "add":
            yield self._event(f"{stream}.delta", **place, **logprobs, delta=event.text)
        else:
            whole = (
                {"text": block.text} if has_part else {"arguments": block.text, "name": block.name}
            )
            yield self._event(f"{stream}.done", **place, **logprobs, **whole)
            if has_part:
                yield self._event("content_part.done", **place, part=_part(block))
            item = self._item(block, is_open=False)
            yield self._event("output_item.done", output_index=block.index, item=item)


def _part(block: Block) -> JsonObject:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}


def _usage(done: Completion) -> JsonObject:
    given, made = done.usage.prompt_tokens, len(done.tokens)
    return {
        "input_tokens": given,
        "input_tokens_details": {
            "cached_tokens": done.usage.cached_tokens,
            "cache_write_tokens": 0,
        },
        "output_tokens": made,
        "output_tokens_details": {"reasoning_tokens": done.usage.reasoning_tokens},
        "total_tokens": given + made,
    }


@router.post("/v1/responses")
@router.post("/responses", include_in_schema=False)
async def responses(body: ResponsesBody, service: TheService) -> Response:
    answers = await start_turn(service, body, lambda: _turn(service, body), only_one=True)
    response = _Response(answers, body)
    if body.stream:
        return EventStream(answers, response.events(), is_named=True, failure=response.failure)
    return await answers.whole(response.whole, response.blocks.take)

"""OpenAI's `/v1/chat/completions`, and llama-server's view of the prompt that it would run."""

import asyncio
from typing import ClassVar

from fastapi import APIRouter, Response

from inferloom import Chunk, Model, Tokenizer
from inferloom_server import _tokens
from inferloom_server._answers import Answers
from inferloom_server._bodies import ChatBody, JsonObject
from inferloom_server._conversation import Chat, read_chat
from inferloom_server._json import respond_off_the_loop
from inferloom_server._openai import openai_response
from inferloom_server._options import generation_options
from inferloom_server._reading import JsonRoute
from inferloom_server._service import Service, TheService
from inferloom_server._tool_calls import CallReader, joined

router = APIRouter(route_class=JsonRoute)


@router.post("/v1/chat/completions")
@router.post("/chat/completions", include_in_schema=False)
async def chat_completions(body: ChatBody, service: TheService) -> Response:
    served = service.pick(body.model, "generate")
    model = served.model
    chat = await asyncio.to_thread(_read, service, model, body)
    answers = await Answers.start(service, served, [chat.messages], chat.options)
    choices = [_Choice(model.tokenizer, chat.reader()) for _ in range(answers.per_prompt)]
    return await openai_response(answers, body, choices)


def _read(service: Service, model: Model, body: ChatBody) -> Chat:
    return read_chat(model, body, generation_options(service, model, body))


class _Choice:
    ID_PREFIX: ClassVar[str] = "chatcmpl"
    WHOLE_OBJECT: ClassVar[str] = "chat.completion"
    EVENT_OBJECT: ClassVar[str] = "chat.completion.chunk"

    def __init__(self, tokenizer: Tokenizer, reader: CallReader):
        self._tokenizer = tokenizer
        self._reader = reader
        self._has_begun = False

    def render(self, chunk: Chunk) -> JsonObject:
        return {
            "index": chunk.index,
            "message": joined(self._reader.read(chunk.text, last=True)),
            "logprobs": self._logprobs(chunk),
            "finish_reason": self._finish_reason(chunk),
        }

    def deltas(self, chunk: Chunk) -> list[JsonObject]:
        is_last = chunk.completion is not None
        deltas = self._reader.read(chunk.text, last=is_last)
        blank = {"index": chunk.index, "delta": {}, "logprobs": None, "finish_reason": None}
        choices = [blank | {"delta": delta} for delta in deltas]
        if chunk.logprobs:
            choices = choices or [dict(blank)]
            choices[0]["logprobs"] = self._logprobs(chunk)
        if not self._has_begun:
            self._has_begun = True
            choices.insert(0, blank | {"delta": {"role": "assistant", "content": ""}})
        if is_last:
            choices.append(blank | {"finish_reason": self._finish_reason(chunk)})
        return choices

    def _logprobs(self, chunk: Chunk) -> JsonObject | None:
        if chunk.logprobs is None:
            return None
        return {"content": _tokens.logprob_entries(self._tokenizer, chunk.logprobs)}

    def _finish_reason(self, chunk: Chunk) -> str | None:
        called = chunk.finish_reason == "stop" and self._reader.has_whole_calls
        return "tool_calls" if called else chunk.finish_reason


@router.post("/apply-template")
async def apply_template(body: ChatBody, service: TheService) -> Response:
    model = service.pick(body.model, "generate").model

    def laid_out() -> JsonObject:
        chat = _read(service, model, body)
        if (template := model.chat_template) is None:
            return {"prompt": model.tokenizer.decode(model.chat_tokens(chat.messages))}
        tools, variables = chat.options.get("tools"), chat.options.get("template_variables")
        return {"prompt": template.render(chat.messages, tools=tools, variables=variables)}

    return await respond_off_the_loop(laid_out)

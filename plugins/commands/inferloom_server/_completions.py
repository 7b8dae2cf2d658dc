"""Continuing plain prompts: OpenAI's `/v1/completions` and llama-server's `/completion`."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any, ClassVar

import attrs
from fastapi import APIRouter, Response

from inferloom import Chunk, Completion, Model
from inferloom_server import _inputs, _tokens
from inferloom_server._answers import Answers, as_one_chunk, timings
from inferloom_server._bodies import CompletionBody, JsonObject, NativeCompletionBody
from inferloom_server._events import EventStream
from inferloom_server._openai import openai_response
from inferloom_server._options import generation_options, settings_in_force
from inferloom_server._reading import JsonRoute
from inferloom_server._service import Service, TheService

router = APIRouter(route_class=JsonRoute)


@attrs.frozen(kw_only=True)
class _Prompt:
    given: _inputs.Input
    ids: list[int]


def _prepare(
    service: Service, model: Model, body: CompletionBody | NativeCompletionBody
) -> tuple[JsonObject, list[_Prompt]]:
    """As in llama-server, a plain prompt may spell control tokens unless it asks otherwise."""
    options = generation_options(service, model, body)
    parse_special = model.options["parse_special"].checked(options.get("parse_special", True))

    def encode(given: _inputs.Input) -> _Prompt:
        ids = _inputs.encode(
            model.tokenizer, given, parse_special=parse_special, context=model.info.context
        )
        return _Prompt(given=given, ids=ids if given else [])

    return options, list(map(encode, _inputs.inputs_of(body.prompt)))


@router.post("/v1/completions")
async def completions(body: CompletionBody, service: TheService) -> Response:
    served = service.pick(body.model, "generate")
    options, prompts = await asyncio.to_thread(_prepare, service, served.model, body)
    options["prompt_logprobs"] = body.echo and options["logprobs"] is not None
    answers = await Answers.start(service, served, [prompt.ids for prompt in prompts], options)
    choices = [
        _Choice(served.model, options, prompt if body.echo else None)
        for prompt in prompts
        for _ in range(answers.per_prompt)
    ]
    return await openai_response(answers, body, choices)


class _Choice:
    ID_PREFIX: ClassVar[str] = "cmpl"
    WHOLE_OBJECT: ClassVar[str] = "text_completion"
    EVENT_OBJECT: ClassVar[str] = "text_completion"

    def __init__(self, model: Model, options: JsonObject, echoed: _Prompt | None):
        self._tokenizer = model.tokenizer
        self._echoed = echoed
        self._columns = None
        if options["logprobs"] is not None:
            self._columns = _tokens.LogprobColumns(
                model.tokenizer,
                starts_text=model.info.is_encoder_decoder,
                show_special=options.get("show_special", False),
            )

    def deltas(self, chunk: Chunk) -> list[JsonObject]:
        done = chunk.completion
        if self._echoed and self._columns:
            # The prompt's log-probabilities come first here, but only with the whole answer.
            return [self.render(as_one_chunk(chunk.index, done))] if done else []
        return [self.render(chunk)] if chunk.text or chunk.logprobs or done else []

    def render(self, chunk: Chunk) -> JsonObject:
        opening = self._take_echo(chunk.completion)
        if self._columns:
            self._columns.add(chunk.logprobs or ())
        return {
            "index": chunk.index,
            "text": opening + chunk.text,
            "logprobs": self._columns and self._columns.take(),
            "finish_reason": chunk.finish_reason,
        }

    def _take_echo(self, done: Completion | None) -> str:
        prompt, self._echoed = self._echoed, None
        if prompt is None:
            return ""
        text = prompt.given
        if not isinstance(text, str):
            text = _tokens.spelled(self._tokenizer, prompt.ids, show_special=False)
        if self._columns and done:
            self._columns.add_prompt(text, prompt.ids, done.prompt_logprobs or ())
        return text


@router.post("/completion")
@router.post("/completions", include_in_schema=False)
async def native_completion(body: NativeCompletionBody, service: TheService) -> Response:
    served = service.pick(body.model, "generate")
    model = served.model
    options, prompts = await asyncio.to_thread(_prepare, service, model, body)
    answers = await Answers.start(service, served, [prompt.ids for prompt in prompts], options)

    def content(chunk: Chunk) -> JsonObject:
        result = {
            "index": chunk.index,
            "content": chunk.text,
            "tokens": chunk.tokens if body.stream or body.return_tokens else [],
            "stop": False,
        }
        if chunk.logprobs:
            entries = _tokens.logprob_entries(model.tokenizer, chunk.logprobs)
            result["completion_probabilities"] = entries
        return result

    def summary(index: int) -> JsonObject:
        ids = prompts[index // answers.per_prompt].ids
        return _ending(model, answers.done[index]) | {
            "model": served.name,
            "prompt": _tokens.spelled(model.tokenizer, ids, show_special=True),
            "generation_settings": settings_in_force(model, options),
        }

    def whole(chunks: list[Chunk]) -> Any:
        results = [content(chunk) | summary(chunk.index) for chunk in chunks]
        return results[0] if len(results) == 1 else results

    async def events() -> AsyncIterator[JsonObject]:
        async for chunk in answers:
            if chunk.text or chunk.tokens:
                yield content(chunk)
            if chunk.completion:
                yield {"index": chunk.index, "content": "", "tokens": []} | summary(chunk.index)

    return EventStream(answers, events()) if body.stream else await answers.whole(whole)


def _ending(model: Model, done: Completion) -> JsonObject:
    given, made = done.usage.prompt_tokens, len(done.tokens)
    held = made if model.info.is_encoder_decoder else given + made
    at_limit = done.finish_reason == "length"
    return {
        "stop": True,
        "stop_type": "limit" if at_limit else "eos" if done.stop_string is None else "word",
        "stopping_word": done.stop_string or "",
        "truncated": at_limit and held >= model.info.context,
        "tokens_predicted": made,
        "tokens_evaluated": given,
        "tokens_cached": done.usage.cached_tokens,
        "timings": timings(done),
    }

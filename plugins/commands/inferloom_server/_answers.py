"""The generations of one request, and their way to the client, whole or as events."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterable, AsyncIterator, Callable, Sequence
from typing import Any, ClassVar, Protocol, Self

import attrs
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from inferloom import Chunk, Completion
from inferloom.errors import ContextOverflow
from inferloom_server import _json, _tokens
from inferloom_server._bodies import MAX_INPUTS, GenerationBody, JsonObject, Texts
from inferloom_server._errors import Refusal, refusal_for
from inferloom_server._metrics import ratio
from inferloom_server._service import Served, Service


@attrs.frozen(kw_only=True)
class Prompt:
    given: _tokens.Input
    ids: list[int]


async def encode_prompts(served: Served, given: Texts, options: JsonObject) -> list[Prompt]:
    """As in llama-server, a plain prompt may spell control tokens unless it asks otherwise."""
    model = served.model
    parse_special = model.options["parse_special"].checked(options.get("parse_special", True))

    def encode(text: _tokens.Input) -> Prompt:
        ids = _tokens.encode(model.tokenizer, text, parse_special=parse_special) if text else []
        return Prompt(given=text, ids=ids)

    return await asyncio.to_thread(list, map(encode, _tokens.inputs_of(given)))


class Answers:
    """Yields chunks whose `index` counts over all prompts. Closing it cancels what is left."""

    def __init__(self, service: Service, served: Served, per_prompt: int):
        self.served = served
        self.per_prompt = per_prompt
        self.done: dict[int, Completion] = {}
        self._metrics = service.metrics
        self._streams: list[Any] = []

    @classmethod
    async def start(
        cls, service: Service, served: Served, prompts: Sequence[Any], options: JsonObject
    ) -> Self:
        """Bad input raises here, while the status of the response is still open."""
        model = served.model
        answers = cls(service, served, model.options["n"].checked(options.get("n", 1)))
        if len(prompts) * answers.per_prompt > MAX_INPUTS:
            raise Refusal(400, f"A request may ask for {MAX_INPUTS} answers at most.", param="n")
        try:
            for prompt in prompts:
                try:
                    stream = await model.astream(prompt, **options)
                except ContextOverflow:
                    # As in llama-server, a max_tokens past the context means "to its end".
                    stream = await model.astream(prompt, **options | {"max_tokens": None})
                answers._streams.append(stream)
        except BaseException:
            answers.close()
            raise
        return answers

    def close(self) -> None:
        for stream in self._streams:
            stream.close()

    async def __aiter__(self) -> AsyncIterator[Chunk]:
        for number, stream in enumerate(self._streams):
            async for chunk in stream:
                index = number * self.per_prompt + chunk.index
                self._metrics.predicted_tokens += len(chunk.tokens)
                if (done := chunk.completion) is not None:
                    self.done[index] = done
                    self._metrics.count_answer(self.served.name, done)
                    if chunk.index == 0:
                        self._metrics.count_prompt(self.served.name, done)
                yield attrs.evolve(chunk, index=index) if number else chunk

    async def whole(self, render: Callable[[list[Chunk]], Any]) -> Response:
        """Wait for all answers, and respond with `render` of one chunk for each."""
        try:
            async for _ in self:
                pass
        finally:
            self.close()
        chunks = [as_one_chunk(index, done) for index, done in sorted(self.done.items())]
        return await _json.respond_off_the_loop(lambda: render(chunks))

    def usage(self) -> JsonObject:
        prompts = [done.usage for index, done in self.done.items() if index % self.per_prompt == 0]
        given = sum(usage.prompt_tokens for usage in prompts)
        made = sum(len(done.tokens) for done in self.done.values())
        cached = sum(usage.cached_tokens for usage in prompts)
        return {
            "prompt_tokens": given,
            "completion_tokens": made,
            "total_tokens": given + made,
            "prompt_tokens_details": {"cached_tokens": cached},
        }


def as_one_chunk(index: int, done: Completion) -> Chunk:
    return Chunk(
        text=done.text, tokens=done.tokens, logprobs=done.logprobs, index=index, completion=done
    )


def timings(done: Completion) -> JsonObject:
    usage = done.usage
    computed, made = usage.prompt_tokens - usage.cached_tokens, len(done.tokens)
    # The first token's time is the prompt's, and an end token takes a step as any other does.
    steps = max(0, made - (done.finish_reason == "length" or done.stop_string is not None))
    return {
        "cache_n": usage.cached_tokens,
        "prompt_n": computed,
        "prompt_ms": 1000 * usage.prompt_seconds,
        "prompt_per_token_ms": 1000 * ratio(usage.prompt_seconds, computed),
        "prompt_per_second": ratio(computed, usage.prompt_seconds),
        "predicted_n": made,
        "predicted_ms": 1000 * usage.generation_seconds,
        "predicted_per_token_ms": 1000 * ratio(usage.generation_seconds, steps),
        "predicted_per_second": ratio(steps, usage.generation_seconds),
    }


class EventStream(StreamingResponse):
    """Server-sent events. The guard cancels it when the client leaves."""

    def __init__(self, answers: Answers, events: AsyncIterable[JsonObject], ending: bytes = b""):
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        super().__init__(_lines(events, ending), headers=headers, media_type="text/event-stream")
        self._answers = answers

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self.stream_response(send)
        finally:
            self._answers.close()


async def _lines(events: AsyncIterable[JsonObject], ending: bytes) -> AsyncIterator[bytes]:
    try:
        async for event in events:
            yield _line(event)
    except Exception as error:
        yield _line(refusal_for(error).body())
    else:
        yield ending


def _line(event: JsonObject) -> bytes:
    return b"data: " + _json.encode(event) + b"\n\n"


class Choice(Protocol):
    """One answer, in the form of OpenAI's completions or of its chat completions."""

    ID_PREFIX: ClassVar[str]
    WHOLE_OBJECT: ClassVar[str]
    EVENT_OBJECT: ClassVar[str]

    def render(self, chunk: Chunk) -> JsonObject:
        """Takes the whole answer."""

    def deltas(self, chunk: Chunk) -> list[JsonObject]:
        """What a chunk releases, one item to an event."""


async def openai_response(
    answers: Answers, body: GenerationBody, choices: Sequence[Choice]
) -> Response:
    kind = type(choices[0])
    envelope = {
        "id": f"{kind.ID_PREFIX}-{secrets.token_hex(12)}",
        "object": kind.EVENT_OBJECT if body.stream else kind.WHOLE_OBJECT,
        "created": int(time.time()),
        "model": answers.served.name,
    }

    def totals(rendered: list[JsonObject]) -> JsonObject:
        figures = {"usage": answers.usage(), "timings": timings(answers.done[0])}
        return envelope | {"choices": rendered} | figures

    async def events() -> AsyncIterator[JsonObject]:
        async for chunk in answers:
            for choice in choices[chunk.index].deltas(chunk):
                event = envelope | {"choices": [choice]}
                if choice["finish_reason"] and chunk.completion:
                    event["timings"] = timings(chunk.completion)
                yield event
        if body.stream_options.include_usage:
            yield totals([])

    if body.stream:
        return EventStream(answers, events(), b"data: [DONE]\n\n")
    return await answers.whole(
        lambda chunks: totals([choices[each.index].render(each) for each in chunks])
    )

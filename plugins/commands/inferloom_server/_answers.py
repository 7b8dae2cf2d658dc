"""The generations of one request, and what they used."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any, Self

from starlette.responses import Response

from inferloom import Chunk, Completion, Model, Request
from inferloom_server import _json
from inferloom_server._bodies import MAX_INPUTS, JsonObject
from inferloom_server._errors import Refusal
from inferloom_server._metrics import ratio
from inferloom_server._service import Served, Service


class Answers:
    """Yields chunks whose `index` counts over all prompts. Closing it cancels what is left."""

    def __init__(self, service: Service, served: Served, per_prompt: int, stream: Any):
        self.served = served
        self.per_prompt = per_prompt
        self.done: dict[int, Completion] = {}
        self._metrics = service.metrics
        self._stream = stream

    @classmethod
    async def start(
        cls, service: Service, served: Served, prompts: Sequence[Any], options: JsonObject
    ) -> Self:
        """Bad input raises here, while the status of the response is still open."""
        model = served.model
        per_prompt = model.options["n"].checked(options.get("n", 1))
        if len(prompts) * per_prompt > MAX_INPUTS:
            raise Refusal(400, f"A request may ask for {MAX_INPUTS} answers at most.", param="n")
        requests = await asyncio.to_thread(lambda: [_prepare(model, p, options) for p in prompts])
        # One stream, so that all the prompts together get one request's share of the engine.
        return cls(service, served, per_prompt, await model.astream(requests))

    def close(self) -> None:
        self._stream.close()

    async def __aiter__(self) -> AsyncIterator[Chunk]:
        async for chunk in self._stream:
            self._metrics.predicted_tokens += len(chunk.tokens)
            if (done := chunk.completion) is not None:
                self.done[chunk.index] = done
                self._metrics.count_answer(self.served.name, done)
                if chunk.index % self.per_prompt == 0:
                    self._metrics.count_prompt(self.served.name, done)
            yield chunk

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


def _prepare(model: Model, prompt: Any, options: JsonObject) -> Request:
    """As in llama-server, a max_tokens past the context means "to its end"."""
    asked = options.get("max_tokens")
    if asked is None or model.options["max_tokens"].checked(asked) == 0:
        return model.prepare(prompt, **options)
    request = model.prepare(prompt, **options | {"max_tokens": None})
    return model.prepare(request, max_tokens=min(asked, request.room))


def as_one_chunk(index: int, done: Completion) -> Chunk:
    return Chunk(
        text=done.text, tokens=done.tokens, logprobs=done.logprobs, index=index, completion=done
    )


def timings(done: Completion) -> JsonObject:
    usage = done.usage
    computed, made = usage.prompt_tokens - usage.cached_tokens, len(done.tokens)
    return {
        "cache_n": usage.cached_tokens,
        "prompt_n": computed,
        "prompt_ms": 1000 * usage.prompt_seconds,
        "prompt_per_token_ms": 1000 * ratio(usage.prompt_seconds, computed),
        "prompt_per_second": ratio(computed, usage.prompt_seconds),
        "predicted_n": made,
        "predicted_ms": 1000 * usage.generation_seconds,
        "predicted_per_token_ms": 1000 * ratio(usage.generation_seconds, usage.decode_steps),
        "predicted_per_second": ratio(usage.decode_steps, usage.generation_seconds),
    }

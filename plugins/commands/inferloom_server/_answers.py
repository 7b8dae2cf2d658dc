"""The generations of one request, as they come."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any, Self

from starlette.responses import Response

from inferloom import Chunk, Completion, Request
from inferloom_openai import prepare_to_fit
from inferloom_server import _json
from inferloom_server._bodies import MAX_INPUTS, JsonObject
from inferloom_server._errors import Refusal
from inferloom_server._service import Served, Service


class Answers:
    """Yields chunks whose `index` counts over all prompts. Closing it cancels what is left."""

    def __init__(
        self,
        service: Service,
        served: Served,
        requests: list[Request],
        per_prompt: int,
        stream: Any,
    ):
        self.served = served
        self.requests = requests
        self.settings = service.settings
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
        requests = await asyncio.to_thread(
            lambda: [prepare_to_fit(model, p, options) for p in prompts]
        )
        # One stream, so that all the prompts together get one request's share of the engine.
        return cls(service, served, requests, per_prompt, await model.astream(requests))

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

    async def whole(
        self, render: Callable[[], Any], take: Callable[[Chunk], object] = lambda chunk: None
    ) -> Response:
        """Wait for all answers, and respond with what `render` gives then."""
        try:
            async for chunk in self:
                take(chunk)
        finally:
            self.close()
        return await _json.respond_off_the_loop(render)

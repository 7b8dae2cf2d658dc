"""The envelope that OpenAI's completions and chat completions share, whole or as events."""

import secrets
import time
from collections.abc import AsyncIterator, Sequence
from typing import ClassVar, Protocol

from starlette.responses import Response

from inferloom import Chunk
from inferloom_server._answers import Answers, timings
from inferloom_server._bodies import GenerationBody, JsonObject
from inferloom_server._events import EventStream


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

"""The response of OpenAI's completions and chat completions, whole or as events."""

from collections.abc import AsyncIterator

from starlette.responses import Response

from inferloom_openai import Responder
from inferloom_server._answers import Answers
from inferloom_server._bodies import GenerationBody, JsonObject
from inferloom_server._events import EventStream


async def openai_response(answers: Answers, body: GenerationBody, responder: Responder) -> Response:
    async def events() -> AsyncIterator[JsonObject]:
        async for chunk in answers:
            for event in responder.events(chunk):
                yield event
        if body.stream_options.include_usage:
            yield responder.usage_event()

    if body.stream:
        return EventStream(answers, events(), ending=b"data: [DONE]\n\n")
    return await answers.whole(responder.whole, responder.add)

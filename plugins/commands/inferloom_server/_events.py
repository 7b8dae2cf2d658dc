"""A streamed response, as server-sent events."""

from collections.abc import AsyncIterable, AsyncIterator

from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from inferloom_server import _json
from inferloom_server._answers import Answers
from inferloom_server._bodies import JsonObject
from inferloom_server._errors import refusal_for


class EventStream(StreamingResponse):
    """The guard cancels it when the client leaves."""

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

"""A streamed response, as server-sent events."""

import asyncio
import time
from collections.abc import AsyncIterable, AsyncIterator, Callable

from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from inferloom_server import _json
from inferloom_server._answers import Answers
from inferloom_server._bodies import JsonObject
from inferloom_server._errors import Refusal, refusal_for


class EventStream(StreamingResponse):
    """The guard cancels it when the client leaves."""

    def __init__(
        self,
        answers: Answers,
        events: AsyncIterable[JsonObject],
        *,
        ending: bytes = b"",
        is_named: bool = False,
        failure: Callable[[Refusal], JsonObject] = Refusal.body,
        keep_alive: bytes = b":\n\n",
    ):
        """With `is_named`, an event's `type` is its name too. `failure` makes the last event."""
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        super().__init__((), headers=headers, media_type="text/event-stream")
        self._answers, self._events, self._ending = answers, events, ending
        self._is_named, self._failure, self._keep_alive = is_named, failure, keep_alive

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._last_write = time.monotonic()
        keeping_alive = asyncio.ensure_future(self._keep_connection_alive(send))
        try:
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            events = aiter(self._events)
            while isinstance(event := await self._next(events), dict):
                await self._write(send, self._encoded(event))
            keeping_alive.cancel()
            await self._write(send, event)
            await send({"type": "http.response.body", "body": b""})
        finally:
            keeping_alive.cancel()
            self._answers.close()

    async def _next(self, events: AsyncIterator[JsonObject]) -> JsonObject | bytes:
        """An event, or the bytes that end the stream."""
        try:
            return await anext(events, self._ending)
        except Exception as error:
            return self._encoded(self._failure(refusal_for(error)))

    async def _keep_connection_alive(self, send: Send) -> None:
        """A long prompt or a wait in the queue would reach a proxy's limit for silence."""
        while seconds := self._answers.settings.keep_alive_seconds:
            await asyncio.sleep(self._last_write + seconds - time.monotonic())
            if time.monotonic() >= self._last_write + seconds:
                try:
                    await self._write(send, self._keep_alive)
                except Exception:  # the client has left, which the guard sees too
                    return

    async def _write(self, send: Send, data: bytes) -> None:
        self._last_write = time.monotonic()
        await send({"type": "http.response.body", "body": data, "more_body": True})

    def _encoded(self, event: JsonObject) -> bytes:
        name = f"event: {event['type']}\n".encode() if self._is_named else b""
        return name + b"data: " + _json.encode(event) + b"\n\n"

"""From the bytes of a request to its fields, without holding up the event loop."""

import asyncio
import codecs
import time
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

import numpy as np
import pydantic
import pydantic_core
from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute

from inferloom_server._bodies import Body
from inferloom_server._errors import Refusal, refusal_for
from inferloom_server._service import Service
from inferloom_server._threads import mark_as_large

Outcome = TypeVar("Outcome")

LARGE_BODY_BYTES = 128 << 10

MAX_STRUCTURES = 300_000
"""Arrays, objects and keys. Parsing keeps the GIL, and 8 MiB of `[],` would keep it for seconds."""


class JsonRoute(APIRoute):
    """Refuses what Python's own parser lets through: NaN, lone surrogates, deep nesting."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()
        fields = self.endpoint.__annotations__["body"]

        async def handle_strictly(request: Request) -> Response:
            return await handle(_JsonRequest(request, fields))

        return handle_strictly


class _JsonRequest(Request):
    def __init__(self, request: Request, fields: type[Body]):
        super().__init__(request.scope, request.receive)
        self._fields = fields

    async def json(self) -> Any:
        """A large body comes back validated, which FastAPI would otherwise do on the loop."""
        service: Service = self.app.state.service
        asyncio.get_running_loop().set_default_executor(service.threads)
        data = (await self.body()).removeprefix(codecs.BOM_UTF8)
        if len(data) <= LARGE_BODY_BYTES:
            return _parsed(data)
        async with service.reading_large_body:
            await asyncio.to_thread(_check_structures, data)
            parsed = await _run_then_pause(lambda: _parsed(data))
            body = await _run_then_pause(lambda: _validated(self._fields, parsed))
        mark_as_large(service.pick(body.model).name)
        return body


async def _run_then_pause(work: Callable[[], Outcome]) -> Outcome:
    """Run `work`, then sleep as long: Pydantic holds the GIL, and other requests must catch up."""
    seconds = 0.0

    def timed() -> Outcome:
        nonlocal seconds
        started = time.thread_time()
        try:
            return work()
        finally:
            seconds = time.thread_time() - started

    try:
        return await asyncio.to_thread(timed)
    finally:
        await asyncio.sleep(seconds)


def _check_structures(data: bytes) -> None:
    if sum(map(data.count, b"[{:")) <= MAX_STRUCTURES:
        return
    text = np.frombuffer(data.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    outside_strings = text[~np.logical_xor.accumulate(text == ord('"'))].tobytes()
    if sum(map(outside_strings.count, b"[{:")) > MAX_STRUCTURES:
        reason = f"The body has more than the limit of {MAX_STRUCTURES:,} arrays, objects and keys."
        raise Refusal(400, reason)


def _parsed(data: bytes) -> Any:
    try:
        return pydantic_core.from_json(data, allow_inf_nan=False)
    except ValueError as error:
        raise Refusal(400, f"The body is not valid JSON: {error}.") from None


def _validated(fields: type[Body], parsed: Any) -> Body:
    try:
        return fields.model_validate(parsed, from_attributes=True)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        located = first | {"loc": ("body", *first["loc"])}
        raise refusal_for(RequestValidationError([located])) from None

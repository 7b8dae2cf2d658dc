"""JSON as this server writes it: strict, with null for a number that is not finite."""

import asyncio
from collections.abc import Callable
from typing import Any

import pydantic_core
from starlette.responses import JSONResponse


class JsonResponse(JSONResponse):
    def render(self, content: Any) -> bytes:
        return encode(content)


async def respond_off_the_loop(make: Callable[[], Any]) -> JsonResponse:
    """For work that grows with the request, and so could hold up the streams."""
    return await asyncio.to_thread(lambda: JsonResponse(make()))


def encode(value: Any) -> bytes:
    # ASCII only, because some clients break a stream's lines at U+0085 and U+2028.
    return pydantic_core.to_json(value, ensure_ascii=True, inf_nan_mode="null", fallback=repr)

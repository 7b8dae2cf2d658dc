"""JSON as this server writes it: strict, with null for a number that is not finite."""

import asyncio
import time
from collections.abc import Callable, Iterator
from typing import Any

import pydantic_core
from starlette.responses import JSONResponse, Response

_PIECE_BYTES = 1 << 15


class JsonResponse(JSONResponse):
    def render(self, content: Any) -> bytes:
        return encode(content)


async def respond_off_the_loop(make: Callable[[], Any]) -> Response:
    """For work that grows with the request, and so could hold up the streams."""
    body = await asyncio.to_thread(lambda: b"".join(_pieces(make())))
    return Response(body, media_type=JsonResponse.media_type)


def encode(value: Any) -> bytes:
    # ASCII only, because some clients break a stream's lines at U+0085 and U+2028.
    return pydantic_core.to_json(value, ensure_ascii=True, inf_nan_mode="null", fallback=repr)


def _pieces(value: Any) -> Iterator[bytes]:
    """What `encode` gives, in short calls: each keeps the GIL, even from the event loop."""
    if isinstance(value, dict) and value:
        opening = b"{"
        for key, member in value.items():
            yield opening + encode({key: 0})[1:-2]
            yield from _pieces(member)
            opening = b","
        yield b"}"
    elif isinstance(value, list) and value:
        at, count = 0, 1
        while at < len(value):
            yield b"," if at else b"["
            items = value[at : at + count]
            piece = b"".join(_pieces(items[0])) if count == 1 else encode(items)[1:-1]
            yield piece
            at += count
            # Aim at _PIECE_BYTES, assuming that the next items are as large as these.
            count = max(1, min(2 * count, count * _PIECE_BYTES // len(piece)))
            if 2 * len(piece) > _PIECE_BYTES:
                time.sleep(0)  # hands the GIL over, sooner than the switch interval would
        yield b"]"
    else:
        yield encode(value)

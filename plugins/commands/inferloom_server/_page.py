"""The page at `/` and its files."""

import importlib.resources
from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import APIRouter, Response

_SCRIPTS = (
    *("api", "comparing", "context", "conversations", "dom", "markdown", "page", "settings"),
    *("store", "turn", "writing", "vendor/markdown-it"),
)
FILES = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    **{f"/{name}.js": (f"{name}.js", "text/javascript") for name in _SCRIPTS},
}

# Even if a model's text did become markup, it could run nothing and reach nowhere.
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def make_router() -> APIRouter:
    router = APIRouter(include_in_schema=False)
    for path, (name, media_type) in FILES.items():
        router.add_api_route(path, _sender(name, media_type), methods=["GET", "HEAD"])
    return router


def _sender(name: str, media_type: str) -> Callable[[], Coroutine[Any, Any, Response]]:
    content = (importlib.resources.files(__package__) / "static" / name).read_bytes()

    async def send() -> Response:
        return Response(content, headers=_HEADERS, media_type=media_type)

    return send

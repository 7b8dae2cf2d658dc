"""Puts the routes together behind the guard."""

from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from inferloom import Option
from inferloom.errors import suggest
from inferloom_server import (
    _chat,
    _completions,
    _messages,
    _page,
    _responses,
    _status,
    _tokenizing,
    _vectors,
)
from inferloom_server._bodies import GenerationBody, JsonObject
from inferloom_server._errors import Refusal, refusal_for
from inferloom_server._guard import Guard
from inferloom_server._options import request_options
from inferloom_server._service import Service

_PROTOCOLS = (_chat, _responses, _messages, _completions, _vectors, _tokenizing, _status)
_JSON_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string"}


class _App(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """Add the generation options, which are known only once a model is loaded."""
        service: Service = self.state.service
        model = service.pick(None, "generate").model
        document = super().openapi()
        for body in GenerationBody.__subclasses__():
            fields = document["components"]["schemas"][body.__name__]["properties"]
            for name, option in request_options(model, body.CALL).items():
                fields.setdefault(name, _field_schema(option))
        return document


def create_app(service: Service) -> FastAPI:
    settings = service.settings
    # FastAPI's own documentation pages load scripts from other hosts.
    app = _App(
        title="inferloom",
        version=_status.VERSION,
        docs_url=None,
        redoc_url=None,
        exception_handlers={HTTPException: _refuse, RequestValidationError: _refuse},
    )
    app.state.service = service
    for routes in _PROTOCOLS:
        app.include_router(routes.router)
    if settings.page:
        app.include_router(_page.make_router())
    app.add_middleware(Guard, service=service, open_paths={*_status.HEALTH_PATHS, *_page.FILES})
    if settings.origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["Retry-After"],
        )
    return app


async def _refuse(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    if type(error) is HTTPException and error.status_code == 404:
        error = _no_such_route(request.method, path)
    return refusal_for(error).response(path)


def _no_such_route(method: str, path: str) -> Refusal:
    routes = [route for module in _PROTOCOLS for route in module.router.routes]
    listed = {
        route.path_format: f"{min(route.methods)} {route.path_format}"
        for route in routes
        if route.include_in_schema
    }
    return Refusal(
        404,
        f"There is no route {method} {path[:200]}.{suggest(path[:200], listed)} "
        f"The routes are: {', '.join(listed.values())}.",
        code="route_not_found",
    )


def _field_schema(option: Option) -> JsonObject:
    schema = {
        "description": option.help,
        "type": _JSON_TYPES.get(option.type),
        "minimum": option.minimum,
        "maximum": option.maximum,
    }
    return {key: value for key, value in schema.items() if value is not None}

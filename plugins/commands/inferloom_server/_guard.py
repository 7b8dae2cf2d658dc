"""What stands between the network and the routes: who may call, how much, and for how long."""

import asyncio
import contextlib
import hmac
import ipaddress
import logging
import re
import time
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from inferloom_server._errors import Refusal, refusal_for
from inferloom_server._service import Service

# nginx's status for a client that left. It is only counted and logged.
_CLIENT_LEFT = 499

_log = logging.getLogger("inferloom.server")


class _ClientLeft(Exception):
    pass


class Guard:
    """Only a POST does work, so only a POST takes a place in the queue."""

    def __init__(self, app: ASGIApp, service: Service, open_paths: Collection[str]):
        self._app = app
        self._service = service
        self._settings = service.settings
        self._open_paths = open_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started = time.perf_counter()
        reply = _Reply(send, self._settings.timeout)
        try:
            await self._serve(scope, receive, reply)
        except _ClientLeft:
            reply.status = _CLIENT_LEFT
        except Exception as error:
            refusal = refusal_for(error)
            if reply.status is None:
                with contextlib.suppress(_ClientLeft):
                    await refusal.response(scope["path"])(scope, receive, reply)
        seconds = time.perf_counter() - started
        route = getattr(scope.get("route"), "path", "none")
        self._service.metrics.count_request(route, reply.status or _CLIENT_LEFT, seconds)
        _log.info("%s %.200r %s in %.3f s", scope["method"], scope["path"], reply.status, seconds)

    async def _serve(self, scope: Scope, receive: Receive, reply: "_Reply") -> None:
        headers = Headers(scope=scope)
        self._check_origin(headers)
        if scope["path"] not in self._open_paths:
            self._check_key(headers)
        if scope["method"] != "POST":
            return await self._app(scope, receive, reply)
        with self._service.place_in_queue():
            body = await self._read_body(headers, receive)
            # `curl -d` calls its JSON a form, and llama-server does not mind.
            others = [pair for pair in scope["headers"] if pair[0] != b"content-type"]
            scope["headers"] = [*others, (b"content-type", b"application/json")]
            await self._run_until_client_leaves(scope, body, receive, reply)

    def _check_origin(self, headers: Headers) -> None:
        """CORS only hides the answer from another site's page; this also stops the work."""
        origin = headers.get("origin")
        settings = self._settings
        if origin is None or origin in settings.origins or "*" in settings.origins:
            return
        host = origin.partition("://")[2]
        is_own_page = host == headers.get("host") or headers.get("sec-fetch-site") == "same-origin"
        # Any site can point its name at 127.0.0.1, and so make this server its own origin.
        name = re.sub(r":\d+$", "", host).strip("[]")
        may_be_rebound = settings.loopback and not settings.api_keys and not is_local(name)
        if not is_own_page or may_be_rebound:
            raise Refusal(
                403,
                f"Pages of {origin!r:.100} may not call this server. To let them, start it with "
                "--cors-origins and that origin.",
            )

    def _check_key(self, headers: Headers) -> None:
        keys = self._settings.api_keys
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        given = bearer.strip() if scheme.lower() == "bearer" else headers.get("x-api-key", "")
        sent = given.encode("latin-1")
        if keys and not any(hmac.compare_digest(sent, key.encode()) for key in keys):
            raise Refusal(
                401,
                "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY'.",
                code="invalid_api_key",
                headers={"WWW-Authenticate": "Bearer"},
            )

    async def _read_body(self, headers: Headers, receive: Receive) -> bytes:
        declared = headers.get("content-length", "")
        self._check_size(int(declared) if declared.isdecimal() else 0)
        body = bytearray()
        try:
            async with asyncio.timeout(self._settings.timeout):
                while (message := await receive())["type"] == "http.request":
                    body += message.get("body", b"")
                    self._check_size(len(body))
                    if not message.get("more_body"):
                        return bytes(body)
        except TimeoutError:
            reason = f"The body did not arrive within {self._settings.timeout:g} s (--timeout)."
            raise Refusal(408, reason, headers={"Connection": "close"}) from None
        raise _ClientLeft

    def _check_size(self, size: int) -> None:
        if size > (limit := self._settings.max_body_bytes):
            raise Refusal(
                413,
                f"The body is over the limit of {limit:,} bytes. Send less at a time, or start "
                "the server with a larger --max-body-bytes.",
            )

    async def _run_until_client_leaves(
        self, scope: Scope, body: bytes, receive: Receive, reply: "_Reply"
    ) -> None:
        replayed: asyncio.Queue[Message] = asyncio.Queue()
        replayed.put_nowait({"type": "http.request", "body": body})
        handler = asyncio.ensure_future(self._app(scope, replayed.get, reply))
        departure = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([handler, departure], return_when=asyncio.FIRST_COMPLETED)
            if not (handler.done() or reply.is_whole):
                raise _ClientLeft
            await handler
        finally:
            departure.cancel()
            handler.cancel()


class _Reply:
    """An ASGI `send` that gives up on a client that does not read."""

    def __init__(self, send: Send, timeout: float):
        self.status: int | None = None
        self.is_whole = False
        self._send = send
        self._timeout = timeout

    async def __call__(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status = message["status"]
        try:
            async with asyncio.timeout(self._timeout):
                await self._send(message)
        except OSError:  # a timeout is one too
            raise _ClientLeft from None
        self.is_whole = message["type"] == "http.response.body" and not message.get("more_body")


def is_local(name: str) -> bool:
    try:
        return f".{name}".endswith(".localhost") or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False

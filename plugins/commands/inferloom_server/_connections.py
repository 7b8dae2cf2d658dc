"""Closes connections on which no request comes. The guard sees only those on which one does."""

import asyncio
from typing import Any

from uvicorn.protocols.http.auto import AutoHTTPProtocol


def protocol_with_deadline(seconds: float) -> type[asyncio.Protocol]:
    """Allow `seconds` for a request's headers, and for each piece of the end of an answer.

    uvicorn's one timer covers only the silence after an answer: any byte of a header stops it.
    """

    class Protocol(AutoHTTPProtocol):  # type: ignore[misc, valid-type]
        _timer: asyncio.TimerHandle
        _is_kept_alive = False

        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            self._start_timer()

        def data_received(self, data: bytes) -> None:
            if self._is_kept_alive:
                self._is_kept_alive = False
                self._timer.cancel()
                self._start_timer()
            super().data_received(data)

        def on_response_complete(self) -> None:
            self._is_kept_alive = True
            self._timer.cancel()
            self._start_timer()
            super().on_response_complete()

        def connection_lost(self, error: Exception | None) -> None:
            self._timer.cancel()
            super().connection_lost(error)

        def _start_timer(self) -> None:
            unsent = self.transport.get_write_buffer_size()
            self._timer = self.loop.call_later(seconds, self._close_if_idle, unsent)

        def _close_if_idle(self, unsent_before: int) -> None:
            if self.cycle is not None and not self.cycle.response_complete:
                return
            if 0 < self.transport.get_write_buffer_size() < unsent_before:
                self._start_timer()  # the client is still taking the end of its answer
            elif self.transport.get_write_buffer_size():
                self.transport.abort()
            elif not self._is_kept_alive:
                self.transport.close()

    return Protocol

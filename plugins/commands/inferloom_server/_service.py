"""What the routes share: the models, the queue, and whether requests are being taken."""

import asyncio
import contextlib
import logging
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated

import attrs
from fastapi import Depends, Request

from inferloom import Model
from inferloom.errors import suggest
from inferloom_server._errors import Refusal
from inferloom_server._metrics import Metrics
from inferloom_server._settings import Settings
from inferloom_server._threads import Threads

_MAX_REPORTS = 256

_log = logging.getLogger("inferloom.server")


@attrs.frozen(kw_only=True)
class Served:
    name: str
    model: Model
    other_names: tuple[str, ...] = ()

    adapter: str | None = None
    """The model's adapter that this name stands for."""

    created: int = attrs.field(factory=lambda: int(time.time()))


class Service:
    """It starts out loading; `open` gives it its models."""

    def __init__(self, settings: Settings):
        self.settings = settings
        self.served: Sequence[Served] = ()
        self.in_progress = 0
        self.draining = False
        self.metrics = Metrics(lambda: {each.name: each.model.stats for each in self.bases})
        self.threads = Threads(settings.max_requests)
        self.reading_large_body = asyncio.Lock()
        self._reported: set[tuple[str, str]] = set()
        self._reporting = threading.Lock()

    @property
    def bases(self) -> list[Served]:
        return [each for each in self.served if each.adapter is None]

    def open(self, served: Iterable[Served]) -> None:
        self.served = tuple(served)

    def check_ready(self) -> None:
        if self.draining:
            raise Refusal(503, "The server is shutting down.", code="shutting_down")
        self.check_loaded()

    def check_health(self) -> None:
        self.check_ready()
        if stopped := [each.name for each in self.served if each.model.closed]:
            raise Refusal(503, f"The engine of {stopped[0]} has stopped. Restart the server.")

    def check_loaded(self) -> None:
        if not self.served:
            raise Refusal(503, "Loading model", code="loading")

    @contextlib.contextmanager
    def place_in_queue(self) -> Iterator[None]:
        # Counted before the check, so that the thread that drains never misses a request.
        self.in_progress += 1
        try:
            self.check_ready()
            if self.in_progress > self.settings.max_requests:
                raise Refusal(
                    429,
                    f"The server is full with {self.settings.max_requests} requests "
                    "(--max-requests). Try again shortly.",
                    code="queue_full",
                )
            yield
        finally:
            self.in_progress -= 1

    def pick(self, name: str | None, *jobs: str) -> Served:
        """The model of that name; with no name, the first that can do one of the jobs."""
        self.check_loaded()
        if len(self.served) == 1 or not name:
            able = [each for each in self.served if set(jobs) & set(each.model.info.jobs)]
            # A decoder can embed too, but hardly as well as a model that was made for it.
            return min(
                able or self.served,
                key=lambda each: "embed" in jobs and "generate" in each.model.info.jobs,
            )
        by_name = {each.name: each for each in self.served}
        by_other = {
            other: each
            for each in self.bases
            for other in (each.model.info.source, *each.other_names)
        }
        if found := by_name.get(name) or by_other.get(name):
            return found
        raise Refusal(
            404,
            f"No model is named {name!r:.100}.{suggest(name[:100], by_name)} "
            f"This server has: {', '.join(by_name)}.",
            code="model_not_found",
            param="model",
        )

    def report_unknown(self, fields: Iterable[str]) -> None:
        self._report_once("Ignoring the unknown request field %r from now on.", fields)

    def report_unusable_tools(self, types: Iterable[str]) -> None:
        """Agents offer their maker's hosted tools, such as web search, beside their own."""
        self._report_once("Leaving out tools of the type %r: only functions are called.", types)

    def _report_once(self, message: str, names: Iterable[str]) -> None:
        for name in (name[:80] for name in names):
            with self._reporting:
                if (message, name) not in self._reported and len(self._reported) < _MAX_REPORTS:
                    self._reported.add((message, name))
                    _log.warning(message, name)


async def _of_request(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


TheService = Annotated[Service, Depends(_of_request)]

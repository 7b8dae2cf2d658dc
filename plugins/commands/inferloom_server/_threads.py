"""The threads that take work off the event loop, so arranged that no request waits for one."""

import collections
import contextvars
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

Outcome = TypeVar("Outcome")

_LARGE_AT_ONCE = 2
"""For each model. Such work is mostly Python, of which only one thread runs at a time."""

_large_for = contextvars.ContextVar[str | None]("the model of a large request", default=None)


class Threads(ThreadPoolExecutor):
    """The loop's default executor, which `asyncio.to_thread` uses.

    asyncio's own has four threads more than there are cores, so a few slow requests fill it. Here
    there is one for each request, except that large requests to one model share a few.
    """

    def __init__(self, max_requests: int):
        # Twice as many, since a thread finishes its work even after the client has left.
        super().__init__(2 * max_requests, "inferloom-request")
        self._for_large = collections.defaultdict[str, ThreadPoolExecutor](
            lambda: ThreadPoolExecutor(_LARGE_AT_ONCE, "inferloom-large-request")
        )

    def submit(self, fn: Callable[..., Outcome], /, *args: Any, **kwargs: Any) -> Future[Outcome]:
        model = _large_for.get()
        submit = super().submit if model is None else self._for_large[model].submit
        return submit(fn, *args, **kwargs)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        for pool in self._for_large.values():
            pool.shutdown(wait, cancel_futures=cancel_futures)
        super().shutdown(wait, cancel_futures=cancel_futures)


def mark_as_large(model: str) -> None:
    """From here on, the running task's work queues with that of other large requests."""
    _large_for.set(model)

"""How threads that compile share their results, and the interpreter with everything else."""

import copy
import threading
import time
from collections.abc import Callable, Hashable
from concurrent.futures import CancelledError, Future
from typing import Generic, TypeVar

from inferloom.errors import InferloomError

Value = TypeVar("Value")

TIER_SECONDS = (0.01, 0.05, 0.25)
"""The processor time after which a compilation enters each tier."""

# On Windows, Ctrl-C wakes no thread that waits for a lock.
_WAIT_SECONDS = 0.1


class OnceCache(Generic[Value]):
    """Makes a value once, however many threads ask at a time, and keeps the latest ones."""

    def __init__(self, capacity: int):
        self._capacity = capacity
        self._recent: dict[Hashable, Value] = {}
        self._pending: dict[Hashable, Future[Value]] = {}
        self._lock = threading.Lock()

    def get(self, key: Hashable, make: Callable[[], Value]) -> Value:
        """A refusal reaches all who waited. After any other failure, one of them takes over."""
        while True:
            own: Future[Value] = Future()
            try:
                with self._lock:
                    if key in self._recent:
                        value = self._recent[key] = self._recent.pop(key)
                        return value
                    pending = self._pending.setdefault(key, own)
                if pending is own:
                    return self._make(key, make, own)
            finally:
                with self._lock:
                    if self._pending.get(key) is own:
                        del self._pending[key]
                own.cancel()
            try:
                refusal = pending.exception(_WAIT_SECONDS)
            except (CancelledError, TimeoutError):
                continue
            if refusal:
                raise copy.copy(refusal)
            return pending.result()

    def _make(self, key: Hashable, make: Callable[[], Value], future: Future[Value]) -> Value:
        try:
            value = make()
        except InferloomError as refusal:
            future.set_exception(copy.copy(refusal))  # callers add to the message of their own
            raise
        with self._lock:
            self._recent[key] = value
            if len(self._recent) > self._capacity:
                del self._recent[next(iter(self._recent))]
        future.set_result(value)
        return value


class Tiers:
    """A multilevel queue: each tier runs one compilation at a time.

    So few long compilations run at once, and a short one never waits for the whole of a long one.
    """

    def __init__(self) -> None:
        self.locks = [threading.Lock() for _ in TIER_SECONDS]


class Turn:
    """One compilation's place in the tiers."""

    def __init__(self, tiers: Tiers):
        self._ahead = list(zip(TIER_SECONDS, tiers.locks, strict=True))
        self._held: threading.Lock | None = None

    def give_way(self, seconds_used: float) -> None:
        while self._ahead and seconds_used >= self._ahead[0][0]:
            self.end()
            _, lock = self._ahead.pop(0)
            while not lock.acquire(timeout=_WAIT_SECONDS):
                pass
            self._held = lock
        # An engine gives up the GIL several times in each step. Unless it is offered back, each
        # of those costs the interpreter's whole switch interval, which is 5 ms.
        time.sleep(0)

    def end(self) -> None:
        held, self._held = self._held, None
        if held:
            held.release()

"""Joins a cluster or starts one on this machine."""

import contextlib
import importlib.util
import logging
import os
import socket
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import urlsplit

import attrs

from inferloom import InferloomError
from inferloom.errors import InvalidInput, install_hint
from inferloom_ray import _loopback, _stdout
from inferloom_ray._allocation import Allocation, allocate, check_room
from inferloom_ray._data import Input, State, map_blocks
from inferloom_ray._failures import Result, caught, explained
from inferloom_ray._replicas import replicas

LOCAL = "local"

_CONNECT_SECONDS = 5
_LOCAL_STORE_BYTES = 512 << 20


@attrs.frozen
class RayWorkers:
    """`inferloom.cluster.Workers` on Ray's tasks, Ray Data and Ray Serve."""

    _allocation: Allocation

    @property
    def threads(self) -> int:
        return self._allocation.threads

    def call(self, function: Callable[[], Result]) -> Result:
        import ray

        task: Any = ray.remote(**self._allocation.resources)(caught)
        with explained():
            result: Result | InferloomError = ray.get(task.remote(function))
        if isinstance(result, InferloomError):
            raise result
        return result

    def each(
        self,
        start: Callable[[], State],
        function: Callable[[State, list[Input]], Iterable[Result]],
        inputs: Iterable[Input],
        block_size: int,
    ) -> Iterator[Result]:
        return map_blocks(self._allocation, start, function, inputs, block_size)

    def serve(
        self, start: Callable[[], tuple[Any, Callable[[], None]]], **settings: Any
    ) -> contextlib.AbstractContextManager[None]:
        return replicas(self._allocation, start, **settings)


@contextlib.contextmanager
def connect(address: str, count: int | None, keywords: Mapping[str, Any]) -> Iterator[RayWorkers]:
    """`address` is a head's `HOST:PORT`, `auto` for the one here, or `local` for a new one."""
    if importlib.util.find_spec("ray") is None:
        raise InferloomError(f"--ray needs Ray. {install_hint('ray')}")
    if address not in (LOCAL, "auto"):
        _check_reachable(address)
    # Ray Data sets off a false alarm in Ray's core on every run.
    os.environ.setdefault("RAY_BACKEND_LOG_LEVEL", "fatal")
    with _stdout.results_only(), contextlib.ExitStack() as stack:
        if address == LOCAL:
            _allow_for_a_busy_machine()
            _loopback.keep_to_this_machine()
        import ray

        stack.callback(ray.shutdown)
        with explained():
            _start(address, count, keywords.get("threads"))
            nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
            free = ray.available_resources()
        allocation = allocate(nodes, count, keywords)
        check_room(nodes, free, allocation, may_grow=address != LOCAL)
        yield RayWorkers(allocation)


def _start(address: str, count: int | None, threads: int | None) -> None:
    import ray

    quiet: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.ERROR}
    if address != LOCAL:
        ray.init(address, **quiet)
        return
    with _loopback.without_usage_reporter():
        ray.init(
            LOCAL,
            num_cpus=count * threads if count and threads else None,
            object_store_memory=_LOCAL_STORE_BYTES,
            include_dashboard=False,
            **quiet,
        )


def _allow_for_a_busy_machine() -> None:
    # At Ray's own niceness of 15, any other work on the machine would starve the workers.
    os.environ.setdefault("RAY_worker_niceness", "0")
    # Serve kills a proxy that is not ready after three such waits, which are 5 s by default.
    os.environ.setdefault("RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S", "20")


def _check_reachable(address: str) -> None:
    """Fail at once where nothing listens. Ray itself would retry for minutes."""
    try:
        parts = urlsplit(f"//{address}")
        if not (parts.hostname and parts.port) or parts.path:
            raise ValueError
    except ValueError:
        raise InvalidInput(f"--ray takes HOST:PORT, auto or local, not {address!r}.") from None
    try:
        socket.create_connection((parts.hostname, parts.port), _CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        raise InferloomError(
            f"No Ray cluster answers at {address}: {error}. Start one with `ray start --head`, "
            "or use --ray local."
        ) from None

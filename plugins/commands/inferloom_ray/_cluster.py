"""Joins a cluster or starts one on this machine."""

import contextlib
import importlib.util
import logging
import os
import socket
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import urlsplit

import attrs

from inferloom import InferloomError
from inferloom.errors import InvalidInput, install_hint
from inferloom_ray import _loopback, _stdout
from inferloom_ray._crossing import explained
from inferloom_ray._workers import Workers, check_room, share_out

LOCAL = "local"

_CONNECT_SECONDS = 5
_LOCAL_STORE_BYTES = 512 << 20


@attrs.frozen(kw_only=True)
class Cluster:
    address: str
    """`HOST:PORT` of a head node, `auto` for the one that runs here, or `local` for a new one."""

    workers: int | None = None

    @contextlib.contextmanager
    def connect(self, keywords: Mapping[str, Any]) -> Iterator[Workers]:
        """`keywords` are those of `inferloom.load`, which say what a worker needs."""
        if importlib.util.find_spec("ray") is None:
            raise InferloomError(f"--ray needs Ray. {install_hint('ray')}")
        if self.address == LOCAL:
            _loopback.keep_to_this_machine()
            _allow_for_a_busy_machine()
        elif self.address != "auto":
            _check_reachable(self.address)
        # Ray Data sets off a false alarm in Ray's core on every run.
        os.environ.setdefault("RAY_BACKEND_LOG_LEVEL", "fatal")
        with _stdout.results_only(), contextlib.ExitStack() as stack:
            import ray

            stack.callback(ray.shutdown)
            with explained():
                self._start(keywords)
                nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
                free = ray.available_resources()
            workers = share_out(nodes, self.workers, keywords)
            check_room(nodes, free, workers, may_grow=self.address != LOCAL)
            yield workers

    def _start(self, keywords: Mapping[str, Any]) -> None:
        import ray

        quiet: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.ERROR}
        if self.address != LOCAL:
            ray.init(self.address, **quiet)
            return
        threads = keywords.get("threads")
        with _loopback.without_usage_reporter():
            ray.init(
                LOCAL,
                num_cpus=self.workers * threads if self.workers and threads else None,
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
    """Ray itself would keep trying for minutes."""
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

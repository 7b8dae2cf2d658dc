"""Joins a cluster or starts one on this machine, and shares it out among workers."""

import contextlib
import importlib.util
import logging
import math
import os
import socket
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

import attrs

from inferloom import InferloomError
from inferloom.errors import InvalidInput, install_hint
from inferloom_ray import _loopback, _stdout

LOCAL = "local"

_CONNECT_SECONDS = 5
_LOCAL_STORE_BYTES = 512 << 20

Outcome = TypeVar("Outcome")

_log = logging.getLogger("inferloom.ray")


@attrs.frozen(kw_only=True)
class Workers:
    """How many copies of a model run, and what each gets."""

    count: int
    threads: int
    gpus: int

    @property
    def resources(self) -> dict[str, Any]:
        return {"num_cpus": self.threads, "num_gpus": self.gpus}

    def call(self, function: Callable[[], Outcome]) -> Outcome:
        """Run a function once, on a worker's resources."""
        import ray

        task: Any = ray.remote(**self.resources)(caught)
        with explained():
            outcome: Outcome | InferloomError = ray.get(task.remote(function))
        if isinstance(outcome, InferloomError):
            raise outcome
        return outcome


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
            workers = share_out(nodes, self.workers, keywords)
            _check_room(nodes, workers, may_grow=self.address != LOCAL)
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


def share_out(
    nodes: Sequence[Mapping[str, float]], count: int | None, keywords: Mapping[str, Any]
) -> Workers:
    """Unless told otherwise, a worker for each GPU, or for each node with all of its cores."""
    on_gpu = keywords.get("backend") == "cuda" or keywords.get("device", "").startswith("cuda")
    usable = [node for node in nodes if node.get("CPU") and (node.get("GPU") or not on_gpu)]
    cores = [int(node["CPU"]) for node in usable] or [1]
    threads = keywords.get("threads")
    if count is None and on_gpu:
        count = max(1, sum(int(node["GPU"]) for node in usable))
    elif count is None:
        count = len(cores) if threads is None else max(1, sum(each // threads for each in cores))
    threads = threads or max(1, min(cores) // math.ceil(count / len(cores)))
    return Workers(count=count, threads=threads, gpus=int(on_gpu))


def _check_room(nodes: Sequence[Mapping[str, float]], workers: Workers, *, may_grow: bool) -> None:
    room = sum(
        int(min(node.get("CPU", 0) // workers.threads, node.get("GPU", 0) if workers.gpus else 1e9))
        for node in nodes
    )
    if room < workers.count:
        needs = f"{workers.threads} CPUs" + " and a GPU" * workers.gpus
        shortage = f"The cluster has room for {room} of {workers.count} workers with {needs} each."
        if not may_grow:
            raise InvalidInput(f"{shortage} Change --workers, -t or --backend.")
        _log.warning("%s Waiting for it to grow.", shortage)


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


def caught(function: Callable[[], Outcome]) -> Outcome | InferloomError:
    """An expected failure travels as a value, as Ray would wrap it in a traceback."""
    try:
        return function()
    except InferloomError as error:
        return error


@contextlib.contextmanager
def explained(*others: type[Exception]) -> Iterator[None]:
    from ray.exceptions import RayError

    failures: tuple[type[Exception], ...] = (RayError, ConnectionError, *others)
    try:
        yield
    except failures as error:
        raise InferloomError(f"Ray failed: {str(error).strip()}") from error


def portable_source(source: str) -> str:
    """Workers have their own working folder."""
    return str(Path(source).absolute()) if Path(source).exists() else source


def portable_plugins(plugins: Iterable[object]) -> list[object]:
    """A plugin that came from a file is loaded from it again, as no worker could import it."""
    return [getattr(plugin, "__file__", plugin) for plugin in plugins]

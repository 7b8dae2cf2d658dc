"""The same routes on a cluster's replicas, such as Ray Serve's."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from inferloom.registry import Registry, discover
from inferloom_command_kit import ClusterOptions, ModelOptions, portable_plugins
from inferloom_server import _listening, _models, _running
from inferloom_server._app import create_app
from inferloom_server._service import Service
from inferloom_server._settings import Settings


def run(
    cluster: ClusterOptions,
    models: dict[str, ModelOptions],
    settings: Settings,
    registry: Registry,
    *,
    host: str,
    port: int,
    drain_timeout: float,
) -> None:
    if cluster.address == "local" or port == 0:
        with _listening.bind(host, port) as probe:
            host, port = probe.getsockname()[:2]
    settings = _running.for_host(settings, host)
    with cluster.connect(next(iter(models.values())).keywords) as workers:
        remote = {name: options.on_workers(workers) for name, options in models.items()}
        recipe = (remote, settings, portable_plugins(registry.extras))
        # Load once first: the cluster would restart a replica that cannot load, again and again.
        names = workers.call(functools.partial(_try_loading, *recipe))
        with (
            workers.serve(
                functools.partial(_start, *recipe),
                host=host,
                port=port,
                max_requests=settings.max_requests,
                drain_seconds=drain_timeout,
            ),
            _running.until_stopped(),
        ):
            _running.announce(names, host, port)


def _try_loading(
    models: dict[str, ModelOptions], settings: Settings, plugins: list[object]
) -> list[str]:
    """Return the names that the models are served under."""
    with contextlib.ExitStack() as owner:
        return [each.name for each in _models.load_all(models, settings, discover(plugins), owner)]


def _start(
    models: dict[str, ModelOptions], settings: Settings, plugins: list[object]
) -> tuple[Any, Callable[[], None]]:
    service = Service(settings)
    # Nothing closes these models: they end with the replica's process.
    service.open(_models.load_all(models, settings, discover(plugins), contextlib.ExitStack()))
    return create_app(service), service.check_health

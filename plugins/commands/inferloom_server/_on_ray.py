"""The same routes on replicas behind Ray Serve."""

import contextlib
import functools

import inferloom_ray
from inferloom.registry import Registry, discover
from inferloom_commands import ModelOptions
from inferloom_server import _listening, _models, _running
from inferloom_server._app import create_app
from inferloom_server._service import Service
from inferloom_server._settings import Settings


def run(
    cluster: inferloom_ray.Cluster,
    models: dict[str, ModelOptions],
    settings: Settings,
    registry: Registry,
    *,
    host: str,
    port: int,
    drain_timeout: float,
) -> None:
    if cluster.address == inferloom_ray.LOCAL or port == 0:
        with _listening.bind(host, port) as probe:
            host, port = probe.getsockname()[:2]
    settings = _running.for_host(settings, host)
    with cluster.connect(next(iter(models.values())).keywords) as workers:
        portable = {
            name: ModelOptions(
                source=inferloom_ray.portable_source(options.source),
                keywords={**options.keywords, "threads": workers.threads},
            )
            for name, options in models.items()
        }
        recipe = (portable, settings, inferloom_ray.portable_plugins(registry.extras))
        # Serve would meet a model that cannot load by trying again, and again.
        workers.call(functools.partial(_try_loading, *recipe))
        with (
            inferloom_ray.replicas(
                workers,
                functools.partial(_start, *recipe),
                host=host,
                port=port,
                max_requests=settings.max_requests,
                drain_seconds=drain_timeout,
            ),
            _running.until_stopped(),
        ):
            _running.announce(models, host, port)


def _try_loading(
    models: dict[str, ModelOptions], settings: Settings, plugins: list[object]
) -> None:
    with contextlib.ExitStack() as owner:
        _models.load_all(models, settings, discover(plugins), owner)


def _start(
    models: dict[str, ModelOptions], settings: Settings, plugins: list[object]
) -> inferloom_ray.Application:
    service = Service(settings)
    # Nothing closes these models: they end with the replica's process.
    service.open(_models.load_all(models, settings, discover(plugins), contextlib.ExitStack()))
    return inferloom_ray.Application(asgi=create_app(service), check_health=service.check_health)

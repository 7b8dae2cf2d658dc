"""Copies of a web application behind Ray Serve, which balances them and replaces the dead."""

import contextlib
import logging
import secrets
from collections.abc import Callable, Iterator
from typing import Any

import attrs

from inferloom.errors import InvalidInput
from inferloom_ray import _loopback
from inferloom_ray._crossing import explained
from inferloom_ray._workers import Workers

# Serve's own 10 s is that long without a replica that has died.
_HEALTH_CHECK_SECONDS = 2


@attrs.frozen(kw_only=True)
class Application:
    asgi: Any

    check_health: Callable[[], None]
    """Raises if the replica should be replaced."""


@contextlib.contextmanager
def replicas(
    workers: Workers,
    start: Callable[[], Application],
    *,
    host: str,
    port: int,
    max_requests: int,
    drain_seconds: float,
) -> Iterator[None]:
    """Serve what `start` makes on each worker. Leaving the block drains them."""
    from ray import serve
    from ray.serve.exceptions import RayServeException

    class Replica:
        def __init__(self) -> None:
            _loopback.keep_replica_on_loopback()
            self._application = start()

        def __serve_build_asgi_app__(self) -> Any:
            return self._application.asgi

        def check_health(self) -> None:
            self._application.check_health()

    logs = {"log_level": logging.WARNING, "enable_access_log": False}
    deployment = serve.deployment(
        num_replicas=workers.count,
        ray_actor_options=workers.resources,
        # Above the application's own limit, so that it is the one to refuse, in its own words.
        max_ongoing_requests=2 * max_requests,
        max_queued_requests=max_requests,
        graceful_shutdown_timeout_s=drain_seconds,
        health_check_period_s=_HEALTH_CHECK_SECONDS,
        logging_config=logs,
    )(serve.ingress()(Replica))
    # A name of its own, because Serve would replace another application of the same name.
    name = f"inferloom-{secrets.token_hex(4)}"
    logging.getLogger("ray.serve").setLevel(logging.WARNING)
    with explained(RayServeException, RuntimeError):
        serve.start(http_options={"host": host, "port": port}, logging_config=logs)
        _check_address(host, port)
    try:
        with explained(RayServeException, RuntimeError):
            serve.run(deployment.bind(), name=name)
        yield
    finally:
        serve.delete(name)
        if not serve.status().applications:
            serve.shutdown()  # type: ignore[no-untyped-call]


def _check_address(host: str, port: int) -> None:
    """A Serve that runs already keeps its own, which may be open to more than was asked for."""
    from ray.serve.context import _get_global_client

    client: Any = _get_global_client()
    found = client.http_config
    if (found.host, found.port) != (host, port):
        raise InvalidInput(
            f"Ray Serve already runs on this cluster, with --host {found.host} --port "
            f"{found.port}. Give those, or end it with `serve shutdown`."
        )

"""Copies of a web application behind Ray Serve, which balances them and replaces the dead."""

import contextlib
import logging
import secrets
from collections.abc import Callable, Iterator
from typing import Any

from inferloom.errors import InvalidInput
from inferloom_ray import _loopback
from inferloom_ray._allocation import Allocation
from inferloom_ray._failures import explained

# At Serve's default of 10 s, a dead replica would go unnoticed for that long.
_HEALTH_CHECK_SECONDS = 2


@contextlib.contextmanager
def replicas(
    allocation: Allocation,
    start: Callable[[], tuple[Any, Callable[[], None]]],
    *,
    host: str,
    port: int,
    max_requests: int,
    drain_seconds: float,
) -> Iterator[None]:
    """Serve what `start` makes on each worker. Leaving the block drains them."""
    from ray import serve
    from ray.serve.exceptions import RayServeException

    _loopback.keep_replicas_on_loopback()  # fails here, before any replica has opened a port

    class Replica:
        def __init__(self) -> None:
            _loopback.keep_replicas_on_loopback()
            self._application, self._check_health = start()

        def __serve_build_asgi_app__(self) -> Any:
            return self._application

        def check_health(self) -> None:
            self._check_health()

    logs = {"log_level": logging.WARNING, "enable_access_log": False}
    deployment = serve.deployment(
        num_replicas=allocation.count,
        ray_actor_options=allocation.resources,
        # Above the application's limit, so that the application refuses first, in its own format.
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
    """A Serve that is already running keeps its address, which may be more exposed than ours."""
    from ray.serve.context import _get_global_client

    client: Any = _get_global_client()
    found = client.http_config
    if (found.host, found.port) != (host, port):
        raise InvalidInput(
            f"Ray Serve already runs on this cluster, with --host {found.host} --port "
            f"{found.port}. Give those, or end it with `serve shutdown`."
        )

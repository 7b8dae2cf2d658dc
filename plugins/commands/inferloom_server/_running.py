"""A server's life: listen, load, serve until a signal comes, and drain."""

import contextlib
import logging
import signal
import time
from collections.abc import Iterable, Iterator

import attrs

from inferloom.registry import Registry
from inferloom_command_kit import ModelOptions, note
from inferloom_server import _listening, _models, _process
from inferloom_server._app import create_app
from inferloom_server._guard import is_local
from inferloom_server._service import Service
from inferloom_server._settings import Settings

_POLL_SECONDS = 0.05

_log = logging.getLogger("inferloom.server")


def run(
    models: dict[str, ModelOptions],
    settings: Settings,
    registry: Registry,
    *,
    host: str,
    port: int,
    drain_timeout: float,
) -> None:
    with _listening.bind(host, port) as listener:
        host, port = listener.getsockname()[:2]
        service = Service(for_host(settings, host))
        # The models close first, so that a request that outlasts the drain is told why it ends.
        with (
            _process.tuned_for_serving(),
            _listening.serving(create_app(service), listener, settings.timeout),
            contextlib.ExitStack() as owner,
        ):
            served = _models.load_all(models, settings, registry, owner)
            with until_stopped():
                service.open(served)
                announce((each.name for each in served), host, port)
            service.draining = True
            with contextlib.suppress(KeyboardInterrupt), _terminate_as_interrupt():
                _drain(service, drain_timeout)


def for_host(settings: Settings, host: str) -> Settings:
    loopback = is_local(host)
    if not (loopback or settings.api_keys):
        _log.warning("Anyone who reaches this machine can use the server. Consider --api-key.")
    return attrs.evolve(settings, loopback=loopback)


def announce(names: Iterable[str], host: str, port: int) -> None:
    note(f"Serving {', '.join(names)} at {_listening.url_of(host, port)}")


@contextlib.contextmanager
def until_stopped() -> Iterator[None]:
    """Run the block, then wait for SIGTERM or Ctrl-C."""
    with contextlib.suppress(KeyboardInterrupt), _terminate_as_interrupt():
        yield
        # In short sleeps: another thread may get the signal, which would not wake this one.
        while True:
            time.sleep(10 * _POLL_SECONDS)
            _process.return_free_memory()


@contextlib.contextmanager
def _terminate_as_interrupt() -> Iterator[None]:
    earlier = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, earlier)


def _drain(service: Service, seconds: float) -> None:
    if count := service.in_progress:
        note(f"Finishing {count} request{'s' * (count > 1)}; a second signal stops at once.")
    deadline = time.monotonic() + seconds
    while service.in_progress and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)

"""Keeps a local cluster on the loopback interface, or refuses to start it.

Ray has no supported way to do this, so each function here relies on Ray's internals.
"""

import contextlib
import importlib
import ipaddress
import operator
import os
import secrets
from collections.abc import Iterator
from typing import Any

from inferloom import InferloomError
from inferloom.errors import install_hint

# The release whose internals were checked. The `ray` extra in pyproject.toml names the same.
CHECKED_RELEASE = "2.61"

# Despite its name, 0 keeps Ray on loopback on any system.
_LOOPBACK_SETTING = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"


def keep_to_this_machine() -> None:
    """Import Ray so that it stays on loopback, and raise unless it will. Nothing is started."""
    # Ray reads these when it is imported.
    os.environ[_LOOPBACK_SETTING] = "0"
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    # Without a token, Ray would leave one of its own in the user's home.
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    import ray

    if ray.__version__.split(".")[:2] != CHECKED_RELEASE.split("."):
        raise _refusal(
            f"that is checked for Ray {CHECKED_RELEASE}, and this is {ray.__version__}. "
            + install_hint("ray")
        )
    # This check comes first: with the setting off, asking for the address probes the network.
    if _internal("ray._private.ray_constants", "ENABLE_RAY_CLUSTER"):
        raise _refusal(
            "Ray was imported before it could be configured, perhaps by a plugin. "
            f"Set {_LOOPBACK_SETTING}=0 in the environment."
        )
    address = _internal("ray._private.services", "get_node_ip_address")()
    if not ipaddress.ip_address(address).is_loopback:
        raise _refusal(f"Ray would listen on {address}.")
    _internal("ray._private.node", "Node.start_api_server")


@contextlib.contextmanager
def without_usage_reporter() -> Iterator[None]:
    """Keep Ray from starting its dashboard's process, for which it has no setting.

    Even with the dashboard and usage reports off, that process queries the cloud providers'
    metadata addresses.
    """
    from unittest import mock

    with mock.patch("ray._private.node.Node.start_api_server"):
        yield


def keep_replicas_on_loopback() -> None:
    """Patch Ray Serve, whose replicas open a port on every interface even in a local cluster.

    The patch acts in a replica's process. Anywhere else, this only checks that it can be applied.
    """
    if os.environ.get(_LOOPBACK_SETTING) != "0":
        return
    module, name = "ray.serve._private.replica", "add_port_to_grpc_server"
    add_port = _internal(module, name)

    def add_loopback_port(server: object, address: str) -> Any:
        return add_port(server, f"127.0.0.1:{address.rpartition(':')[2]}")

    setattr(importlib.import_module(module), name, add_loopback_port)


def _internal(module: str, path: str) -> Any:
    try:
        return operator.attrgetter(path)(importlib.import_module(module))
    except (AttributeError, ImportError) as error:
        raise _refusal(f"this Ray lacks {module}.{path} ({error}). {install_hint('ray')}") from None


def _refusal(reason: str) -> InferloomError:
    return InferloomError(f"--ray local does not start unless it can keep to loopback: {reason}")

"""Keeps a local cluster to this machine."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from typing import Any

# Whatever its name says, 0 keeps Ray on loopback on any system.
_LOOPBACK_SETTING = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"


def keep_to_this_machine() -> None:
    """Ray reads these when it is imported."""
    os.environ[_LOOPBACK_SETTING] = "0"
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    # Or else Ray would leave a token of its own in the user's home.
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))


@contextlib.contextmanager
def without_usage_reporter() -> Iterator[None]:
    """With the dashboard off, Ray still starts its process, and only to report usage.

    With that off too, it still asks the cloud providers' metadata addresses where it runs. There
    is no setting for this.
    """
    from unittest import mock

    with mock.patch("ray._private.node.Node.start_api_server"):
        yield


def keep_replica_on_loopback() -> None:
    """A replica opens a port of Serve's own on every interface, even in a cluster on loopback."""
    if os.environ.get(_LOOPBACK_SETTING) != "0":
        return
    from ray.serve._private import replica

    internals: Any = replica
    add_port = internals.add_port_to_grpc_server
    internals.add_port_to_grpc_server = lambda server, address: add_port(
        server, address.replace("[::]", "127.0.0.1")
    )

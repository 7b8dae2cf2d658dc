"""`--ray local` refuses to start unless it can keep to loopback. A stand-in takes Ray's place."""

import os
import sys
import tomllib
from types import SimpleNamespace
from unittest import mock

import pytest

from inferloom import InferloomError
from inferloom_ray import _loopback
from inferloom_ray._cluster import connect
from support.assets import ROOT


class Started(Exception):
    pass


@pytest.fixture
def ray(monkeypatch):
    constants = SimpleNamespace(ENABLE_RAY_CLUSTER=False)
    services = SimpleNamespace(get_node_ip_address=mock.Mock(return_value="127.0.0.1"))
    node = SimpleNamespace(Node=SimpleNamespace(start_api_server=None))
    replica = SimpleNamespace(add_port_to_grpc_server=lambda server, address: address)
    ray = SimpleNamespace(
        __version__=f"{_loopback.CHECKED_RELEASE}.3",
        __spec__=object(),
        init=mock.Mock(side_effect=Started),
        shutdown=lambda: None,
        _private=SimpleNamespace(ray_constants=constants, services=services, node=node),
        replica=replica,
    )
    modules = {
        "ray": ray,
        "ray.exceptions": SimpleNamespace(RayError=OSError),
        "ray._private": ray._private,
        "ray.serve._private.replica": replica,
        **{f"ray._private.{name}": module for name, module in vars(ray._private).items()},
    }
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    with mock.patch.dict(os.environ):
        yield ray


def start():
    with connect("local", 1, {}):
        pass


def refusal(ray):
    with pytest.raises(InferloomError, match="keep to loopback") as caught:
        start()
    ray.init.assert_not_called()
    return str(caught.value)


def test_a_sound_ray_is_started(ray):
    with pytest.raises(Started):
        start()


def test_a_release_that_was_not_checked_is_refused(ray):
    ray.__version__ = f"{_loopback.CHECKED_RELEASE}0.0"
    assert f"this is {ray.__version__}" in refusal(ray)


def test_a_ray_that_was_imported_too_early_is_refused_before_it_probes_the_network(ray):
    ray._private.ray_constants.ENABLE_RAY_CLUSTER = True
    assert "imported before" in refusal(ray)
    ray._private.services.get_node_ip_address.assert_not_called()


def test_another_address_is_refused(ray):
    ray._private.services.get_node_ip_address.return_value = "192.0.2.1"
    assert "would listen on 192.0.2.1" in refusal(ray)


def test_a_usage_reporter_that_cannot_be_stopped_is_refused(ray):
    del ray._private.node.Node.start_api_server
    assert "start_api_server" in refusal(ray)


def test_a_replicas_port_is_on_loopback_or_refused(ray):
    _loopback.keep_to_this_machine()
    _loopback.keep_replicas_on_loopback()
    assert ray.replica.add_port_to_grpc_server(None, "[::]:0") == "127.0.0.1:0"

    del ray.replica.add_port_to_grpc_server
    with pytest.raises(InferloomError, match="keep to loopback"):
        _loopback.keep_replicas_on_loopback()


def test_the_extra_installs_the_release_that_was_checked():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    major, minor = map(int, _loopback.CHECKED_RELEASE.split("."))
    wanted = f"ray[data,serve]>={major}.{minor},<{major}.{minor + 1}"
    assert project["optional-dependencies"]["ray"] == [wanted]

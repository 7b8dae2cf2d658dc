"""A cluster without Ray, for tests of what commands send to their workers."""

import contextlib
import pickle

import inferloom
from inferloom.cluster import Cluster
from inferloom.registry import discover


class PicklingCluster:
    """A cluster plugin that runs everything here, after a round trip through pickle."""

    threads = 1

    def __init__(self):
        self.connections, self.blocks = [], []

    @inferloom.hookimpl
    def inferloom_clusters(self):
        return [Cluster(name="mock", help="A cluster.", connect=self.connect)]

    def connect(self, address, count, keywords):
        self.connections.append((address, count))
        return contextlib.nullcontext(self)

    def call(self, function):
        return copied(copied(function)())

    def each(self, start, function, inputs, block_size):
        with copied(start)() as model:
            for one in inputs:
                self.blocks.append(one)
                yield from copied(list(copied(function)(model, copied([one]))))


def copied(value):
    return pickle.loads(pickle.dumps(value))


def install(monkeypatch):
    """Installed, as it were: `extras` would be sent to the workers."""
    plugin = PicklingCluster()
    registry = discover([plugin])
    registry.extras = ()
    monkeypatch.setattr("inferloom._cli.discover", lambda plugins: registry)
    return plugin

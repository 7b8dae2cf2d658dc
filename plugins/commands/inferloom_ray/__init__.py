"""Runs models on a Ray cluster, for the commands' `--ray`. Ray is imported when it is used."""

from inferloom_ray._cluster import LOCAL, Cluster, Workers, portable_plugins, portable_source
from inferloom_ray._data import RemoteModel
from inferloom_ray._replicas import Application, replicas

__all__ = [
    "LOCAL",
    "Application",
    "Cluster",
    "RemoteModel",
    "Workers",
    "portable_plugins",
    "portable_source",
    "replicas",
]

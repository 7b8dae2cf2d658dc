"""Runs models on a Ray cluster, for the commands' `--ray`. Ray is imported when it is used."""

from inferloom_ray._cluster import LOCAL, Cluster
from inferloom_ray._crossing import portable_plugins, portable_source
from inferloom_ray._data import RemoteModel
from inferloom_ray._replicas import Application, replicas
from inferloom_ray._workers import Workers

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

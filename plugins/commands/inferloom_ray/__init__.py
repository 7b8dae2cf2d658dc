"""Gives the commands `--ray`. Ray itself is imported only when that flag is used."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import inferloom
from inferloom.cluster import Cluster, Workers


@inferloom.hookimpl
def inferloom_clusters() -> list[Cluster]:
    help = "Run on a Ray cluster: HOST:PORT, auto, or local to start one here."
    return [Cluster(name="ray", help=help, connect=_connect)]


def _connect(
    address: str, count: int | None, keywords: Mapping[str, Any]
) -> AbstractContextManager[Workers]:
    from inferloom_ray._cluster import connect

    return connect(address, count, keywords)

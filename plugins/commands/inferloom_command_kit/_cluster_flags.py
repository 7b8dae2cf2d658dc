"""The flags that move a command's work to a cluster: one for each that a plugin registers."""

import contextlib
import functools
from collections.abc import Mapping
from typing import Any

import attrs
import click

from inferloom.cluster import Cluster, Workers
from inferloom.registry import Registry
from inferloom_command_kit._flags import Decorator, bundle, section_option

_option = section_option("Model")


@attrs.frozen(kw_only=True)
class ClusterOptions:
    """The cluster that the command line chose."""

    kind: Cluster
    address: str
    workers: int | None = None

    def connect(self, keywords: Mapping[str, Any]) -> contextlib.AbstractContextManager[Workers]:
        """`keywords` are those of `inferloom.load`, which say what each worker needs."""
        return self.kind.connect(self.address, self.workers, keywords)


def cluster_flags(registry: Registry) -> Decorator:
    """Add `--ray` and `--workers`. The command gets `cluster`, which is None without them."""
    kinds = {f"cluster_{place}": kind for place, kind in enumerate(registry.clusters.values())}
    addresses = (
        _option(f"--{kind.name}", key, metavar="ADDRESS", help=kind.help)
        for key, kind in kinds.items()
    )
    workers = _option(
        "--workers",
        type=click.IntRange(1, 100_000),
        metavar="N",
        help="How many copies of the model run there.  [default: one for each node or GPU]",
    )
    return bundle("cluster", functools.partial(_chosen, kinds), *addresses, workers)


def _chosen(
    kinds: Mapping[str, Cluster], workers: int | None, **addresses: str | None
) -> ClusterOptions | None:
    chosen = [
        ClusterOptions(kind=kinds[key], address=address, workers=workers)
        for key, address in addresses.items()
        if address is not None
    ]
    flags = " or ".join(f"--{kind.name}" for kind in kinds.values())
    if len(chosen) > 1:
        raise click.UsageError(f"Give only one of {flags}.")
    if not chosen and workers is not None:
        raise click.UsageError(f"--workers needs {flags or 'a plugin for a cluster'}.")
    return chosen[0] if chosen else None

"""Divides a cluster's CPUs and GPUs among copies of a model."""

import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import attrs

from inferloom.errors import InvalidInput

Resources: TypeAlias = Mapping[str, float]

_log = logging.getLogger("inferloom.ray")


@attrs.frozen(kw_only=True)
class Allocation:
    """How many copies of a model run, and what each gets."""

    count: int
    threads: int
    gpus: int

    @property
    def resources(self) -> dict[str, Any]:
        return {"num_cpus": self.threads, "num_gpus": self.gpus}


def allocate(
    nodes: Sequence[Resources], count: int | None, keywords: Mapping[str, Any]
) -> Allocation:
    """Unless told otherwise, a worker for each GPU, or for each node with all of its cores."""
    on_gpu = keywords.get("backend") == "cuda" or keywords.get("device", "").startswith("cuda")
    usable = [node for node in nodes if node.get("CPU") and (node.get("GPU") or not on_gpu)]
    cores = [int(node["CPU"]) for node in usable] or [1]
    threads = keywords.get("threads")
    if count is None and on_gpu:
        count = max(1, sum(int(node["GPU"]) for node in usable))
    elif count is None:
        count = len(cores) if threads is None else max(1, sum(each // threads for each in cores))
    threads = threads or max(1, min(cores) // math.ceil(count / len(cores)))
    return Allocation(count=count, threads=threads, gpus=int(on_gpu))


def check_room(
    nodes: Sequence[Resources], free: Resources, workers: Allocation, *, may_grow: bool
) -> None:
    room = sum(_room(node, workers) for node in nodes)
    if room < workers.count:
        needs = f"{workers.threads} CPUs and a GPU" if workers.gpus else f"{workers.threads} CPUs"
        shortage = f"The cluster has room for {room} of {workers.count} workers with {needs} each."
        if not may_grow:
            raise InvalidInput(f"{shortage} Change --workers, -t or --backend.")
        _log.warning("%s Waiting for it to grow.", shortage)
    elif may_grow and _room(free, workers) < workers.count:
        _log.warning("Other jobs hold part of the cluster, so workers may have to wait for them.")


def _room(resources: Resources, workers: Allocation) -> int:
    by_cpus = int(resources.get("CPU", 0) // workers.threads)
    return min(by_cpus, int(resources.get("GPU", 0))) if workers.gpus else by_cpus

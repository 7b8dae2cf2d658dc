"""How much memory this process can still get. Only Linux says; elsewhere swap grows on demand.

Every figure is an upper bound, which counts as free whatever the kernel might reclaim, so that a
model that could run is never refused.
"""

import math
import sys
from pathlib import Path

import attrs

from inferloom_cpu._system_files import cgroups, read

ADDRESS_SPACE = "the limit on address space (ulimit -v)"

_ROOT = Path("/")
_FITTING_SHARE = 0.8  # the rest is for the KV cache, and for what the bounds overestimate


@attrs.frozen(order=True)
class Room:
    size: float
    """In bytes; infinite if no bound is known."""
    bound: str


def private_room(root: Path = _ROOT) -> Room:
    """For memory that no file backs, which may go to swap."""
    swap = _table(root / "proc/meminfo").get("SwapFree", 0)
    return min(*_memory_rooms(root, swap), *_rlimit_rooms(root))


def resident_room(root: Path = _ROOT) -> Room:
    """For the pages of a mapped file, if they are all to stay in memory."""
    return min(_memory_rooms(root, swap=0))


def fits_in_memory(size: int) -> bool:
    """Whether a mapped file is known to have room to stay there."""
    return size <= _FITTING_SHARE * resident_room().size < math.inf


def _memory_rooms(root: Path, swap: float) -> list[Room]:
    info = _table(root / "proc/meminfo")
    held = sum(info.get(name, 0) for name in ("AnonPages", "Shmem", "Hugetlb"))
    free = max(info.get("MemTotal", math.inf) - held, info.get("MemAvailable", 0))
    rooms = [Room(free + swap, "the machine's memory")]
    for folder, is_v1 in cgroups(root, "memory"):
        stat = _table(folder / "memory.stat")
        if is_v1:
            limit = min(
                _number(folder / "memory.limit_in_bytes") + swap,
                _number(folder / "memory.memsw.limit_in_bytes"),
            )
            held = stat.get("total_rss", 0) + stat.get("total_shmem", 0)
        else:
            limit = _number(folder / "memory.max") + min(swap, _number(folder / "memory.swap.max"))
            held = stat.get("anon", 0) + stat.get("shmem", 0)
        rooms.append(Room(max(0, limit - held), "the cgroup's memory limit"))
    return rooms


def _rlimit_rooms(root: Path) -> list[Room]:
    rooms = [Room(math.inf, "nothing")]
    if sys.platform == "linux":
        import resource

        status = _table(root / "proc/self/status")
        for kind, used, bound in (
            (resource.RLIMIT_AS, "VmSize", ADDRESS_SPACE),
            (resource.RLIMIT_DATA, "VmData", "the limit on data (ulimit -d)"),
        ):
            if (limit := resource.getrlimit(kind)[0]) > 0:  # the kernel takes 0 for none, too
                rooms.append(Room(max(0, limit - status.get(used, 0)), bound))
    return rooms


def _table(path: Path) -> dict[str, int]:
    """Lines such as "SwapFree: 12 kB" or "anon 4096", in bytes."""
    table = {}
    for line in read(path).splitlines():
        match line.split():
            case [name, number, *unit] if number.isdigit():
                table[name.rstrip(":")] = int(number) * (1024 if unit == ["kB"] else 1)
    return table


def _number(path: Path) -> float:
    text = read(path)
    return int(text) if text.isdigit() else math.inf

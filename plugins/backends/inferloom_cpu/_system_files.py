"""Reads what Linux says of this process in /proc and /sys."""

from collections.abc import Iterator
from pathlib import Path


def cgroups(root: Path, controller: str) -> Iterator[tuple[Path, bool]]:
    """Each cgroup's folder, from this process's own up to the top, and whether it is version 1."""
    for line in read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            for group in (own, *own.parents):
                yield root / "sys/fs/cgroup" / controllers / group, bool(controllers)


def read(path: Path) -> str:
    """Empty if there is no such file."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""

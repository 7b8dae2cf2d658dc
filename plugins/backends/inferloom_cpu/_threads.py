"""How many threads this process can keep busy.

Not `joblib.cpu_count(only_physical_cores=True)`: under an affinity mask or a quota it counts
logical cores, and with its import it takes 0.16 s, about as long as importing inferloom.
"""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

from inferloom_cpu._system_files import cgroups, read


def default_threads() -> int:
    """One for each physical core that the process may run on, within its cgroup's quota."""
    if sys.platform == "linux":
        return count_for_linux(os.sched_getaffinity(0), Path("/"))
    if sys.platform == "darwin":
        for name in ("hw.perflevel0.physicalcpu", "hw.physicalcpu"):
            with contextlib.suppress(OSError, ValueError):
                command = ["/usr/sbin/sysctl", "-n", name]
                return int(subprocess.run(command, capture_output=True, check=False).stdout)
    return max(1, (os.cpu_count() or 1) // 2)


def count_for_linux(allowed: set[int], root: Path) -> int:
    topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    cores = {read(root / topology.format(cpu)) or cpu for cpu in allowed}
    return max(1, min([len(cores), *_quotas(root)]))


def _quotas(root: Path) -> list[int]:
    """The whole cores that each cgroup allows."""
    quotas = []
    for folder, is_v1 in cgroups(root, "cpu"):
        names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if is_v1 else ["cpu.max"]
        match " ".join(read(folder / name) for name in names).split():
            case [quota, period] if quota.isdigit() and period.isdigit():
                quotas.append(int(quota) // int(period))
    return quotas

"""How many threads can really run at once. More than that only makes them wait for each other."""

import os
from pathlib import Path


def usable_cores(root: Path = Path("/")) -> int:
    """The least of the physical cores that this process may use and its cgroup's quota.

    Only Linux tells these; elsewhere it is the number of logical CPUs.
    """
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    cores = {_read(root / topology.format(cpu)) or cpu for cpu in cpus}
    return max(1, min([len(cores), *_quotas(root)]))


def _quotas(root: Path) -> list[int]:
    """In whole CPUs, from this process's cgroup and those above it, in either version of cgroups."""
    quotas = []
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        group = Path(path.lstrip("/"))
        for name in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / controllers / name
            limit = " ".join(
                _read(folder / file) for file in ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
            )
            match limit.split():
                case [quota, period] if quota.isdigit():
                    quotas.append(int(quota) // int(period))
    return quotas


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8").strip()
    except OSError:
        return ""

"""How much of the machine this process can really use. In a container, that is less than it seems."""

import os
from collections.abc import Iterator
from pathlib import Path


def usable_cores(root: Path = Path("/")) -> int:
    """The least of the physical cores that this process may use and its cgroup's quota.

    More threads only wait for each other. Only Linux tells these; elsewhere it is the number of logical CPUs.
    """
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    cores = {_read(root / topology.format(cpu)) or cpu for cpu in cpus}
    return max(1, min([len(cores), *_quotas(root)]))


def usable_memory(root: Path = Path("/")) -> int:
    """In bytes: the least of the machine's memory and the limits of this process's cgroup."""
    if hasattr(os, "sysconf"):
        total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    else:  # Windows. Elsewhere, importing this would add 10 ms to each start
        import psutil

        total = psutil.virtual_memory().total
    names = "memory.max", "memory.limit_in_bytes"
    limits = [_read(folder / name) for folder in _cgroups(root) for name in names]
    return min([total, *(int(limit) for limit in limits if limit.isdigit())])


def _quotas(root: Path) -> Iterator[int]:
    """In whole CPUs."""
    for folder in _cgroups(root):
        limit = " ".join(_read(folder / x) for x in ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"))
        match limit.split():
            case [quota, period] if quota.isdigit():
                yield int(quota) // int(period)


def _cgroups(root: Path) -> Iterator[Path]:
    """The folders of this process's cgroup and those above it, in either version of cgroups."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        group = Path(path.lstrip("/"))
        for name in (group, *group.parents):
            yield root / "sys/fs/cgroup" / controllers / name


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8").strip()
    except OSError:
        return ""

"""How much of this machine the process may use. In a container that is less than the hardware reports."""

import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil


def default_threads(root: Path = Path("/")) -> int:
    """The physical cores that the affinity mask and the cgroup's quota leave to this process."""
    return max(1, min([_physical_cores(root), *map(math.floor, _cpu_quotas(root))]))


def available_bytes(root: Path = Path("/")) -> int:
    """The memory that can be both mapped and used now."""
    return min(physical_bytes(root), reservable_bytes(root))


def physical_bytes(root: Path = Path("/")) -> int:
    """The memory that can be used now without swapping or passing a cgroup's limit."""
    return max(0, min([psutil.virtual_memory().available, *_memory_headrooms(root)]))


def reservable_bytes(root: Path = Path("/")) -> int:
    """What can still be mapped, touched or not: under `ulimit -v`, `ulimit -d`, or a kernel that never overcommits."""
    return max(0, min(_address_headrooms(root), default=sys.maxsize))


def _physical_cores(root: Path) -> int:
    if not hasattr(os, "sched_getaffinity"):
        return psutil.cpu_count(logical=False) or os.cpu_count() or 1
    topology = root / "sys/devices/system/cpu"
    # Hardware threads of one core list the same siblings.
    return len({_read(topology / f"cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in os.sched_getaffinity(0)})


def _cpu_quotas(root: Path) -> Iterator[float]:
    for group in _cgroups(root, "cpu"):
        quota, _, period = _read(group / "cpu.max").partition(" ")
        quota, period = quota or _read(group / "cpu.cfs_quota_us"), period or _read(group / "cpu.cfs_period_us")
        if quota.isdigit() and period.isdigit():  # no limit reads as "max" or "-1"
            yield int(quota) / int(period)


def _memory_headrooms(root: Path) -> Iterator[int]:
    for group in _cgroups(root, "memory"):
        # Past memory.high a process is not killed, but is slowed almost to a stop.
        limits = (_read(group / f"memory.{name}") for name in ("max", "high", "limit_in_bytes"))
        limit = min((int(text) for text in limits if text.isdigit()), default=None)
        used = _read(group / "memory.current") or _read(group / "memory.usage_in_bytes")
        if limit is not None and used.isdigit():
            counters = dict(line.split() for line in _read(group / "memory.stat").splitlines())
            # Usage includes cached file pages, which the kernel drops before it enforces the limit.
            cached = (counters.get(f"total_{name}", counters.get(name, 0)) for name in ("active_file", "inactive_file"))
            yield limit - int(used) + sum(map(int, cached))


def _address_headrooms(root: Path) -> Iterator[int]:
    if sys.platform != "linux":
        return
    process = psutil.Process()
    for resource, usage in ((psutil.RLIMIT_AS, "vms"), (psutil.RLIMIT_DATA, "data")):
        if (limit := process.rlimit(resource)[0]) != psutil.RLIM_INFINITY:
            yield limit - getattr(process.memory_info(), usage)
    if _read(root / "proc/sys/vm/overcommit_memory") == "2":
        kibibytes = dict(line.split()[:2] for line in _read(root / "proc/meminfo").splitlines())
        yield (int(kibibytes["CommitLimit:"]) - int(kibibytes["Committed_AS:"])) * 1024


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """The folders, in either version of the hierarchy, of this process's group and of all that contain it."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount, group = root / "sys/fs/cgroup" / controllers, Path(name.lstrip("/"))
            yield from (mount / folder for folder in (group, *group.parents))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""

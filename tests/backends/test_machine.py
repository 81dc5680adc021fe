import os
from types import SimpleNamespace

import psutil
import pytest

from ingle.backends import machine

GIB = 2**30


@pytest.fixture
def system(tmp_path, monkeypatch):
    """Lays out files under a root folder for a machine of 8 cores with 2 threads each and 64 GiB free."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=64 * GIB))

    def lay_out(files):
        siblings = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
        for name, text in ({siblings.format(cpu): f"{cpu % 8},{cpu % 8 + 8}" for cpu in range(16)} | files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        return tmp_path

    return lay_out


def test_without_limits_the_hardware_counts(system):
    root = system(
        {"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "max 100000", "sys/fs/cgroup/memory.max": "max"}
    )
    assert (machine.default_threads(root), machine.available_bytes(root)) == (8, 64 * GIB)


def test_affinity_counts_cores_and_not_their_threads(system, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 8, 1})
    assert machine.default_threads(system({})) == 2


def test_the_tightest_enclosing_group_counts(system):
    root = system(
        {
            "proc/self/cgroup": "0::/pod/app",
            "sys/fs/cgroup/pod/cpu.max": "350000 100000",
            "sys/fs/cgroup/pod/app/cpu.max": "max 100000",
            "sys/fs/cgroup/pod/memory.max": 8 * GIB,
            "sys/fs/cgroup/pod/memory.current": 5 * GIB,
            "sys/fs/cgroup/pod/memory.stat": f"anon {3 * GIB}\nactive_file {GIB}\ninactive_file {GIB}",
        }
    )
    assert (machine.default_threads(root), machine.available_bytes(root)) == (3, 5 * GIB)


def test_the_first_hierarchy_as_a_container_sees_it(system):
    root = system(
        {
            "proc/self/cgroup": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": 50000,
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": 100000,
            "sys/fs/cgroup/memory/memory.limit_in_bytes": 4 * GIB,
            "sys/fs/cgroup/memory/memory.usage_in_bytes": GIB,
        }
    )
    assert (machine.default_threads(root), machine.available_bytes(root)) == (1, 3 * GIB)


@pytest.mark.parametrize(("high", "maximum"), [(3 * GIB, "max"), (3 * GIB, 8 * GIB), ("max", 3 * GIB)])
def test_the_lower_of_a_group_s_two_limits_counts(system, high, maximum):
    group = {"memory.high": high, "memory.max": maximum, "memory.current": GIB}
    root = system({"proc/self/cgroup": "0::/"} | {f"sys/fs/cgroup/{name}": text for name, text in group.items()})
    assert machine.available_bytes(root) == 2 * GIB


@pytest.mark.skipif(not psutil.LINUX, reason="a setting of Linux")
def test_a_kernel_that_never_overcommits(system):
    meminfo = f"CommitLimit: {3 << 20} kB\nCommitted_AS: {1 << 20} kB"
    assert machine.reservable_bytes(system({"proc/sys/vm/overcommit_memory": 2, "proc/meminfo": meminfo})) == 2 * GIB

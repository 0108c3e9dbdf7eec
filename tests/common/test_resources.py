import os

import pytest

from headway.common.host.resources import available_memory, cpu_quota


def host(root, cgroup, files):
    for name, text in {"proc/self/cgroup": cgroup, **files}.items():
        path = root / (name if name.startswith("proc") else f"sys/fs/cgroup/{name}")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return root


@pytest.mark.parametrize(
    ("cgroup", "files", "cpus"),
    [
        ("0::/", {}, 64),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "250000 100000"}, 2),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/pod/box", {"pod/cpu.max": "300000 100000", "pod/box/cpu.max": "max 100000"}, 3),
        (
            "3:cpu,cpuacct:/gone",
            {"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"},
            4,
        ),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_cpu_quota(tmp_path, monkeypatch, cgroup, files, cpus):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(64)))
    assert cpu_quota(host(tmp_path, cgroup, files)) == cpus


@pytest.mark.parametrize(
    ("cgroup", "files"),
    [
        ("0::/a/b", {"a/memory.max": "9000", "a/memory.stat": "anon 900\nfile 7000\nshmem 100"}),
        (
            "4:memory:/",
            {"memory/memory.limit_in_bytes": "9000", "memory/memory.stat": "total_rss 1000"},
        ),
    ],
)
def test_a_memory_limit_counts_what_is_used_but_not_the_page_cache(tmp_path, cgroup, files):
    assert available_memory(host(tmp_path, cgroup, files)) == 8000

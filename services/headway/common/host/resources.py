"""How much CPU and memory this process may use, with cgroup (v1 and v2) limits respected."""

import math
import os
import resource
from collections.abc import Iterator
from pathlib import Path

import psutil


def cpu_quota(root: Path = Path("/")) -> int:
    """Whole CPUs, at least 1. Rounding a quota up would get the threads throttled."""
    cpus = float(len(os.sched_getaffinity(0)))
    for folder in _cgroups(root, "cpu"):
        words = _words(folder / "cpu.max") or (
            _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        )
        if len(words) == 2 and words[0].isdecimal():
            cpus = min(cpus, int(words[0]) / int(words[1]))
    return max(1, math.floor(cpus))


def available_memory(root: Path = Path("/")) -> int:
    """Bytes that can still be used. Page cache counts as free, since it gives way."""
    available: int = psutil.virtual_memory().available
    for folder in _cgroups(root, "memory"):
        limit = _words(folder / "memory.max") or _words(folder / "memory.limit_in_bytes")
        if limit and limit[0].isdecimal():
            words = _words(folder / "memory.stat")
            stat = dict(zip(words[::2], words[1::2], strict=False))
            used = sum(
                int(stat.get(key, 0)) for key in ("anon", "shmem", "total_rss", "total_shmem")
            )
            available = min(available, int(limit[0]) - used)
    return max(0, available)


def format_bytes(count: float) -> str:
    return f"{count / 1e9:.2f} GB" if count >= 1e8 else f"{count / 1e6:.1f} MB"


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup and its ancestors: the limit of any of them applies."""
    for line in _words(root / "proc/self/cgroup"):
        if line.count(":") < 2:
            continue
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            own = Path(path.lstrip("/"))
            yield from (mount / part for part in (own, *own.parents))


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def raise_file_limit(wanted: int) -> int:
    """Raises the soft limit on open files toward that, as far as is allowed, and returns it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft = max(soft, min(hard, wanted))
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    return soft

"""The host's NUMA nodes, and keeping a worker on one."""

import os
import re
from pathlib import Path

import psutil

from headway.common.errors import HeadwayError

MAX_CPU = 1 << 16


def parse_cpus(text: str) -> set[int]:
    """Reads a list as Linux writes it: "0-3,8". Raises ValueError."""
    cpus: set[int] = set()
    for part in filter(None, text.strip().split(",")):
        ends = re.fullmatch(r"([0-9]+)(?:-([0-9]+))?", part)
        if ends is None or not int(ends[1]) <= int(ends[2] or ends[1]) < MAX_CPU:
            raise ValueError(part)
        cpus.update(range(int(ends[1]), int(ends[2] or ends[1]) + 1))
    return cpus


def nodes(root: Path = Path("/"), allowed: set[int] | None = None) -> list[list[int]]:
    """The CPUs of each node that this process may use. A node that has none is left out."""
    allowed = os.sched_getaffinity(0) if allowed is None else allowed
    lists = root.glob("sys/devices/system/node/node[0-9]*/cpulist")
    found = [sorted(parse_cpus(path.read_text()) & allowed) for path in lists]
    return sorted(filter(None, found)) or [sorted(allowed)]


def place(workers: int, host: list[list[int]]) -> list[list[int] | None]:
    """The CPUs for each of a host's workers: a node for each run of neighbours.

    Unless the workers divide evenly among several nodes, they are not confined: some node would be
    idle, or some rank would hold up its group.
    """
    if len(host) == 1 or workers % len(host):
        return [None] * workers
    return [host[worker * len(host) // workers] for worker in range(workers)]


def confine(cpus: str) -> None:
    """Linux puts a page on the node of the CPU that first writes it, so this precedes loading."""
    try:
        chosen = parse_cpus(cpus)
        for thread in psutil.Process().threads():
            os.sched_setaffinity(thread.id, chosen)
    except (ValueError, OSError):
        raise HeadwayError(
            f"--cpus: {cpus!r} is not a list of usable CPUs, such as 0-3,8"
        ) from None

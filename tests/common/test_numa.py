import os
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from headway.common.host import numa

EVERY_CPU = set(range(256))


def described(root, *cpu_lists):
    for number, cpus in enumerate(cpu_lists):
        node = root / f"sys/devices/system/node/node{number}"
        node.mkdir(parents=True)
        (node / "cpulist").write_text(cpus + "\n")
    return root


@pytest.mark.parametrize(
    ("cpu_lists", "allowed", "expected"),
    [
        (["0-1,4-5", "2-3,6-7"], EVERY_CPU, [[0, 1, 4, 5], [2, 3, 6, 7]]),
        (["0-1", "2-3", ""], EVERY_CPU, [[0, 1], [2, 3]]),
        (["0-3", "4-7"], {1, 2}, [[1, 2]]),
        ([str(cpu) for cpu in range(12)], EVERY_CPU, [[cpu] for cpu in range(12)]),
        ([], {0, 1}, [[0, 1]]),
    ],
    ids=["hyperthreads", "a node of memory alone", "a cpuset", "twelve nodes", "no NUMA in sysfs"],
)
def test_the_nodes_of_a_described_host(tmp_path, cpu_lists, allowed, expected):
    assert numa.nodes(described(tmp_path, *cpu_lists), allowed) == expected


def test_workers_are_confined_only_if_they_divide_evenly_among_several_nodes():
    first, second = host = [[0, 1], [2, 3]]
    assert numa.place(2, host) == [first, second]
    assert numa.place(4, host) == [first, first, second, second]
    assert numa.place(1, host) == [None]
    assert numa.place(3, host) == [None] * 3
    assert numa.place(2, [first]) == [None] * 2


@given(st.text("0123456789,- x", max_size=12))
def test_a_list_is_read_or_refused(text):
    try:
        cpus = numa.parse_cpus(text)
    except ValueError:
        return
    assert numa.parse_cpus(",".join(map(str, cpus))) == cpus


def test_a_worker_keeps_all_its_threads_on_its_cpus(cluster, tiny_model):
    cpu = max(os.sched_getaffinity(0))
    [worker] = cluster.workers(tiny_model, 1, "--cpus", cpu, "--threads", 2)
    front = cluster.router(tiny_model, [cluster.scheduler(worker)]).wait_ready()
    front.client.complete("x", max_tokens=2)
    assert {frozenset(os.sched_getaffinity(t.id)) for t in worker.process.threads()} == {
        frozenset([cpu])
    }


@pytest.mark.processes
@pytest.mark.parametrize("cpus", ["", "3-1", "first", "60000"])
def test_cpus_that_cannot_be_used_are_refused(tiny_model, cpus):
    command = [sys.executable, "-m", "headway", "worker", tiny_model, f"--cpus={cpus}"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode == 1
    assert "is not a list of usable CPUs" in result.stderr

"""The gRPC exchange, shared memory beside it, and faults. test_exact.py runs on shm alone."""

import os
import resource
import signal
import time
from pathlib import Path

import pytest

from headway.common.responses import join_responses
from tests.support.cluster import bits, wait_until
from tests.support.workload import together

HOSTS = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1] / "support/hosts")}
LONG = {"max_tokens": 900, "seed": 1, "logprobs": 1, "ignore_eos": True}


def start(cluster, model, environments, *flags):
    peers = ",".join(cluster.address() for _ in environments)
    workers = [
        cluster.worker(model, rank, peers, *flags, env=HOSTS | environment)
        for rank, environment in enumerate(environments)
    ]
    schedulers = [cluster.scheduler(worker) for worker in workers]
    return workers, cluster.router(model, schedulers).wait_ready(len(workers))


def segments(worker):
    """The names of those that it has mapped."""
    lines = Path(f"/proc/{worker.process.pid}/maps").read_text().splitlines()
    return {line.split()[5] for line in lines if "/memfd:headway-" in line}


@pytest.mark.parametrize(
    "ranks", [2, pytest.param(3, marks=pytest.mark.slow), pytest.param(4, marks=pytest.mark.slow)]
)
def test_grpc_gives_the_bits_of_one_rank(cluster, tiny_model, workload, ranks):
    requests, expected = workload
    workers, front = start(cluster, tiny_model, [{}] * ranks, "--exchange", "grpc")
    assert together([front.client], requests) == expected
    assert not any(map(segments, workers))


@pytest.mark.parametrize(
    ("hosts", "rows"),
    [("ab", 2048), ("aba", 2048), pytest.param("abba", 9, marks=pytest.mark.slow)],
)
def test_ranks_on_several_hosts_give_the_bits_of_one(cluster, tiny_model, workload, hosts, rows):
    requests, expected = workload
    environments = [{"PRETENDED_HOST": host, "SEGMENT_ROWS": str(rows)} for host in hosts]
    workers, front = start(cluster, tiny_model, environments)
    assert together([front.client], requests) == expected
    for rank, worker in enumerate(workers):
        near = [peer for peer, host in enumerate(hosts) if host == hosts[rank] and peer != rank]
        far = [peer for peer, host in enumerate(hosts) if host != hosts[rank]]
        assert (f"shm with ranks {near}" in worker.output) == bool(near)
        assert f"grpc with ranks {far}, because" in worker.output
        assert all(segments(worker) == segments(workers[peer]) != set() for peer in near)
    assert "another host" in workers[1].output


def test_without_room_for_a_segment_the_ranks_use_grpc(cluster, tiny_model, workload):
    requests, expected = workload
    workers, front = start(cluster, tiny_model, [{}, {}])
    workers[1].process.rlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
    assert together([front.client], requests) == expected
    assert "grpc with ranks [0], because rank 0's segment cannot be" in workers[1].output


@pytest.mark.slow
def test_a_rank_that_dies_or_freezes_inside_an_exchange(cluster, tiny_model, reference, tmp_path):
    file, before = tmp_path / "signal", set(Path("/dev/shm").iterdir())
    workers, front = start(cluster, tiny_model, [{"SIGNAL_FILE": str(file)}, {}, {}])
    expected = bits(reference.client.complete("x", **LONG))
    for number in (signal.SIGKILL, signal.SIGSTOP):
        stream = front.wait_ready(3).client.generate("x", **LONG)
        first = next(stream)
        old = segments(workers[1])
        (tmp_path / "next").write_text(str(int(number)))
        (tmp_path / "next").rename(file)
        wait_until(lambda: not file.exists())
        front.wait_for("rank_ready", [0, 1, 1])
        front.wait_for("group_ranks", [2])  # The peers may notice later than the scheduler.
        if number == signal.SIGKILL:
            workers[0].exit_status()
            workers[0].start()
        else:  # It goes on writing, but to a segment that nobody reads any more.
            workers[0].process.send_signal(signal.SIGCONT)
        assert bits(join_responses([first, *stream])) == expected
        assert front.wait_ready(3).client.complete("x", max_tokens=1).finish_reason
        [new] = set.union(*map(segments, workers))
        assert new not in old
    assert all(worker.output.count("loaded") == 1 for worker in workers[1:])
    assert set(Path("/dev/shm").iterdir()) <= before

    front.wait_idle()  # No thread spins once the requests have ended.
    used = [sum(worker.process.cpu_times()[:2]) for worker in workers]
    time.sleep(2)
    assert all(sum(w.process.cpu_times()[:2]) - u < 0.2 for w, u in zip(workers, used, strict=True))


def test_ranks_that_disagree_on_the_exchange_say_so(cluster, tiny_model):
    peers = f"{cluster.address()},{cluster.address()}"
    cluster.worker(tiny_model, 0, peers, "--exchange", "shm")
    second = cluster.worker(tiny_model, 1, peers, "--exchange", "grpc")
    assert second.exit_status() == 1
    assert "rank 0 and rank 1 differ: --exchange shm against grpc" in second.output

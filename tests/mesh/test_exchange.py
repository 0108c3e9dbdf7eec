"""Every carrier, with rows shared or not, and the faults that befall a link."""

import os
import random
import resource
import secrets
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest

from headway.common.responses import join_responses
from headway.worker.sockets import MAX_UNPROVEN, SECRET_BYTES
from tests.support import certificates
from tests.support.cluster import PATIENCE, Cluster, bits, wait_until
from tests.support.group import HOSTS, Group
from tests.support.workload import together

SMALL_BLOCKS = ("--block-size", 4)  # Each rank that takes rows of a chunk needs two.
SHARING = (*SMALL_BLOCKS, "--share-rows", "always")
PROMPT = list(range(100, 190))
SHORT = {"max_tokens": 20, "seed": 1, "logprobs": 1, "ignore_eos": True, "timeout": PATIENCE}
LONG = SHORT | {"max_tokens": 900}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def lone_prompt(front):
    return bits(front.client.complete(PROMPT, cache_salt=secrets.token_hex(), **SHORT))


def check_bits(group, reference, workload, *, shares):
    """A lone prompt leaves all ranks but one idle. Then many requests come at once."""
    requests, expected = workload
    before = [group.total("helped_tokens_total", [rank]) for rank in range(len(group.workers))]
    assert lone_prompt(group.front) == lone_prompt(reference)
    helpers = [group.total("helped_tokens_total", [r]) > had for r, had in enumerate(before)]
    assert sum(helpers) == (len(helpers) - 1 if shares else 0)
    assert together([group.front.client], requests) == expected
    assert bool(group.total("helped_tokens_total")) == shares


def segments(worker):
    """The names of those that it has mapped."""
    lines = Path(f"/proc/{worker.process.pid}/maps").read_text().splitlines()
    return {line.split()[5] for line in lines if "/memfd:headway-" in line}


def other_ports(worker):
    """Those that it listens on, besides the ones for gRPC and HTTP."""
    own = worker.flag("--peers").split(",")[int(worker.flag("--rank"))]
    listening = [one for one in worker.process.net_connections() if one.status == "LISTEN"]
    known = {int(own.rpartition(":")[2]), int(worker.flag("--http-port"))}
    return {one.laddr.port for one in listening} - known


class Faults:
    """Those of tests/support/hosts."""

    def __init__(self, cluster):
        self._file = cluster.folder / "fault"
        self.env = HOSTS | {"FAULT_FILE": str(self._file)}

    def arm(self, place, fault):
        self._file.with_name("next").write_text(f"{place} {fault}")
        self._file.with_name("next").rename(self._file)

    def victim(self, group):
        """Waits for the worker that has had the fault."""
        [taken] = wait_until(lambda: list(self._file.parent.glob("fault.*")), "the fault")
        taken.unlink()
        return next(one for one in group.workers if taken.suffix == f".{one.process.pid}")


def revive(worker, fault):
    if fault == "SIGKILL":
        assert worker.exit_status() == -signal.SIGKILL
        worker.start()
    else:
        assert worker.process.status() == psutil.STATUS_STOPPED
        worker.process.send_signal(signal.SIGCONT)


@pytest.mark.parametrize(
    ("carrier", "ranks", "rows"),
    [
        ("network", 2, "always"),
        slow("network", 4, "off"),
        slow("grpc", 3, "off"),
        slow("grpc", 4, "always"),
        slow("shm", 2, "always"),
    ],
)
def test_a_carrier_gives_the_bits_of_one_rank(
    cluster, tiny_model, reference, workload, carrier, ranks, rows
):
    flags = ("--exchange", carrier, "--share-rows", rows, *SMALL_BLOCKS)
    group = Group(cluster, tiny_model, ranks, *flags)
    check_bits(group, reference, workload, shares=rows == "always")
    assert group.links() == [(0, ranks - 1) if carrier == "grpc" else (ranks - 1, 0)] * ranks
    for worker in group.workers:
        assert bool(segments(worker)) == (carrier == "shm")
        assert len(other_ports(worker)) == (carrier != "grpc")


@pytest.mark.parametrize(
    ("hosts", "segment_rows", "rows"), [("aba", 2048, "always"), slow("abba", 9, "off")]
)
def test_all_carriers_in_one_group_give_the_bits_of_one_rank(
    cluster, tiny_model, reference, workload, hosts, segment_rows, rows
):
    env = [HOSTS | {"PRETENDED_HOST": host, "SEGMENT_ROWS": str(segment_rows)} for host in hosts]
    env[0]["INVITED_PORT"] = closed = str(cluster.port())
    group = Group(cluster, tiny_model, len(hosts), "--share-rows", rows, *SMALL_BLOCKS, env=env)
    check_bits(group, reference, workload, shares=rows == "always")
    workers, peers = group.workers, len(hosts) - 1
    assert group.links() == [(0, peers)] + [(peers - 1, 1)] * peers
    for rank, worker in enumerate(workers):
        near = [peer for peer, host in enumerate(hosts) if host == hosts[rank] and peer != rank]
        far = [peer for peer, host in enumerate(hosts) if host != hosts[rank]]
        assert (f"shm with ranks {near}" in worker.output) == bool(near)
        assert f"its links with ranks {far}, because" in worker.output
        assert all(segments(worker) == segments(workers[peer]) != set() for peer in near)
    assert "another host" in workers[1].output
    assert f"rank 0 go by grpc, which is slower: its port {closed} " in workers[1].output


def test_under_mutual_tls_and_without_a_segment_all_goes_by_grpc(
    cluster, tiny_model, reference, workload
):
    tls = certificates.issue(cluster.folder / "tls", "headway")
    group = Group(cluster, tiny_model, 2, *SHARING, link_flags=tls.mesh)
    group.workers[1].process.rlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
    check_bits(group, reference, workload, shares=True)
    assert "its links with ranks [0], because rank 0's segment cannot be" in group.workers[1].output
    assert group.links() == [(0, 1)] * 2
    assert not any(map(other_ports, group.workers))


@pytest.mark.slow
def test_a_rank_that_dies_or_freezes_inside_a_segment(cluster, tiny_model, reference):
    faults, before = Faults(cluster), set(Path("/dev/shm").iterdir())
    group = Group(cluster, tiny_model, 3, env=[faults.env, HOSTS, HOSTS])
    workers, front = group.workers, group.front
    expected = bits(reference.client.complete("x", **LONG))
    for fault in ("SIGKILL", "SIGSTOP"):
        stream = front.wait_ready(3).client.generate("x", **LONG)
        first = next(stream)
        old = segments(workers[1])
        faults.arm("segment", fault)
        victim = faults.victim(group)
        front.wait_for("rank_ready", [0, 1, 1])
        group.wait_size(2)  # The peers may notice later than the scheduler.
        revive(victim, fault)  # It may go on writing, but to a segment that nobody reads any more.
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


@pytest.mark.slow
class TestFaultsOnTheNetwork:
    @pytest.fixture(scope="class")
    @staticmethod
    def mesh(tmp_path_factory, tiny_model):
        with Cluster(tmp_path_factory.mktemp("logs")) as cluster:
            faults, flags = Faults(cluster), ("--exchange", "network", *SHARING)
            quick = ("--liveness-seconds", 3)
            yield Group(cluster, tiny_model, 3, *flags, link_flags=quick, env=faults.env), faults

    @staticmethod
    def check_whole(group, reference):
        """It waits until all three ranks share a prompt again, by their sockets."""

        def both_help():
            before = [group.total("helped_tokens_total", [rank]) for rank in range(3)]
            assert lone_prompt(group.front) == lone_prompt(reference)
            now = [group.total("helped_tokens_total", [rank]) for rank in range(3)]
            return sum(new > old for new, old in zip(now, before, strict=True)) == 2

        group.wait_whole()
        wait_until(both_help, "two helpers")
        assert group.links() == [(2, 0)] * 3

    @pytest.mark.parametrize("fault", ["SIGKILL", "SIGSTOP"])
    @pytest.mark.parametrize("place", ["swap", "link"])
    def test_a_helper_that_dies_or_freezes_is_adopted(self, mesh, reference, place, fault):
        group, faults = mesh
        replays = group.front.total("replays_total")
        faults.arm(place, fault)
        assert lone_prompt(group.front) == lone_prompt(reference)
        assert group.front.total("replays_total") == replays
        victim = faults.victim(group)
        group.front.wait_for("rank_ready", [one is not victim for one in group.workers])
        group.wait_size(2)
        revive(victim, fault)
        self.check_whole(group, reference)

    @pytest.mark.parametrize("place", ["swap", "link"])
    def test_a_socket_that_is_reset_fails_no_request(self, mesh, reference, workload, place):
        (group, faults), (requests, expected) = mesh, workload
        pids = [worker.process.pid for worker in group.workers]
        before = sum(worker.output.count("stopped answering") for worker in group.workers)
        faults.arm(place, "reset")
        with ThreadPoolExecutor(1) as pool:
            lone = pool.submit(lone_prompt, group.front)
            faults.victim(group)
            assert together([group.front.client], requests) == expected
        assert lone.result() == lone_prompt(reference)
        self.check_whole(group, reference)
        assert sum(worker.output.count("stopped answering") for worker in group.workers) > before
        assert [one.process.pid for one in group.workers if one.process.poll() is None] == pids

    def test_strangers_at_the_exchange_ports_harm_nothing(self, mesh, reference, workload):
        (group, _), (requests, expected), rng = mesh, workload, random.Random(0)
        ports = [port for worker in group.workers for port in other_ports(worker)]
        before = [worker.output for worker in group.workers]
        sizes = (0, 1, SECRET_BYTES - 1, SECRET_BYTES, SECRET_BYTES + 1, 1 << 20)

        def connect(port):
            return socket.create_connection(("127.0.0.1", port), PATIENCE)

        def answer(port, message):
            with suppress(ConnectionError), connect(port) as stranger:
                stranger.sendall(message)
                with suppress(OSError):  # The worker may have reset it.
                    stranger.shutdown(socket.SHUT_WR)
                return stranger.recv(1)

        def knock():
            for port in ports:
                assert not any(answer(port, rng.randbytes(size)) for size in sizes)
                assert not answer(port, b"GET / HTTP/1.1\r\n\r\n")

        assert len(ports) == 3
        with ThreadPoolExecutor(1) as pool, ExitStack() as stack:
            results = pool.submit(together, [group.front.client], requests)
            knock()
            silent = [stack.enter_context(connect(ports[0])) for _ in range(MAX_UNPROVEN + 8)]
            while not results.done():
                knock()
            assert not any(stranger.recv(1) for stranger in silent)  # All are hung up on.
        assert results.result() == expected
        for worker, old in zip(group.workers, before, strict=True):
            assert "stopped answering" not in worker.output.removeprefix(old)
        self.check_whole(group, reference)


def test_ranks_that_cannot_link_as_they_are_told_say_why(cluster, tiny_model):
    first, closed = cluster.address(), cluster.port()
    own = ("--exchange", "network", "--share-rows", "always")
    env = os.environ | HOSTS | {"INVITED_PORT": str(closed)}
    cluster.worker(tiny_model, 0, f"{first},{cluster.address()}", *own, env=env)
    refusals = {
        ("--exchange", "grpc"): "rank 0 and rank 1 differ: --exchange network against grpc",
        ("--share-rows", "off"): "rank 0 and rank 1 differ: --share-rows always against off",
        (): f"--exchange network needs a socket, but its port {closed} (--exchange-port) cannot",
    }
    others = [
        cluster.worker(tiny_model, 1, f"{first},{cluster.address()}", *own, *flags)
        for flags in refusals
    ]
    for worker, refusal in zip(others, refusals.values(), strict=True):
        assert worker.exit_status() == 1
        assert refusal in worker.output


def test_sockets_are_refused_under_mutual_tls(cluster, tiny_model):
    flags = ("--exchange", "network", *certificates.issue(cluster.folder / "tls", "headway").mesh)
    [worker] = cluster.workers(tiny_model, 1, *flags)
    for service in (worker, cluster.serve(tiny_model, "--ranks", 2, *flags).service):
        assert service.exit_status() == 1
        assert "--exchange network would send in the clear what --mesh-cert" in service.output


def test_an_exchange_port_that_is_taken_is_an_error(cluster, tiny_model):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        [worker] = cluster.workers(tiny_model, 1, "--exchange-port", port)
        assert worker.exit_status() == 1
    assert f"{port}: address already in use: choose another --exchange-port" in worker.output

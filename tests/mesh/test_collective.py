"""`--exchange collective` on three CPU ranks, over Gloo."""

import ipaddress
from types import SimpleNamespace

import psutil
import pytest

from tests.support.chunks import SLICED, ChunkLog
from tests.support.cluster import wait_until
from tests.support.workload import alone, together


@pytest.fixture(scope="module")
def group(shared_cluster, tiny_model):
    chunks = ChunkLog(shared_cluster)
    workers = shared_cluster.workers(tiny_model, 3, "--exchange", "collective", env=chunks.env)
    schedulers = [shared_cluster.scheduler(w, "--max-step-tokens", 33, *SLICED) for w in workers]
    front = shared_cluster.router(tiny_model, schedulers).wait_ready(3)
    return SimpleNamespace(workers=workers, front=front, chunks=chunks)


def collective_links(worker):
    peers = worker.flag("--peers").split(",")
    grpc_ports = {int(peer.rpartition(":")[2]) for peer in peers}
    linked = [
        s for s in worker.process.net_connections("tcp") if s.status == psutil.CONN_ESTABLISHED
    ]
    return [one for one in linked if not {one.laddr.port, one.raddr.port} & grpc_ports]


def test_the_group_has_formed_once_it_is_ready(group):
    assert not group.front.total("steps_total")
    assert all(len(collective_links(worker)) >= 2 for worker in group.workers)


def test_it_gives_the_bits_that_grpc_gives(group, workload):
    """test_exact.py holds three ranks over gRPC to the same results."""
    requests, expected = workload
    assert alone(group.front.client, requests[:2]) == expected[:2]
    assert group.front.total("empty_steps_total") > 0
    assert together([group.front.client], requests) == expected
    assert all(group.front.series("prefill_tokens_total"))
    assert group.chunks.events()["slice"] > 10


def test_a_formed_group_uses_gloo_on_loopback_and_leaves_no_store_open(group):
    group.front.client.complete([1], max_tokens=1)
    for worker in group.workers:
        sockets = worker.process.net_connections("tcp")
        for own in (ipaddress.ip_address(one.laddr.ip) for one in sockets):
            assert (getattr(own, "ipv4_mapped", None) or own).is_loopback
        assert len(collective_links(worker)) >= 2


@pytest.mark.parametrize(("fault", "lost"), [("killed", 0), ("frozen", 2)])
def test_a_lost_rank_is_named_and_the_group_forms_again(group, workload, fault, lost):
    victim, survivors = group.workers[lost], group.workers[:lost] + group.workers[lost + 1 :]
    seen = [len(worker.output) for worker in survivors]

    def news():
        return [worker.output[start:] for worker, start in zip(survivors, seen, strict=True)]

    def noticed():
        return all("collective does not move experts" in text for text in news())

    stream = group.front.client.generate("x", ignore_eos=True)
    next(stream)
    if fault == "killed":
        victim.kill()
        wait_until(noticed, "the survivors to notice")
        victim.start()
    else:
        with victim.frozen():
            wait_until(noticed, "the survivors to notice")
    assert any(f"the worker of rank {lost} at" in text for text in news())
    stream.close()

    requests, expected = workload
    assert together([group.front.wait_ready(3).client], requests[:6]) == expected[:6]
    assert all(worker.process.poll() is None for worker in survivors)

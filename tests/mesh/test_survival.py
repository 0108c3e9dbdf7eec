"""One group of three that loses ranks, and gets them back, under running streams."""

import subprocess

import pytest

from tests.support.cluster import HEADWAY, bits, wait_until
from tests.support.group import LONG, Group
from tests.support.relay import Relay
from tests.support.workload import together

QUICK = ("--liveness-seconds", 2)


@pytest.fixture(scope="module")
def expected(reference):
    return bits(reference.client.complete("hello", **LONG))


@pytest.fixture(scope="module")
def shared_group(shared_cluster, tiny_model):
    return Group(shared_cluster, tiny_model, 3, "--rebalance-seconds", 0, link_flags=QUICK)


@pytest.fixture
def group(shared_group):
    yield shared_group
    for service in shared_group.workers + shared_group.schedulers:
        if service.process.poll() is not None:
            service.start()
    shared_group.wait_whole()
    shared_group.front.wait_idle()


def test_it_goes_down_to_one_rank_and_back_up_to_three(group, expected, workload):
    front = group.front
    front.client.complete([5] * 40, max_tokens=1)
    for lost, left in ((0, 2), (2, 1)):
        with group.streaming(expected, replays=1):
            group.workers[lost].kill()
        group.wait_size(left)
    assert "the group goes on with ranks [1]: the worker of rank 0 at" in group.workers[1].output
    top = subprocess.check_output([*HEADWAY, "top", "--url", front.url, "--once"], text=True)
    assert "0: 1 of 3 ranks (SHRUNKEN)" in top

    for rank, size in ((2, 2), (0, 3)):
        with group.streaming(expected, replays=0):
            group.workers[rank].start()
            group.wait_size(size)
        front.wait_ready(size)
    requests, results = workload
    wait_until(lambda: group.total("experts_pending") == 0)
    before = group.served_by()
    assert together([front.wait_ready(3).client], requests) == results
    served = [after - earlier for after, earlier in zip(group.served_by(), before, strict=True)]
    assert min(served) > sum(served) / 5, "each has its share again"


@pytest.mark.chaos
def test_a_frozen_rank_wakes_in_an_old_epoch_and_joins_the_new_one(group, expected):
    with group.streaming(expected, replays=1), group.workers[0].frozen():
        group.wait_size(2)


@pytest.mark.chaos
@pytest.mark.parametrize("kind", ["workers", "schedulers"])
def test_sigterm_drains_one_rank_alone(group, expected, kind):
    front, leaver = group.front, getattr(group, kind)[2]
    with group.streaming(expected, replays=0):
        leaver.process.terminate()
        front.wait_for("rank_ready", [1, 1, 0])
        assert front.client.complete("new work", max_tokens=1).finish_reason
    assert leaver.exit_status() == 0
    group.wait_size(2 if kind == "workers" else 3)


@pytest.mark.chaos
@pytest.mark.parametrize("dropped", [{"forth", "back"}, {"back"}], ids=["both ways", "one way"])
def test_two_ranks_that_cannot_reach_each_other_go_on_apart(cluster, tiny_model, expected, dropped):
    """Rank 2 reaches rank 1 through a relay. Both still reach rank 0."""
    addresses = [cluster.address() for _ in range(3)]
    with Relay(addresses[1]) as relay:
        peers = [",".join(addresses)] * 2 + [f"{addresses[0]},{relay.address},{addresses[2]}"]
        group = Group(cluster, tiny_model, 3, "--exchange", "grpc", peers=peers, link_flags=QUICK)
        with group.streaming(expected, replays=0):
            relay.dropping = dropped
            wait_until(lambda: "goes on with ranks [2]" in group.workers[2].output)
            group.wait_size(2)
        relay.dropping = set()
        with group.streaming(expected, replays=0):
            group.wait_whole()

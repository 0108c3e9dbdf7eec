"""How long a request waits for a prefix, on a virtual clock. A token takes 1 ms."""

import math

import pytest

from headway.bench.workload import Request
from headway.scheduler.policy.dispatch import Dispatcher
from headway.scheduler.settings import Scheduling
from headway.simulator.mesh import run
from headway.simulator.rank import SimulatedRank
from headway.simulator.settings import Simulating
from headway.v1.transfer_pb2 import Lease
from headway.v1.worker_pb2 import AttachResponse
from tests.support.fake_worker import FakeWorker, request, scheduler

URGENT = 9  # A prompt that begins with this token has priority -1.
START = 100  # Seconds. By then, each rank has learnt what its steps cost.
LESSONS = 10, 300, 1500  # The lengths of the prompts that it learns from.
PREFIX = (1,) * 2000


@pytest.fixture(autouse=True)
def ranks(monkeypatch):
    """Those that have had a request."""
    submit, ranks = SimulatedRank.submit, set()

    def with_priority(rank, id, submission):
        submission.priority = -(submission.prompt_token_ids[0] == URGENT)
        ranks.add(rank)
        submit(rank, id, submission)

    monkeypatch.setattr(SimulatedRank, "submit", with_priority)
    return ranks


def serve(requests, groups=1, kv_blocks=8192, step_ms=10, **settings):
    """Each is (arrival, prompt), and may have a count of outputs. They take the ranks in turn."""
    lengths = [length for length in LESSONS for _ in range(groups)]
    planned = [Request(5 * at, (100 + at,) * length, 3) for at, length in enumerate(lengths)]
    planned += [Request(START + at, prompt, *(rest or [1])) for at, prompt, *rest in requests]
    shape = {"ranks": 1, "groups": groups, "kv_blocks": kv_blocks, "routing": "round-robin"}
    costs = Simulating(step_ms=step_ms, token_us=1000, **shape)
    return run(planned, costs, Scheduling(**settings))[len(lengths) :]


def ttft(sample):
    return sample.chunks[0][0] - sample.sent


def computed(requests, ranks, groups=1, **settings):
    serve(requests, groups, **settings)
    return sum(rank.counters.prefill_tokens for rank in ranks) - groups * sum(LESSONS)


def test_a_request_waits_for_a_leader_without_blocks_as_long_as_computing_would_take():
    def last_ttft(start):
        requests = [(0, (2,) * 4096, 3000), (6, (1,) * 4400), (7, start + (3,) * 2236)]
        return ttft(serve(requests, kv_blocks=512)[-1])

    assert last_ttft((1,) * 64) - last_ttft((4,) * 64) < 0.064 + 0.03


@pytest.mark.parametrize(("overdue", "lost"), [(10, 2.2), (0.5, 0.5)])
def test_an_idle_rank_gives_up_on_a_peer_that_turns_to_an_urgent_prompt(overdue, lost):
    """To within two of the peer's steps. It keeps what the peer has computed."""
    requests = [(0, (*PREFIX, 2)), (0, (*PREFIX, 3)), (0.05, (URGENT,) * 60_000)]
    settings = {"max_step_tokens": 100, "overdue_seconds": overdue}
    _, follower, _ = serve(requests, groups=2, **settings)
    [alone] = serve(requests[:1], **settings)
    assert follower.cached_tokens >= 96
    assert lost - 0.1 < ttft(follower) - ttft(alone) < lost + 0.3


def test_an_urgent_request_does_not_wait_for_a_less_urgent_one():
    prompt = (URGENT,) * 2000
    core = scheduler(Scheduling(), 999, 16)
    core.add(request(1, [*prompt, 2]))
    core.add(request(2, [*prompt, 3], priority=-1))
    assert not core.waits.requests


def test_a_short_request_does_not_wait_for_the_whole_chunk_that_has_its_prefix():
    def last_ttft(start):
        return ttft(serve([(0, (1,) * 9000), (0.1, (*start, 3))])[-1])

    assert last_ttft((1,) * 64) - last_ttft((4,) * 64) < 0.3


@pytest.mark.parametrize("groups", [1, 3])
@pytest.mark.parametrize("settings", [{}, {"max_step_tokens": 32, "step_ms": 100}])
@pytest.mark.parametrize("length", [2000, 30_000])
def test_a_burst_computes_its_prefix_once_however_long_that_takes(ranks, groups, settings, length):
    requests = [(0, (1,) * length + (tail,) * 16) for tail in range(10, 22)]
    assert computed(requests, ranks, groups, **settings) == length + 12 * 16


def test_peers_wait_for_a_chunk_that_has_their_prefix_and_a_little_more(ranks):
    requests = [(0, (1,) * 400 + (tail,) * 200) for tail in range(10, 13)]
    assert computed(requests, ranks, groups=3) == 400 + 3 * 200


@pytest.mark.parametrize("budget", [None, 300, 5000])
@pytest.mark.parametrize("overdue", [3, 100])
def test_a_burst_that_has_given_up_behind_other_work_still_computes_it_once(ranks, budget, overdue):
    """Overdue turns go to several of them, and each may repeat the ends of chunks."""
    requests = [(0, (URGENT,) * 20_000)]
    requests += [(0.5, PREFIX + (tail,) * 16) for tail in range(10, 22)]
    tokens = computed(requests, ranks, max_step_tokens=budget, overdue_seconds=overdue)
    assert 0 <= tokens - (20_000 + len(PREFIX) + 12 * 16) < 128


class IdleRank:
    """No step has been timed, so it takes a token to need about 5 ms."""

    def __init__(self, kv_blocks=40, **settings):
        self.batches, self.commands = [], []
        self.core = scheduler(Scheduling(**settings), kv_blocks, 16, command=self.commands.append)
        self.dispatcher = Dispatcher(self.core, 1, self.batches.append)
        self.seconds = self.core.fetch_costs.computing_seconds

    def wait(self):
        """Returns the time at which it next forms a batch or answers a peer."""
        now = 0.0
        self.commands.clear()
        while not self.batches and not any(one.HasField("answer") for one in self.commands):
            now = max(now, self.dispatcher.alarm)
            assert now < math.inf
            self.dispatcher.advance(now)
        return now


@pytest.mark.parametrize("is_peer", [False, True])
def test_a_wait_ends_while_a_lease_keeps_the_leader_from_its_blocks(is_peer):
    rank, handed_off = IdleRank(), request(1, [2] * 400, 2)
    handed_off.lease = Lease(key=b"key")
    rank.dispatcher.submit(handed_off, 0.0)
    worker = FakeWorker(16)
    while rank.batches:
        rank.dispatcher.complete(worker.run(rank.batches.pop()), 0.0)
    rank.dispatcher.submit(leader := request(2, [1] * 400), 0.0)
    if is_peer:
        inquiry = {"find": {"hashes": leader.hashes[:8], "wait": True}}
        rank.dispatcher.hear(AttachResponse(inquiry=inquiry), 0.0)
    else:
        rank.dispatcher.submit(request(3, [1] * 128 + [3]), 0.0)
    assert rank.wait() == pytest.approx(rank.seconds(0, 128))
    assert rank.dispatcher.alarm == math.inf


def test_a_peer_that_never_answers_gets_twice_the_time_and_a_follower_waits_only_for_its_part():
    rank, hint = IdleRank(), {"address": "peer", "tokens": 592, "computing": True}
    rank.dispatcher.submit(request(1, [1] * 600, routing={"hint": hint}), 0.0)
    rank.dispatcher.submit(request(2, [1] * 64 + [2]), 0.0)
    assert rank.wait() == pytest.approx(2 * rank.seconds(0, 64))
    assert rank.core.waits.next_due == pytest.approx(2 * rank.seconds(0, 592))


def behind_a_fetch_that_hangs(prompt, **settings):
    """Its leader fetches 592 tokens, and the peer has all the blocks of both."""
    rank = IdleRank(200, **settings)
    for id, tokens in enumerate([[1] * 600, prompt], 1):
        hint = {"address": "peer", "tokens": len(tokens) // 16 * 16}
        rank.dispatcher.submit(request(id, tokens, routing={"hint": hint}), 0.0)
    found = {"id": 1, "blocks": 37, "source": {"peer": "peer"}}
    rank.dispatcher.hear(AttachResponse(found=found), 0.0)
    assert [*rank.core.transfers.arriving] == [1]
    return rank


@pytest.mark.parametrize(("own_tokens", "searches"), [(8, 0), (400, 1)])
def test_a_follower_that_gives_up_on_a_fetch_searches_only_if_it_needs_more(own_tokens, searches):
    rank = behind_a_fetch_that_hangs([1] * 592 + [2] * own_tokens)
    rank.wait()
    assert sum(one.HasField("find") for one in rank.commands) == searches


def test_told_to_fetch_always_a_follower_waits_however_quick_computing_would_be():
    rank = behind_a_fetch_that_hangs([1] * 64 + [2], prefix_fetch="always", overdue_seconds=7)
    assert rank.wait() == pytest.approx(rank.seconds(0, 64) + 7)

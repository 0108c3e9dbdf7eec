"""Which recurrent states the prefix cache keeps, when their pool is small."""

from itertools import count

import pytest

from headway.scheduler.settings import Scheduling
from headway.v1.scheduler_pb2 import Counters
from tests.support.fake_worker import FakeWorker, expected_output, request, scheduler

BLOCK_SIZE, SLOTS = 16, 12


class Rank:
    def __init__(self, blocks=1000):
        self.counters = Counters()
        settings = Scheduling(max_step_tokens=20)
        self.core = scheduler(settings, blocks, BLOCK_SIZE, self.counters, state_slots=SLOTS)
        self.worker, self.ids = FakeWorker(BLOCK_SIZE, recurrent=True), count()
        self.in_use, self.running = [], []  # During each step.

    def run(self, *prompts, max_tokens=20):
        requests = [request(next(self.ids), prompt, max_tokens) for prompt in prompts]
        for new in requests:
            self.core.add(new)
        while batch := self.core.form_batch(1, 0.0):
            self.in_use.append(self.core.blocks.states.pool.in_use)
            self.running.append(len(self.core.running))
            self.core.complete(self.worker.run(batch))
        assert all(len(one.tokens) == one.max_length for one in requests)
        return requests

    def cached_tokens(self, prompt, max_tokens=20):
        [ended] = self.run(prompt, max_tokens=max_tokens)
        return ended.first_admission.cached_tokens


def test_a_decoding_request_holds_two_states_however_long_it_is():
    rank = Rank()
    rank.run([5] * 30, max_tokens=150)
    assert set(rank.in_use[2:]) == {2}  # Its prompt takes two steps.
    assert rank.core.blocks.states.pool.in_use == 0


def test_requests_beyond_a_third_of_the_slots_wait_and_none_is_preempted():
    rank = Rank()
    rank.run(*([token] * 5 for token in range(10)))
    assert max(rank.running) == SLOTS // 3
    assert rank.counters.preemptions == 0


@pytest.mark.parametrize(
    ("next_turn", "cached"),
    [
        ([5] * 194, 192),
        ([5] * 190 + [7] * 50, 176),  # The template drops the tokens that opened a thought.
        ([5] * 194 + expected_output([5] * 194, 100) + [7] * 50, 288),
    ],
)
def test_the_next_turn_of_a_chat_hits_after_a_long_request_of_another(next_turn, cached):
    rank = Rank()
    rank.cached_tokens([5] * 194, max_tokens=100)
    rank.cached_tokens([6] * 300, max_tokens=40)
    assert rank.cached_tokens(next_turn) == cached


def test_a_shared_start_hits_in_full_from_the_third_prompt_on():
    rank, system = Rank(), [5] * 64  # No step of the first request ends in the block after it.
    hits = [rank.cached_tokens(system + [user] * 100) for user in (6, 7, 8, 9)]
    assert hits == [0, 48, 64, 64]  # A step's last boundary is saved while slots are free.


def test_a_preempted_request_goes_on_from_its_last_block_boundary():
    rank = Rank(blocks=8)
    _, victim = rank.run([5] * 50, [6] * 50, max_tokens=18)
    assert victim.preempted
    computed_again = rank.counters.step_tokens - 2 * (50 + 17)
    assert 0 < computed_again < BLOCK_SIZE

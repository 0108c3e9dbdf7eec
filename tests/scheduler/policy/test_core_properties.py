"""The scheduler core under random arrivals, cancellations and settings."""

from collections import Counter

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from headway.scheduler.policy.core import Scheduler
from headway.scheduler.policy.dispatch import Dispatcher
from headway.scheduler.settings import Scheduling
from headway.v1.scheduler_pb2 import Counters
from tests.support.fake_worker import (
    FakeWorker,
    check_other_pools,
    expected_output,
    request,
    windows,
)

SEEN = Counter()


class OneRank(RuleBasedStateMachine):
    windowed = False
    recurrent = False

    @initialize(
        block_size=st.integers(1, 4),
        pool_tokens=st.integers(24, 48),
        budget=st.none() | st.integers(1, 12),
        max_running=st.sampled_from([8, 2]),
        caching=st.booleans(),
        eager=st.booleans(),
        window=st.integers(1, 9),
        spare_window_blocks=st.sampled_from([0, 2, 8, 50]),
        state_slots=st.sampled_from([3, 7, 12, 60]),
        speculate=st.sampled_from(["off", "lookup"]),
    )
    def start(
        self,
        block_size,
        pool_tokens,
        budget,
        max_running,
        caching,
        eager,
        window,
        spare_window_blocks,
        state_slots,
        speculate,
    ):
        self.window = window if self.windowed else 0
        self.block_size = block_size
        self.limits = Scheduling(
            max_step_tokens=budget,
            max_running=max_running,
            no_prefix_cache=not caching,
            speculate=speculate,
        )
        self.counters = Counters()
        self.core = Scheduler(
            self.limits,
            -(-pool_tokens // block_size),
            block_size,
            self.counters,
            windows=windows(self.window, spare_window_blocks, block_size),
            state_slots=state_slots if self.recurrent else 0,
        )
        self.dispatcher = Dispatcher(self.core, 1, self.on_batch, eager=eager)
        self.worker = FakeWorker(block_size, self.window, self.recurrent)
        self.batch, self.in_flight = None, []
        self.live, self.ids = {}, iter(range(10**6))
        self.now, self.deferred = 0.0, set()
        self.longest_draft = 0

    def on_batch(self, batch):
        assert self.batch is None, "two batches in flight"
        assert batch.sequence_ids, "a step without work"
        assert sum(batch.token_counts) <= (self.limits.max_step_tokens or self.core.budget)
        assert len(self.core.running) <= self.limits.max_running
        decoding = {id for id, r in self.core.running.items() if r.remaining == 1} - self.deferred
        known = set(batch.sequence_ids) - {admission.id for admission in batch.admitted}
        assert not [id for id in known & self.deferred if not self.core.running[id].preempted]
        assert decoding <= set(batch.sequence_ids), "a stream stalled"
        self.longest_draft = max([self.longest_draft, *(len(d.token_ids) for d in batch.drafts)])
        self.batch, self.in_flight = batch, [self.core.running[id] for id in batch.sequence_ids]

    @rule(
        stem=st.integers(0, 9),
        tail=st.lists(st.integers(0, 1), min_size=1, max_size=3),
        max_tokens=st.integers(1, 12),
        priority=st.integers(-1, 1),
        scored=st.booleans(),
        copies=st.integers(1, 3),
    )
    def arrive(self, stem, tail, max_tokens, priority, scored, copies):
        prompt = [2] * stem + tail
        for _ in range(copies):
            new = request(next(self.ids), prompt, max_tokens, priority=priority, scored=scored)
            scores = list(range(1, len(prompt))) if scored else []
            self.live[new.id] = (expected_output(prompt, max_tokens), scores)
            new.arrived = self.now
            self.dispatcher.submit(new, self.now)

    @rule(seconds=st.sampled_from([3, 11]))
    def time_passes(self, seconds):
        self.now += seconds

    @precondition(lambda self: self.deferred)
    @rule()
    def masks_arrive(self):
        for id in sorted(self.deferred):
            self.deferred.discard(id)
            self.dispatcher.mask_ready(id, self.now)

    @precondition(lambda self: self.live)
    @rule(data=st.data())
    def cancel(self, data):
        id = data.draw(st.sampled_from(sorted(self.live)))
        del self.live[id]
        self.dispatcher.cancel(id, self.now)

    @precondition(lambda self: self.batch is not None)
    @rule(without_mask=st.sets(st.integers(0, 8), max_size=2))
    def step(self, without_mask):
        result = self.worker.run(self.batch, without_mask)
        if self.limits.speculate == "lookup":  # Any draft pays, if steps all take the same time.
            result.seconds = 0.01
        deferred = {outcome.sequence_id for outcome in result.outcomes if outcome.deferred}
        self.deferred |= deferred
        SEEN.update(deferrals=len(deferred))
        self.batch, self.in_flight = None, []
        for progress in self.dispatcher.complete(result, self.now):
            id = progress.request.id
            tokens, scores = self.live[id]
            for score in progress.outcome.prompt_logprobs:
                assert score.token_id == scores.pop(0)
            if progress.outcome.HasField("token_id"):
                assert not scores
                assert progress.outcome.token_id == tokens.pop(0)
                assert bool(progress.finish) == (not tokens)
            if progress.finish:
                del self.live[id]

    @invariant()
    def blocks_in_use_are_those_that_requests_hold(self):
        held = {block for r in [*self.core.running.values(), *self.in_flight] for block in r.blocks}
        assert self.core.pool.in_use == len(held)
        assert held <= set(range(self.core.pool.size))
        check_other_pools(self.core, [*self.core.running.values(), *self.in_flight])

    @invariant()
    def a_request_holds_one_window_and_its_chunk(self):
        for one in self.core.running.values():
            tokens = self.window + self.core.in_flight.get(one, 0)
            tokens += self.longest_draft  # A rejected one leaves its blocks for later tokens.
            assert len(one.window_blocks) <= tokens // self.block_size + 2

    @invariant()
    def every_request_is_somewhere_and_work_never_waits(self):
        assert self.dispatcher.waiting + len(self.core.running) == len(self.live)
        assert self.batch is not None or not self.live or self.deferred & self.live.keys()

    def teardown(self):
        if not hasattr(self, "core"):
            return
        self.masks_arrive()
        for _ in range(20_000):
            if self.batch is None:
                break
            self.now += 1
            self.step(())
        assert not self.live, "a request starved"
        pool = self.core.pool
        assert sorted(pool.take([], pool.size)) == list(range(pool.size)), "a block leaked"
        SEEN.update(
            preemptions=self.counters.preemptions,
            hits=self.counters.prefix_cache_hit_tokens,
            accepted=self.counters.accepted_draft_tokens,
            rejected=self.counters.draft_tokens - self.counters.accepted_draft_tokens,
        )


class WithWindows(OneRank):
    windowed = True


class WithStates(OneRank):
    recurrent = True


class WithWindowsAndStates(WithWindows):
    recurrent = True


@pytest.mark.parametrize("machine", [OneRank, WithWindows, WithStates, WithWindowsAndStates])
def test_one_rank(machine):
    SEEN.clear()
    machine.TestCase.settings = settings(max_examples=120, stateful_step_count=40)
    machine.TestCase().runTest()
    assert SEEN["preemptions"] > 50
    assert SEEN["hits"] > 50
    assert SEEN["deferrals"] > 20
    assert SEEN["accepted"] > 20 and SEEN["rejected"] > 20

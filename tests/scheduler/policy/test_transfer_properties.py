"""A prefill and a decode scheduler core, with commands delayed, copies that fail half-way, and
cancellations at any moment. The stand-in workers check every slot that a step reads."""

import itertools
from collections import Counter, deque

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from headway.common.steps.block_hash import short_name
from headway.router.ranks.view import RankView
from headway.scheduler.policy.cache.feed import CacheFeed
from headway.scheduler.policy.core import Scheduler
from headway.scheduler.policy.dispatch import Dispatcher
from headway.scheduler.settings import Scheduling
from headway.v1.scheduler_pb2 import Counters, ServeResponse
from headway.v1.transfer_pb2 import Lease
from headway.v1.worker_pb2 import TransferEnded
from tests.support.fake_worker import (
    FakeWorker,
    check_other_pools,
    expected_output,
    request,
    windows,
)

SEEN = Counter()


class Side:
    def __init__(self, limits, blocks, block_size, eager, window, spare, state_slots):
        self.commands, self.reports, self.batches = deque(), deque(), deque()
        self.counters = Counters()
        self.core = Scheduler(
            limits,
            blocks,
            block_size,
            self.counters,
            self.commands.append,
            windows(window, spare, block_size),
            state_slots,
        )
        self.dispatcher = Dispatcher(self.core, 1, self.batches.append, eager=eager)
        self.worker, self.open = FakeWorker(block_size, window, state_slots > 0), {}
        self.feed, self.view = CacheFeed(), RankView()
        self.feed.follow(self.core.pool)

    def hear_command(self):
        command = self.commands.popleft()
        if command.HasField("abort"):
            self.close(command.abort)
        else:
            order = getattr(command, command.WhichOneof("kind"))
            self.open[order.id] = (order, itertools.count())

    def close(self, id, whole=False):
        if self.open.pop(id, None):
            self.reports.append(TransferEnded(session=1, id=id, whole=whole))

    def hear_report(self):
        self.dispatcher.transfer_ended(self.reports.popleft(), 0.0)


class HandOff(RuleBasedStateMachine):
    windowed = False
    recurrent = False

    @initialize(
        block_size=st.integers(1, 4),
        pools=st.tuples(st.integers(24, 48), st.integers(24, 48)),
        budget=st.none() | st.integers(2, 12),
        caching=st.booleans(),
        eager=st.booleans(),
        rng=st.randoms(use_true_random=True),
        window=st.integers(1, 9),
        spare_window_blocks=st.sampled_from([0, 2, 8, 50]),
        slots=st.sampled_from([3, 7, 12, 60]),
    )
    def start(
        self, block_size, pools, budget, caching, eager, rng, window, spare_window_blocks, slots
    ):
        shape = (block_size, eager, window if self.windowed else 0, spare_window_blocks)
        shape += (slots if self.recurrent else 0,)
        limits = Scheduling(max_step_tokens=budget, no_prefix_cache=not caching)
        self.sides = [Side(limits, -(-pool // block_size), *shape) for pool in pools]
        self.prefill, self.decode = self.sides
        self.rng, self.ids, self.live = rng, itertools.count(), {}

    @rule(
        stem=st.integers(0, 9),
        tail=st.lists(st.integers(0, 1), min_size=1, max_size=3),
        max_tokens=st.integers(1, 12),
        copies=st.integers(1, 3),
    )
    def arrive(self, stem, tail, max_tokens, copies):
        prompt = [2] * stem + tail
        for _ in range(copies):
            new = request(next(self.ids), prompt, max_tokens)
            new.offer = Lease(key=b"key")
            self.live[new.id] = expected_output(prompt, max_tokens)
            self.prefill.dispatcher.submit(new, 0.0)

    @precondition(lambda self: self.live)
    @rule()
    def cancel(self):
        id = self.rng.choice(sorted(self.live))
        SEEN["cancelled while pulled"] += id in self.decode.core.transfers.arriving
        del self.live[id]
        for side in self.sides:
            side.dispatcher.cancel(id, 0.0)

    @precondition(lambda self: self.prefill.core.transfers.pinned)
    @rule()
    def a_lease_expires(self):
        self.prefill.dispatcher.cancel(self.rng.choice([*self.prefill.core.transfers.pinned]), 0.0)

    def step(self, side):
        batch = side.batches.popleft()
        assert batch.sequence_ids, "a step without work"
        for progress in side.dispatcher.complete(side.worker.run(batch), 0.0):
            old = progress.request
            assert progress.outcome.token_id == self.live[old.id].pop(0)
            if side is self.decode:  # As the router does.
                self.prefill.dispatcher.cancel(old.id, 0.0)
            if progress.finish:
                assert not self.live.pop(old.id)
            elif side is self.prefill:
                assert progress.handed_off
                prompt, wanted = old.tokens[:-1], old.max_length - old.prompt_length
                new = request(
                    old.id, prompt, wanted, output_token_ids=old.tokens[-1:], lease=old.offer
                )
                self.decode.dispatcher.submit(new, 0.0)

    def copy_a_block(self, id):
        pull, copied = self.decode.open[id]
        if id not in self.prefill.open:
            self.decode.close(id)
            return
        index, (offer, _) = next(copied), self.prefill.open[id]
        assert pull.skipped_blocks + len(pull.block_ids) == len(offer.block_ids)
        slots = self.prefill.worker.read(offer.block_ids[pull.skipped_blocks + index])
        self.decode.worker.write(pull.block_ids[index], slots)
        if index + 1 == len(pull.block_ids):
            for source, target in zip(offer.window_block_ids, pull.window_block_ids, strict=True):
                self.decode.worker.write(
                    ("window", target), self.prefill.worker.read(("window", source))
                )
            if self.recurrent:
                state = self.prefill.worker.states[offer.state_slot]
                self.decode.worker.states[pull.state_slot] = state
            SEEN["skipped blocks"] += pull.skipped_blocks > 0
            self.decode.close(id, whole=True)
            self.prefill.close(id)

    def events(self):
        events = [lambda id=id: self.copy_a_block(id) for id in self.decode.open]
        for side in self.sides:
            events += [side.hear_command] * 3 * bool(side.commands)
            events += [side.hear_report] * bool(side.reports)
            events += [lambda side=side: self.step(side)] * bool(side.batches)
        return events

    @rule(count=st.sampled_from([1, 3, 10, 30]))
    def time_passes(self, count):
        for _ in range(count):
            if not (events := self.events()):
                return
            self.rng.choice(events)()

    @rule()
    def a_router_that_catches_up_knows_the_cache(self):
        for side in self.sides:
            side.view.update(ServeResponse(cache=side.feed.take("router")))
            assert side.view.cached == set(map(short_name, side.core.pool.published))

    @invariant()
    def blocks_in_use_are_those_that_requests_and_transfers_hold(self):
        for core in (side.core for side in self.sides):
            holders = [*core.running.values(), *core.in_flight, *core.transfers.pinned.values()]
            assert core.pool.in_use == len({block for r in holders for block in r.blocks})
            check_other_pools(core, holders)

    def teardown(self):
        if not hasattr(self, "sides"):
            return
        self.time_passes(50_000)
        assert not self.live, "deadlock"
        assert all(side.dispatcher.empty and not side.dispatcher.backlog for side in self.sides)
        counters = self.decode.counters
        if not counters.kv_transfer_failures and not counters.preemptions:
            assert counters.prefill_tokens == 0
        SEEN.update(
            whole=counters.kv_transfers - counters.kv_transfer_failures,
            failed=counters.kv_transfer_failures,
            preempted=counters.preemptions,
        )


class WithWindows(HandOff):
    windowed = True


class WithStates(HandOff):
    recurrent = True


@pytest.mark.parametrize("machine", [HandOff, WithWindows, WithStates])
def test_hand_offs(machine):
    SEEN.clear()
    machine.TestCase.settings = settings(max_examples=150, stateful_step_count=40)
    machine.TestCase().runTest()
    assert len(SEEN) == 5
    assert min(SEEN.values()) > 10, SEEN

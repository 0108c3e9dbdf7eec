"""The rules of docs/prefixes.md at one rank. The test plays the worker's part in transfers."""

import itertools

import pytest

from headway.scheduler.policy.cost.fetch_costs import TRUSTED_SECONDS
from headway.scheduler.settings import Scheduling
from headway.v1.scheduler_pb2 import Counters
from headway.v1.transfer_pb2 import Found, Inquiry, Lease, TransferEnded
from tests.support.fake_worker import FakeWorker, request, scheduler, slots_of

PREFIX = [7] * 128  # Eight blocks.
HINT = {"hint": {"address": "peer", "tokens": 128}}


class Rank:
    def __init__(self, blocks=100, has_store=False, slots=0, budget=64, **settings):
        self.commands, self.counters = [], Counters()
        self.ids = itertools.count(1)
        self.worker = FakeWorker(16, recurrent=slots > 0)
        self.core = scheduler(
            Scheduling(max_step_tokens=budget, **settings),
            blocks,
            16,
            self.counters,
            self.commands.append,
            state_slots=slots,
            has_store=has_store,
        )

    def add(self, *arguments, **fields):
        self.core.add(new := request(*arguments, **fields))
        return new

    def step(self, count=1, now=0.0):
        for _ in range(count):
            if batch := self.core.form_batch(1, now):
                self.core.complete(self.worker.run(batch))
            self.core.transfers.start_save()

    def compute(self, id, prompt, max_tokens=1):
        new = self.add(id, prompt, max_tokens)
        self.core.found(Found(id=id), 0.0)
        self.step(10 + max_tokens)
        return new

    def begin_fetch(self, id, prompt, blocks=8):
        new = self.add(id, prompt, routing=HINT)
        self.core.found(Found(id=id, blocks=blocks, source={"peer": "peer"}), 0.0)
        self.core.queue.start_fetches(1, 0.0)
        return new

    def ask(self, **call):
        self.core.waits.on_inquiry(Inquiry(id=next(self.ids), **call))

    def take(self, kind):
        """The commands of this kind since the last call."""
        taken = [getattr(command, kind) for command in self.commands if command.HasField(kind)]
        self.commands.clear()
        return taken

    def answers(self):
        return [answer.blocks for answer in self.take("answer")]


def test_a_peer_and_a_request_follow_a_leader_until_it_has_passed_what_they_share():
    rank = Rank()
    leader = rank.add(1, PREFIX + [8] * 100)
    follower = rank.add(2, [*PREFIX, 9])
    rank.ask(find={"hashes": leader.hashes[:8], "wait": True})
    rank.ask(find={"hashes": leader.hashes[:8]})
    assert rank.core.backlog == 228 + 1
    rank.step(2)
    assert (rank.answers(), follower.blocks) == ([0], [])
    rank.step()
    assert (rank.answers(), follower.drawn, leader.drawn) == ([8], 1, 0)


def test_followers_of_a_cancelled_leader_go_on_and_peers_then_follow_them():
    rank = Rank()
    leader = rank.add(1, [*PREFIX, 8])
    rank.ask(find={"hashes": leader.hashes, "wait": True})
    follower = rank.add(2, [*PREFIX, 9])
    rank.core.cancel(1)
    rank.step(3)
    assert (rank.answers(), follower.drawn) == ([8], 1)


def give_up(rank):
    """Ends every wait for a prefix, at a batch that has no place for the requests."""
    queue = rank.core.queue
    places, queue.max_running = queue.max_running, 0
    rank.step()
    rank.step(now=9)
    assert not rank.core.waits.requests
    queue.max_running = places


def test_those_that_gave_up_do_not_wait_for_each_other_in_the_queue():
    rank = Rank(budget=200)
    rank.add(1, PREFIX + [1] * 900)
    first = rank.add(2, [*PREFIX, 2])
    rank.add(3, PREFIX + [3] * 900)
    give_up(rank)
    rank.step(now=9)
    assert first.drawn


def test_one_that_gave_up_steps_aside_when_the_leader_goes_on():
    rank = Rank(budget=200, slice_ms=0)
    leader = rank.add(1, [7] * 300)
    rank.step()
    follower = rank.add(2, [7] * 300 + [2] * 50)
    leader.deferred = True  # It stands still.
    give_up(rank)
    leader.deferred = False
    rank.step(2, now=9)
    assert follower.drawn and rank.counters.prefill_tokens == 300 + 350 - 288


def test_those_that_gave_up_on_a_peer_fetch_once_and_wait_longer_for_a_fetch():
    rank = Rank()
    rank.add(1, [*PREFIX, 1], routing=HINT)
    rank.add(2, [*PREFIX, 2], routing=HINT)
    rank.step()
    seconds = rank.core.fetch_costs.computing_seconds(0, 128)
    rank.step(now=2 * seconds)
    for id in (1, 2):
        rank.core.found(Found(id=id, blocks=8, source={"peer": "peer"}), 2 * seconds)
    for turn in (2, 2, 3.9):
        rank.step(now=turn * seconds)
    assert [order.id for order in rank.take("start_transfer")] == [1]


def test_an_answer_that_comes_after_its_search_was_given_up_ends_no_other_wait():
    rank = Rank(budget=200, slice_ms=0)
    rank.add(1, [*PREFIX, 1], routing=HINT)
    give_up(rank)
    rank.add(2, [*PREFIX, 2], priority=-1)
    rank.step(now=9)
    rank.core.found(Found(id=1, blocks=8, source={"peer": "peer"}), 9)
    assert 1 in rank.core.waits.requests


def test_a_source_that_was_slower_than_computing_is_left_alone_for_a_while():
    rank = Rank()
    rank.begin_fetch(1, [*PREFIX, 8])
    rank.core.transfer_ended(TransferEnded(id=1, whole=True, seconds=9), 0.0)
    for id, now in enumerate([TRUSTED_SECONDS - 1, TRUSTED_SECONDS], start=2):
        rank.add(id, [id] * 129, routing=HINT, now=now)
    assert [find.id for find in rank.take("find")] == [1, 3]


def test_with_never_a_rank_neither_searches_nor_saves():
    rank = Rank(has_store=True, prefix_fetch="never")
    new = rank.add(1, [*PREFIX, 8], routing=HINT)
    rank.step(5)
    assert new.drawn and not rank.commands


def test_a_cancelled_fetch_keeps_its_blocks_until_the_worker_has_stopped():
    rank = Rank()
    rank.begin_fetch(1, [*PREFIX, 8])
    assert [order.fetch.limit_seconds for order in rank.take("start_transfer")] == [2]
    rank.core.cancel(1)
    assert (rank.take("abort_transfer"), rank.core.pool.in_use) == ([1], 9)
    rank.core.transfer_ended(TransferEnded(id=1, whole=True), 0.0)
    assert not rank.core.pool.in_use and not rank.core.running


def test_a_prompt_and_then_its_output_are_saved_one_at_a_time():
    rank = Rank(has_store=True)
    rank.compute(1, [*PREFIX, 8], max_tokens=20)
    for blocks in (8, 9):
        [order] = rank.take("start_transfer")
        assert order.save and len(order.hashes) == blocks == rank.core.pool.in_use
        rank.core.transfer_ended(TransferEnded(id=order.id), 0.0)
    assert not rank.commands


@pytest.mark.parametrize(("prompt", "max_tokens"), [(40, 1), (10, 30)])
def test_a_lent_prefix_gives_way_to_a_request_that_begins_or_grows(prompt, max_tokens):
    rank = Rank(blocks=10)
    rank.ask(fetch={"hashes": rank.compute(1, [*PREFIX, 8]).hashes})
    [order] = rank.take("start_transfer")
    new = rank.compute(2, [2] * prompt, max_tokens)
    assert rank.take("abort_transfer") == [order.id]
    rank.core.transfer_ended(TransferEnded(id=order.id), 0.0)
    rank.step(max_tokens)
    assert new.drawn == max_tokens


def test_a_stream_sits_out_until_a_save_has_given_its_blocks_back():
    rank = Rank(blocks=10, has_store=True)
    rank.compute(1, [*PREFIX, 8])
    [order] = rank.take("start_transfer")
    stream = rank.compute(2, [2] * 20, 40)
    late = rank.compute(3, [3], 1)
    assert (stream.drawn, late.drawn, rank.take("abort_transfer")) == (13, 0, [order.id])
    rank.core.transfer_ended(TransferEnded(id=order.id), 0.0)
    rank.step(30)
    assert (stream.drawn, late.drawn, rank.counters.preemptions) == (40, 1, 0)


def test_a_lent_prefix_does_not_give_way_if_that_would_make_no_room():
    rank = Rank(blocks=20)
    rank.ask(fetch={"hashes": rank.compute(1, [*PREFIX, 8]).hashes})
    rank.add(3, [3] * 40, 50)
    rank.step()
    rank.add(4, [4] * 300)
    rank.step()
    assert 4 in rank.core.waiting and not rank.take("abort_transfer")


def test_a_leader_keeps_its_state_where_a_follower_parts_from_it():
    rank = Rank(slots=30, budget=200)
    rank.add(1, PREFIX + [8] * 100)
    follower = rank.add(2, [*PREFIX, 9])
    rank.step(2)
    assert follower.first_admission.cached_tokens == 128


def test_a_fetched_prefix_counts_as_cached_and_its_state_is_saved_too():
    rank = Rank(slots=30, has_store=True)
    new = rank.begin_fetch(1, PREFIX + [8] * 100)
    [order] = rank.take("start_transfer")
    for index, block in enumerate(order.blocks.ids):
        rank.worker.write(block, slots_of(PREFIX)[16 * index :][:16])
    rank.worker.write_tail(order.blocks, ([], PREFIX))
    rank.core.transfer_ended(TransferEnded(id=1, whole=True), 0.0)
    rank.step(2)
    assert new.first_admission.cached_tokens == rank.counters.peer_fetched_tokens == 128
    assert [len(order.hashes) for order in rank.take("start_transfer")] == [8]


@pytest.mark.parametrize(("blocks", "fetches"), [(3, 0), (4, 1)])
def test_fewer_than_64_tokens_are_not_fetched(blocks, fetches):
    rank = Rank()
    rank.begin_fetch(1, [*PREFIX, 8], blocks)
    assert len(rank.take("start_transfer")) == fetches


def test_a_peer_that_could_not_be_asked_counts_as_a_failure():
    rank = Rank()
    rank.add(1, [*PREFIX, 8], routing=HINT)
    rank.core.found(Found(id=1, peer_failed=True), 0.0)
    assert (rank.counters.prefix_fetch_failures, len(rank.core.waiting)) == (1, 1)


def test_a_request_that_is_being_fetched_counts_as_running():
    rank = Rank(max_running=1)
    rank.begin_fetch(1, [*PREFIX, 8])
    assert not rank.compute(2, [2]).drawn


@pytest.mark.parametrize(("slots", "lent"), [(0, [8]), (30, [])])
def test_the_start_of_a_prefix_is_lent_only_if_the_peer_can_go_on_from_there(slots, lent):
    rank = Rank(slots=slots)
    rank.ask(fetch={"hashes": [*rank.compute(1, [*PREFIX, 8]).hashes, b"another"]})
    assert [len(order.blocks.ids) for order in rank.take("start_transfer")] == lent


def test_no_state_is_lent_while_requests_need_every_slot():
    rank = Rank(slots=6)
    call = {"hashes": rank.compute(1, [*PREFIX, 8]).hashes}
    rank.add(2, [*PREFIX, 2], 9)
    rank.add(3, [*PREFIX, 3], 9)
    rank.step()
    rank.ask(find=call)
    rank.ask(fetch=call)
    assert rank.answers() == [8, 0]


def test_a_request_that_has_been_handed_off_leads_no_longer():
    rank = Rank()
    rank.add(1, [*PREFIX, 8], 2).lease = Lease(key=b"key")
    rank.step(3)
    assert rank.core.transfers.pinned and not rank.core.waits._leader_of

"""A scheduler between a scripted router and a scripted worker."""

import asyncio

import pytest

from headway.common.errors import HeadwayError
from headway.common.network.protocol import PROTOCOL_VERSION
from headway.common.service.tracing import Tracer
from headway.scheduler.rank import Rank, WorkerLink
from headway.scheduler.service import RouterStream
from headway.scheduler.settings import SchedulerPlace, Scheduling
from headway.scheduler.telemetry import Telemetry
from headway.v1.scheduler_pb2 import ServeRequest
from headway.v1.worker_pb2 import AttachResponse

INFO = {
    "protocol_version": PROTOCOL_VERSION,
    "fingerprint": {"block_size": 4},
    "capacity": {"kv_blocks": 9, "context_length": 9, "vocab_size": 9},
}


class Scripted:
    def __init__(self, **settings):
        place = SchedulerPlace()
        self.rank = Rank(place, Scheduling(**settings), Telemetry(place, Tracer()))
        self.stream = RouterStream(self.rank)
        self.batches, self.commands = [], []
        self.hear(info=INFO)

    def hear(self, **message):
        worker = WorkerLink(self.batches.append, self.commands.append)
        self.rank.on_worker_message(AttachResponse(**message), worker)

    async def draw(self):
        batch = self.batches.pop()
        outcomes = [{"sequence_id": id, "token_id": 1} for id in batch.sequence_ids]
        result = {"session": 1, "step": batch.step, "ranks": 1, "outcomes": outcomes}
        self.hear(forward_complete=result)
        await asyncio.sleep(0)

    def told(self):
        return [command.WhichOneof("kind") for command in self.commands]

    def submit(self, id, **fields):
        submission = {"id": id, "prompt_token_ids": [1, 2], "max_tokens": 1, **fields}
        self.stream.on_request(ServeRequest(submit=submission))

    def failures(self):
        return {output.id: output.failure for output in self.stream.take().outputs}


def test_a_scheduler_that_fails_blames_its_requests_as_it_goes():
    scheduler = Scripted()
    scheduler.hear(session_began=1)
    scheduler.submit(1)
    scheduler.submit(2)
    with pytest.raises(KeyError):
        scheduler.hear(transfer_ended={"id": 99})
    assert {id: one.in_flight for id, one in scheduler.failures().items()} == {1: True, 2: True}


def test_a_full_queue_refuses_only_a_call_that_is_not_yet_accepted():
    scheduler = Scripted(max_queue=1)
    scheduler.hear(session_began=1)
    for id in (1, 2, 3):
        scheduler.submit(id)
    scheduler.submit(4, routing={"accepted": True})
    response = scheduler.stream.take()
    assert [output.id for output in response.outputs] == [3]
    assert (response.prefilling, response.status.load.requests_waiting) == ([1], 2)


def test_a_tenant_under_its_share_gets_in_and_displaces_only_what_was_not_promised():
    scheduler = Scripted(max_queue=4)
    scheduler.hear(session_began=1)
    for id in (1, 2, 3):  # The first runs.
        scheduler.submit(id, tenant="flood")
    resumed = {"max_tokens": 2, "resumed": {"output_token_ids": [1]}}
    scheduler.submit(4, tenant="flood", routing={"accepted": True})
    scheduler.submit(5, tenant="flood", routing={"accepted": True}, **resumed)
    causes = []
    for id in (6, 7, 8, 9):
        scheduler.submit(id, tenant="heavy", weight=3)
        causes.append({id: one.message.split(": ")[1] for id, one in scheduler.failures().items()})
    displaced = "this tenant had more than its share (--max-queue)"
    refused = "4 requests are waiting (--max-queue)"
    assert causes == [{3: displaced}, {2: displaced}, {}, {9: refused}]
    waiting = scheduler.rank.status().load.tenants
    assert {name: one.requests for name, one in waiting.items()} == {"flood": 2, "heavy": 3}


def test_the_least_urgent_of_the_busiest_party_is_displaced_whatever_it_waits_for():
    scheduler = Scripted(max_queue=4)
    scheduler.hear(session_began=1)
    scheduler.submit(1, tenant="flood")
    scheduler.submit(2, tenant="flood", party="ann", priority=1, grammar="never compiled")
    for id, party in ((3, "bob"), (4, "bob"), (5, "eve")):
        scheduler.submit(id, tenant="flood", party=party)
    for id in (6, 7):
        scheduler.submit(id, tenant="quiet")
    assert [*scheduler.failures()] == [2, 4]
    assert scheduler.told() == ["compile_grammar", "drop_grammar"]


def test_a_preempted_stream_keeps_its_place():
    async def run():
        for id in (1, 2):
            scheduler.submit(id, tenant="flood", prompt_token_ids=[id, id], max_tokens=7)
        while not scheduler.rank.status().counters.preemptions:
            await scheduler.draw()
        scheduler.submit(3, tenant="flood", routing={"accepted": True})
        scheduler.submit(4, tenant="quiet")

    scheduler = Scripted(max_queue=1, speculate="off")
    scheduler.hear(info=INFO | {"capacity": INFO["capacity"] | {"kv_blocks": 3}})
    scheduler.hear(session_began=1)
    asyncio.run(run())
    assert not any(one.message for one in scheduler.failures().values())
    assert scheduler.rank.status().load.tenants["flood"].requests == 2


@pytest.mark.parametrize("is_called_off", [False, True])
def test_a_drain_is_answered_once_the_last_lease_has_been_fetched(is_called_off):
    scheduler = Scripted()
    scheduler.hear(session_began=1)
    scheduler.submit(1, max_tokens=2, routing={"hand_off": True})
    scheduler.hear(draining=True)
    scheduler.submit(2)
    assert "its worker is draining" in scheduler.failures()[2].message
    asyncio.run(scheduler.draw())
    assert scheduler.told() == ["start_transfer"]
    if is_called_off:
        scheduler.hear(draining=False)
    scheduler.hear(transfer_ended={"id": scheduler.commands[0].start_transfer.id})
    assert scheduler.told()[1:] == ([] if is_called_off else ["drained"])
    assert {command.session for command in scheduler.commands} == {1}


def test_a_lease_that_nobody_fetches_ends_in_time():
    async def run():
        await scheduler.draw()
        await asyncio.sleep(0.01)

    scheduler = Scripted(lease_seconds=0.001)
    scheduler.hear(session_began=1)
    scheduler.submit(1, max_tokens=2, routing={"hand_off": True})
    asyncio.run(run())
    assert scheduler.told() == ["start_transfer", "abort_transfer"]


def test_a_fault_of_the_store_counts_between_sessions_too():
    scheduler = Scripted()
    scheduler.hear(store_failed=True)
    assert scheduler.rank.status().counters.kv_store_errors == 1


def test_a_worker_of_another_protocol_version_is_refused_by_name():
    scheduler, cause = Scripted(), f"its worker has protocol version {PROTOCOL_VERSION + 1},"
    with pytest.raises(HeadwayError, match=cause):
        scheduler.hear(info=INFO | {"protocol_version": PROTOCOL_VERSION + 1})
    assert cause in scheduler.rank.cause  # For the routers.


def test_an_idle_rank_ends_a_wait_for_a_prefix_by_its_alarm():
    """The leader's search is never answered, and a peer asks for a part of its prefix."""

    async def run():
        scheduler = Scripted(overdue_seconds=0.001)
        capacity = {"kv_blocks": 99, "context_length": 300, "vocab_size": 9}
        scheduler.hear(info=INFO | {"capacity": capacity, "has_store": True})
        scheduler.hear(session_began=1)
        scheduler.submit(1, prompt_token_ids=[1] * 200)
        hashes = scheduler.commands[0].find.hashes[:16]
        scheduler.hear(inquiry={"id": 1, "find": {"hashes": hashes, "wait": True}})
        assert scheduler.told() == ["find"]
        answered = asyncio.Event()
        scheduler.rank.watchers.add(lambda: "answer" in scheduler.told() and answered.set())
        await asyncio.wait_for(answered.wait(), 30)

    asyncio.run(run())


@pytest.mark.parametrize(("last", "ids"), [([1], [1, 2]), ([99], [1])])
def test_an_idle_rank_begins_once_a_calls_last_submission_has_come_even_if_it_is_bad(last, ids):
    scheduler = Scripted()
    scheduler.hear(session_began=1)
    first = {"id": 1, "prompt_token_ids": [1], "max_tokens": 1}
    scheduler.stream.on_request(ServeRequest(submit=first, more=True))
    assert not scheduler.batches
    scheduler.submit(2, prompt_token_ids=last)
    assert [batch.sequence_ids for batch in scheduler.batches] == [ids]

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
        self.hear(forward_complete={"session": 1, "step": batch.step, "outcomes": outcomes})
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

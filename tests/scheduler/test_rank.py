"""A scheduler between a scripted router and a scripted worker."""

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
        self.hear(info=INFO)

    def hear(self, **message):
        self.rank.on_worker_message(AttachResponse(**message), WorkerLink([].append, [].append))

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
        scheduler.hear(transfer_ended={"session": 1, "id": 99})
    assert {id: one.in_flight for id, one in scheduler.failures().items()} == {1: True, 2: True}


def test_a_full_queue_refuses_only_a_call_that_is_not_yet_accepted():
    scheduler = Scripted(max_queue=1)
    scheduler.hear(session_began=1)
    for id in (1, 2, 3):
        scheduler.submit(id)
    scheduler.submit(4, accepted=True)
    response = scheduler.stream.take()
    assert [output.id for output in response.outputs] == [3]
    assert (response.prefilling, response.status.load.requests_waiting) == ([1], 2)


def test_a_fault_of_the_store_counts_between_sessions_too():
    scheduler = Scripted()
    scheduler.hear(store_failed=True)
    assert scheduler.rank.status().counters.kv_store_errors == 1


def test_a_worker_of_another_protocol_version_is_refused_by_name():
    with pytest.raises(
        HeadwayError, match=f"its worker has protocol version {PROTOCOL_VERSION + 1},"
    ):
        Scripted().hear(info=INFO | {"protocol_version": PROTOCOL_VERSION + 1})

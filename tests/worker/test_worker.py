"""A worker's threads around its member: what each may rely on, and what it never waits for."""

import threading
from queue import SimpleQueue
from types import SimpleNamespace

import grpc
import pytest

from headway.common.errors import HeadwayError
from headway.common.network import rpc
from headway.common.network.protocol import PROTOCOL_VERSION
from headway.common.network.settings import Links
from headway.v1.exchange_pb2 import Hello, PeerMessage
from headway.v1.exchange_pb2_grpc import (
    ExchangeServicer,
    ExchangeStub,
    add_ExchangeServicer_to_server,
)
from headway.v1.worker_pb2 import CommandRequest
from headway.v1.worker_pb2_grpc import WorkerStub
from headway.worker.group import planner
from headway.worker.group.peers import Peers
from tests.support.in_process import PATIENCE, Ranks, wait_until


@pytest.mark.parametrize(
    ("command", "answer"),
    [
        ({"compile_grammar": {"id": 7, "grammar": 'start: "a"'}}, "grammar_compiled"),
        ({"start_transfer": {"id": 7, "lease": b"key"}}, "transfer_ended"),
    ],
)
def test_a_command_that_is_sent_as_a_session_starts_is_carried_out(tiny_model, command, answer):
    told = SimpleQueue()

    def send(session, **fields):
        WorkerStub(channel).Command(iter([CommandRequest(session=session, **fields)]), PATIENCE)

    def hear(message):
        if message.session_began:
            send(message.session_began, **command)
        told.put(message)

    with Ranks(tiny_model, 1) as ranks, grpc.insecure_channel(ranks.peers[0]) as channel:
        worker = ranks.workers[0]
        ranks.kill_scheduler(0)
        wait_until(lambda: worker._scheduler.stream is None)
        with worker.shared as member:
            worker._scheduler.stream = SimpleNamespace(put=hear)
            member.scheduler_attached()
        send(member.session.id, abort_transfer=7)
        while not (message := told.get(timeout=PATIENCE)).HasField(answer):
            pass
        assert getattr(message, answer).id == 7


def test_steps_go_on_until_the_slowest_member_has_planned(tiny_model, monkeypatch):
    may_plan, make_plan = threading.Event(), planner.make_plan

    def plan_slowly(proposals, *rest):
        if proposals is slow.rounds.to_plan:
            may_plan.wait(PATIENCE)
        return make_plan(proposals, *rest)

    with Ranks(tiny_model, 3) as ranks:
        slow, quick = (ranks.workers[rank].shared.member for rank in range(2))
        ranks.kill_worker(2)
        ranks.wait_ready(2)
        epoch = quick.lockstep.epoch
        monkeypatch.setattr(planner, "make_plan", plan_slowly)
        ranks.callback(may_plan.set)
        ranks.start_worker(2)
        wait_until(lambda: (plan := quick.rounds.plan) and plan.ranks == (0, 1, 2))
        assert ranks.client.complete("hello", max_tokens=20, timeout=PATIENCE / 2).finish_reason
        assert slow.lockstep.epoch == quick.lockstep.epoch == epoch
        may_plan.set()
        ranks.wait_ready(3)


def test_a_peer_of_another_protocol_version_is_refused_by_name(tiny_model):
    hello = PeerMessage(hello=Hello(rank=1, protocol_version=PROTOCOL_VERSION + 1))
    with Ranks(tiny_model, 1) as ranks, grpc.insecure_channel(ranks.peers[0]) as channel:
        with pytest.raises(grpc.RpcError) as refusal:
            next(ExchangeStub(channel).Link(iter([hello])))
        assert ranks.client.complete("hello", max_tokens=1).finish_reason
    assert refusal.value.code() == grpc.StatusCode.FAILED_PRECONDITION
    versions = f"protocol version {PROTOCOL_VERSION + 1}, not {PROTOCOL_VERSION}"
    assert f"rank 1 has {versions}" in refusal.value.details()


def test_a_refusal_by_a_peer_that_states_no_version_is_put_down_to_that():
    class Unversioned(ExchangeServicer):
        def Link(self, requests, context):
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, "group size 2 against 0")

    network = rpc.Network(Links())
    server = network.server(1)
    add_ExchangeServicer_to_server(Unversioned(), server)
    address = network.listen(server, "127.0.0.1", 0)
    server.start()
    shared = SimpleNamespace(member=SimpleNamespace(last_epoch=0))
    once = SimpleNamespace(repeat=lambda dial: dial())
    try:
        with pytest.raises(HeadwayError, match="rank 0 has protocol version 0,"):
            Peers(shared, None, Hello(rank=1), network, None, [address], once).dial_lower_ranks()
    finally:
        server.stop(None).wait()

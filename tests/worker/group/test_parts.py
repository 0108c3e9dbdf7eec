"""The small parts between a worker's threads and its member."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from types import SimpleNamespace

import pytest

from headway.v1.batch_pb2 import Batch
from headway.v1.exchange_pb2 import PeerMessage
from headway.v1.worker_pb2 import AttachResponse
from headway.worker.group.member import CONNECTING, Ends, Member
from headway.worker.group.placement.holdings import Holdings
from headway.worker.group.planner import plan_next_round
from headway.worker.group.shared import SharedMember
from headway.worker.group.traffic import Traffic
from headway.worker.scheduler_link import SchedulerLink
from tests.support.in_process import PATIENCE, wait_until


def lone_member(told, **options):
    """In its first epoch, with a scheduler."""
    ends = Ends(lambda peer, message: None, told.append, itertools.count(1).__next__)
    shared = SharedMember(Member(0, 1, ends))
    with shared as member:
        member.loaded(Holdings(1, 4, range(4), 4), None, **options)
    plan_next_round(shared, spares=0)
    with shared as member:
        member.scheduler_attached()
    return shared


def membership(told):
    return [message.membership for message in told if message.HasField("membership")][-1]


def test_a_wait_ends_with_the_event_that_makes_it_due_or_with_its_time():
    shared = lone_member([])
    with pytest.raises(TimeoutError):
        shared.wait_for(lambda: shared.member.holdings.refusal, 0.001)
    assert not shared._waits
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(shared.wait_for, lambda: shared.member.holdings.refusal, PATIENCE)
        wait_until(lambda: shared._waits)
        for refusal in ("", "unreadable", ""):
            with shared as member:
                member.set_refusal(refusal)
        assert waiting.result() == "unreadable"


def test_a_rank_is_not_ready_and_takes_no_step_until_its_transport_has_connected():
    member = lone_member(told := [], connects=True).member
    member.on_batch(Batch(session=member.session.id, step=1, sequence_ids=[1], token_counts=[1]))
    assert member.own_cause == membership(told).cause == CONNECTING
    assert member.take_step() is None
    member.end_connecting(member.lockstep.epoch, connected=True)
    assert member.own_cause == membership(told).cause == ""
    assert member.take_step().tokens == 1


def test_the_scheduler_hears_of_the_least_step_limit_of_the_linked_peers():
    member = lone_member(told := []).member
    for peer, (limit, least) in enumerate([(0, 0), (64, 64), (32, 32), (128, 32)], start=1):
        member.peer_linked(peer, limit)
        assert membership(told).max_step_tokens == least


def test_the_engine_gets_only_its_own_epoch_and_an_invitation_that_came_before_it():
    traffic = Traffic()
    traffic.outboxes[0] = SimpleQueue()
    invitation, choice = PeerMessage(epoch=2, store_port=9), PeerMessage(epoch=2, segment_choice=0)
    traffic.receive(0, invitation)
    for epoch in (1, 2):
        traffic.follow_epoch(SimpleNamespace(lockstep=SimpleNamespace(epoch=epoch)))
    traffic.receive(0, PeerMessage(epoch=1, segment_choice=1))
    traffic.receive(0, choice)
    traffic.channels.close("there is no more")
    assert [traffic.channels.receive(0) for _ in range(2)] == [invitation, choice]


def test_a_message_of_a_session_that_has_ended_does_not_reach_the_scheduler():
    link, told = SchedulerLink(), []
    link.stream = SimpleNamespace(put=lambda message: told.append(message.mask_ready))
    for session in (1, 2):
        link.put(AttachResponse(session_began=session))
    for session in (1, 2):
        link.tell(session, AttachResponse(mask_ready=session))
    assert told == [0, 0, 2]


def test_no_message_of_a_session_overtakes_its_beginning():
    """A peer's inquiry can come at any time, and the scheduler would drop an early one."""
    link, told = SchedulerLink(), []
    link.stream = SimpleNamespace(put=lambda message: told.append(message.WhichOneof("kind")))

    def inquire(*_):
        if session := link.session:
            link.tell(session, AttachResponse(inquiry={}))

    link.watchers.append(inquire)
    link.put(AttachResponse(session_began=1))
    inquire()
    assert told == ["session_began", "inquiry"]

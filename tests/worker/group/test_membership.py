"""A worker's threads around its member: what each may rely on, and what it never waits for."""

import threading
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from types import SimpleNamespace

import pytest
from prometheus_client import Histogram

from headway.common.network import rpc
from headway.common.network.settings import Links
from headway.engine.emulated import EmptyCache
from headway.engine.sampling.grammars import GrammarStates
from headway.v1.batch_pb2 import Batch
from headway.v1.worker_pb2 import CommandRequest, WorkerInfo
from headway.worker.group import member
from headway.worker.group.membership import Group
from headway.worker.group.placement.holdings import Holdings
from headway.worker.kv.sharing import Sharing
from headway.worker.service import WorkerService
from headway.worker.settings import Storing
from tests.support.cluster import wait_until

PATIENCE = 10


class Worker:
    """One rank of a group in this process. The test plays its scheduler."""

    steps, counts = 100, ()

    def __init__(self, model, rank=0, ranks=1):
        self.group, info = Group(rank, ranks, 0), WorkerInfo(fingerprint={"block_size": 16})
        seconds = Histogram("seconds", "", registry=None)
        sharing = Sharing(self.group, info, Storing(None), rpc.Network(Links()), seconds)
        sharing.transfers.attach(EmptyCache())
        self.told, self.on_session = SimpleQueue(), lambda session: None
        self.service = WorkerService(self.group, sharing, self.told.put)
        grammars = GrammarStates(model)
        self.group.session_watchers.append(grammars.begin_session)
        self.service.open(info, grammars, None)
        self.group.loaded(
            Holdings(1, 4, range(rank * 4 // ranks, (rank + 1) * 4 // ranks), 4), self
        )

    def tokens(self):
        return self.counts

    def attach(self):
        self.group.attach(SimpleNamespace(put=self._hear))
        return self.next("session_began")

    def _hear(self, message):
        if message.session_began:
            self.on_session(message.session_began)
        self.told.put(message)

    def next(self, kind):
        while not (message := self.told.get(timeout=PATIENCE)).HasField(kind):
            pass
        return getattr(message, kind)

    def command(self, session, **fields):
        self.service.Command(iter([CommandRequest(session=session, **fields)]), None)

    def step(self, session, number):
        batch = Batch(session=session, step=number, sequence_ids=[1], token_counts=[1])
        self.group.submit(batch)
        step, channels = self.group.open_step(batch)
        self.group.close_step(step.new_result())
        return channels.epoch


@pytest.mark.parametrize(
    ("command", "answer"),
    [
        ({"compile": {"id": 7, "grammar": 'start: "a"'}}, "compiled"),
        ({"offer": {"id": 7, "key": b"key"}}, "transfer_ended"),
    ],
)
def test_a_command_that_is_sent_as_a_session_starts_is_carried_out(tiny_model, command, answer):
    worker = Worker(tiny_model)
    worker.on_session = lambda session: worker.command(session, **command)
    session = worker.attach()
    worker.command(session, abort=7)
    assert worker.next(answer).id == 7


def link(workers):
    outboxes = [SimpleQueue(), SimpleQueue()]

    def carry(sender):
        while True:
            workers[1 - sender].group.on_peer_message(sender, outboxes[sender].get())

    for rank in range(2):
        workers[rank].group.link(1 - rank, outboxes[rank])
    for rank in range(2):
        threading.Thread(target=carry, args=[rank], daemon=True).start()


def test_steps_go_on_until_the_slowest_member_has_planned(tiny_model, monkeypatch):
    workers = [Worker(tiny_model, rank, 2) for rank in range(2)]
    link(workers)
    sessions = [worker.attach() for worker in workers]
    numbers = iter(range(1, 10**6))
    pool = ThreadPoolExecutor(3)

    def step():
        number = next(numbers)
        steps = [pool.submit(w.step, s, number) for w, s in zip(workers, sessions, strict=True)]
        [epoch] = {one.result(PATIENCE) for one in steps}
        return epoch

    # With this expert in its memory too, rank 1 can take it over in one round.
    first = step()
    workers[1].group._member.holdings.slots[0].append(0)
    workers[0].counts = [[50_000, 50_000, 1, 1]]
    turns, planning, make_plan = threading.Semaphore(1), threading.Event(), member.make_plan

    def make_one_plan(*arguments):
        if not turns.acquire(blocking=False):
            planning.set()
            turns.acquire()
        return make_plan(*arguments)

    monkeypatch.setattr(member, "make_plan", make_one_plan)
    try:
        pool.submit(workers[0].group.review)
        assert planning.wait(PATIENCE)
        assert {step() for _ in range(50)} == {first}
    finally:
        turns.release(100)
    wait_until(lambda: all(w.group._member.lockstep.epoch not in (0, first) for w in workers))
    assert step() != first

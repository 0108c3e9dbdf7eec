"""A whole group's protocol: the real members and dispatchers, with messages delayed at random,
ranks that die, leave and return, links that are cut, and checkpoints that cannot be read."""

import itertools
import random
from collections import Counter, defaultdict, deque
from functools import partial

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from headway.scheduler.policy.dispatch import Dispatcher
from headway.scheduler.settings import Scheduling
from headway.v1.batch_pb2 import Capacity
from headway.worker.group.member import Ends, Member
from headway.worker.group.placement.holdings import FREE, Holdings
from headway.worker.group.placement.plan import make_plan
from tests.support.fake_worker import FakeWorker, expected_output, request, scheduler

SEEN = Counter()
RANKS = st.integers(0, 59)  # Taken modulo the group's size.
LAYERS, EXPERTS = 2, 6
FAULTS = ["die", "cut", "partition", "scheduler", "drain", "leave", "unreadable"]


class Link:
    """Each end comes up, and notices a cut, in its own time."""

    def __init__(self, one, other):
        self.wires = {one: deque(), other: deque()}  # By receiver.
        self.up = set()
        self.cut = False


class Rank:
    """A scheduler and a worker, joined by two queues. A restart makes a new one."""

    steps = 50

    def __init__(self, group, rank):
        self.group, self.rank = group, rank
        self.was_idle = 0  # The epoch of its last step, if that had no tokens.
        self.up, self.down = deque(), deque()
        ends = Ends(self.send, self.up.append, partial(next, group.numbers))
        self.member = Member(rank, group.size, ends)
        share = range(rank * EXPERTS // group.size, (rank + 1) * EXPERTS // group.size)
        self.holdings = Holdings(LAYERS, EXPERTS, share, group.capacity)
        self.memory = {(i, slot): e for i in range(LAYERS) for slot, e in enumerate(share)}
        self.links, self.live = {}, {}
        self.dispatcher = self.step = self.job = self.owed = self.draining = None
        self.is_loaded = self.is_leaving = self.is_unreadable = False
        self.session = 0

    def tokens(self):
        return self.group.load

    def send(self, peer, message):
        self.links[peer].wires[peer].append(message)

    def load(self):
        self.is_loaded = True
        self.member.loaded(self.holdings, self)

    def hear_worker(self):
        message = self.up.popleft()
        kind = message.WhichOneof("kind")
        if kind in ("session_began", "session_ended"):
            SEEN["requests given back"] += len(self.live)
            self.live.clear()
            self.owed = None
            dispatch = "eager" if self.group.eager else "forward-complete"
            core = scheduler(Scheduling(max_step_tokens=4, dispatch=dispatch), 8, 2)
            session = message.session_began
            self.dispatcher = session and Dispatcher(core, session, self.down.append)
        elif kind == "membership":
            self.membership = message.membership
        elif kind == "draining":
            self.owed = message.draining and self.dispatcher.session
        elif kind == "wake":
            formed = len(self.down)
            self.dispatcher.wake(message.wake, 0.0)
            SEEN["crossed wakes"] += len(self.down) == formed
        else:
            for progress in self.dispatcher.complete(message.forward_complete, 0.0):
                assert progress.outcome.token_id == self.live[progress.request.id].pop(0)
                if progress.finish:
                    assert not self.live.pop(progress.request.id)
                    SEEN["finished"] += 1

    def answer_drain(self):
        session, self.owed = self.owed, None
        self.member.on_drained(session)

    def begin(self):
        if self.step is not None or (step := self.member.take_step()) is None:
            return
        self.step, self.epoch = step, self.member.lockstep.epoch
        assert step.token_counts[self.rank] == sum(step.batch.token_counts)
        if not step.tokens and not step.placement.members:
            return
        if not step.tokens:  # Only once, for requests that were to go on and have stopped.
            assert not self.was_idle or self.epoch != self.was_idle, "a step without work"
            SEEN["headers alone"] += 1
        self.was_idle = 0 if step.tokens else self.epoch
        SEEN["batches that follow"] += step.batch.follows
        first = self.group.steps.setdefault((self.epoch, step.number), step)
        assert (first.token_counts, first.placement) == (step.token_counts, step.placement)
        assert step.number == self.group.taken[self.epoch, self.rank] + 1, "skipped or doubled"
        self.group.taken[self.epoch, self.rank] = step.number
        SEEN["empty batches"] += not step.batch.sequence_ids
        SEEN["stand-ins"] += not step.batch.session
        SEEN["shrunken steps"] += len(step.token_counts) < self.group.size

    def can_finish(self):
        """A pass needs every member to have begun it."""
        step, taken = self.step, self.group.taken
        return not step.tokens or all(
            taken[self.epoch, m] >= step.number for m in step.token_counts
        )

    def finish(self):
        step, self.step = self.step, None
        if step.batch.session != self.session:
            self.session, self.model = step.batch.session, FakeWorker(2)
        outline = step.new_result(Capacity(layers=1))
        result = self.model.run(step.batch) if self.session else outline
        result.group_demand.continuing_ranks = outline.group_demand.continuing_ranks
        self.member.end_step(result)

    def break_off(self):
        SEEN["broken steps with work"] += bool(self.step.batch.sequence_ids)
        self.step = None
        self.member.end_step(None, "broken")

    def plan(self):
        proposals = self.member.rounds.to_plan
        self.member.end_planning(proposals, make_plan(proposals, EXPERTS, self.group.spares))

    def take_job(self):
        if (job := self.member.take_job()) is not None:
            self.job = job
            self.memory[job.layer, job.slot] = FREE  # It is being overwritten.
            assert job.slot < self.group.capacity

    def end_job(self):
        job, self.job = self.job, None
        if self.is_unreadable and job.expert != FREE:
            SEEN["refusals"] += 1
            self.member.end_job(job, "unreadable")
        else:
            SEEN["loads" if job.expert != FREE else "releases"] += 1
            self.memory[job.layer, job.slot] = job.expert
            self.member.end_job(job)
        self.take_job()

    def events(self):
        if not self.is_loaded:
            yield self.load
            return
        if self.up:
            yield self.hear_worker
        if self.down and self.member.batch is None:
            yield lambda: self.member.on_batch(self.down.popleft())
        if self.owed and not self.live and self.dispatcher.empty:
            yield self.answer_drain
        if self.step is not None and self.can_finish():
            yield self.finish
        if self.step is not None and self.step.tokens and self.epoch != self.member.lockstep.epoch:
            yield self.break_off
        if self.member.rounds.to_plan is not None:
            yield self.plan
        if self.job is not None:
            yield self.end_job
        elif self.holdings.has_job:
            yield self.take_job
        if self.draining and self.member.is_drained(self.draining):
            yield self.end_drain
        if self.is_leaving and self.member.may_exit:
            yield self.exit

    def end_drain(self):
        SEEN["drained schedulers"] += 1
        self.lose_scheduler()

    def lose_scheduler(self):
        self.member.scheduler_lost()
        self.dispatcher = self.owed = self.draining = None
        for state in (self.up, self.down, self.live):
            state.clear()
        self.group.unattached.add(self.rank)

    def exit(self):
        SEEN["departures"] += 1
        self.group.kill(self.rank)

    def check(self):
        """What a step may read is in memory, and every expert has an owner."""
        lockstep = self.member.lockstep
        placements = [lockstep.placement] * bool(lockstep.epoch)
        placements += [self.step.placement] if self.step is not None and self.step.tokens else []
        for placement in placements:
            assert [len(layer) for layer in placement.layers] == [EXPERTS] * LAYERS
            for index, layer in enumerate(placement.layers):
                for expert, copies in enumerate(layer):
                    assert copies and dict(copies).keys() <= set(placement.members)
                    if self.rank in dict(copies):
                        assert self.memory[index, dict(copies)[self.rank]] == expert
        if lockstep.epoch:
            agreed = self.group.placements.setdefault(lockstep.epoch, lockstep.placement)
            assert agreed == lockstep.placement and self.rank in agreed.members


class Group(RuleBasedStateMachine):
    @initialize(
        size=st.sampled_from([1, 2, 3, 3, 4, 5]),
        spares=st.sampled_from([0, 0, 2, EXPERTS]),
        room=st.sampled_from([0, 1, 2, EXPERTS]),
        eager=st.booleans(),
        rng=st.randoms(use_true_random=True),
    )
    def start(self, size, spares, room, eager, rng):
        self.size, self.spares, self.eager, self.rng = size, spares, eager, rng
        self.capacity = min(EXPERTS, -(-(EXPERTS + spares) // size) + room)
        self.numbers = itertools.count(1)
        self.steps, self.placements, self.taken = {}, {}, defaultdict(int)
        self.load, self.links, self.barred, self.unattached = [], {}, set(), set()
        self.ranks = {rank: Rank(self, rank) for rank in range(size)}
        self.time_passes(rng.choice([10, 2000, 2000]))

    def link_events(self):
        for pair in itertools.combinations(sorted(self.ranks), 2):
            is_free = not any(b in self.ranks[a].links for a, b in (pair, pair[::-1]))
            link = self.links.get(pair)
            if (link is None or link.cut) and is_free and pair not in self.barred:
                yield partial(self.links.__setitem__, pair, Link(*pair))
            for end, peer in (pair, pair[::-1]):
                if link is not None and not link.cut and end not in link.up:
                    yield partial(self.link_up, link, end, peer)
        for rank in self.ranks.values():
            for peer, link in rank.links.items():
                if link.wires[rank.rank]:
                    yield partial(self.deliver, rank, peer)
                if link.cut:
                    yield partial(self.notice_cut, rank, peer)

    def link_up(self, link, end, peer):
        link.up.add(end)
        self.ranks[end].links[peer] = link
        self.ranks[end].member.peer_linked(peer)

    def deliver(self, rank, peer):
        message = rank.links[peer].wires[rank.rank].popleft()
        SEEN["relayed proposals"] += message.HasField("proposal") and message.proposal.rank != peer
        rank.member.on_peer_message(peer, message)

    def notice_cut(self, rank, peer):
        del rank.links[peer]
        rank.member.peer_lost(peer, "cut")

    def events(self):
        """Everything that could happen next."""
        for rank in self.ranks.values():
            rank.begin()
        events = list(self.link_events())
        for rank in self.ranks.values():
            events += rank.events()
            attachable = rank.is_loaded and rank.rank not in self.unattached
            if attachable and not rank.member.session.attached:
                events.append(rank.member.scheduler_attached)
        return events

    def kill(self, rank):
        self.ranks.pop(rank, None)
        for pair, link in self.links.items():
            link.cut |= rank in pair

    def alive(self, rank):
        return self.ranks.get(rank % self.size)

    @rule(count=st.sampled_from([1, 3, 10, 30, 100, 1000]))
    def time_passes(self, count):
        for _ in range(count):
            if not (events := self.events()):
                return
            self.rng.choice(events)()
            for rank in self.ranks.values():
                rank.check()

    @rule(ranks=st.lists(RANKS, min_size=1, max_size=3), wait=st.integers(0, 30))
    def arrive(self, ranks, wait):
        for rank in filter(None, map(self.alive, ranks)):
            if rank.dispatcher:
                prompt, max_tokens = [1] * self.rng.randint(1, 6), self.rng.randint(1, 8)
                new = request(next(self.numbers), prompt, max_tokens)
                rank.live[new.id] = expected_output(prompt, max_tokens)
                rank.dispatcher.submit(new, 0.0)
        self.time_passes(wait)

    @rule(
        fault=st.sampled_from(FAULTS),
        one=RANKS,
        other=RANKS,
        wait=st.sampled_from([0, 5, 20, 50, 300]),
    )
    def strike(self, fault, one, other, wait):
        self.arrive([one, other, other + 1], self.rng.randint(0, 40))
        rank, pair = self.alive(one), tuple(sorted((one % self.size, other % self.size)))
        if rank is None or not rank.is_loaded:
            return
        if fault == "die":
            self.kill(rank.rank)
        elif fault in ("cut", "partition") and pair in self.links:
            self.links[pair].cut = True
            self.barred |= {pair} if fault == "partition" else set()
        elif fault == "scheduler" and rank.member.session.attached:
            rank.lose_scheduler()
        elif fault == "drain" and rank.member.session.id:
            rank.draining = rank.member.session.id
            rank.member.drain(rank.draining, whole_group=bool(other % 2))
        elif fault == "leave":
            rank.is_leaving = True
            rank.member.leave()
        elif fault == "unreadable":
            rank.is_unreadable = True
            if (peer := self.alive(other)) not in (None, rank):  # So that it has to load.
                self.kill(peer.rank)
        self.time_passes(wait)

    @rule(rank=RANKS)
    def repair(self, rank):
        rank %= self.size
        self.barred = {pair for pair in self.barred if rank not in pair}
        self.unattached.discard(rank)
        if rank not in self.ranks:
            self.ranks[rank] = Rank(self, rank)
        elif self.ranks[rank].is_unreadable:
            self.ranks[rank].is_unreadable = False
            self.ranks[rank].member.set_refusal("")

    @rule(rank=RANKS)
    def cancel(self, rank):
        if (rank := self.alive(rank)) and rank.live:
            rank.dispatcher.cancel(rank.live.popitem()[0], 0.0)

    @rule(tidy=st.booleans())
    def load_shifts(self, tidy):
        choices = [0, 100, 1000, 10_000]
        self.load = [self.rng.choices(choices, k=EXPERTS) for _ in range(LAYERS)]
        for rank in self.ranks.values():
            rank.member.review()
            if tidy:
                rank.holdings.tidy()

    @invariant()
    def one_batch_in_flight(self):
        for rank in self.ranks.values():
            assert max(Counter(batch.session for batch in rank.down).values(), default=0) <= 1

    def settle(self):
        self.time_passes(30_000)
        assert not self.events(), "the group never fell quiet"
        for rank in self.ranks.values():
            assert not rank.live, "deadlock"
            assert not rank.draining, "its drain never ended"
            assert not rank.is_leaving or not rank.member.last_epoch, "it could not leave"

    def teardown(self):
        if not hasattr(self, "ranks"):
            return
        self.settle()  # With whatever is still broken.
        for rank in self.ranks.values():
            can_go_alone = self.capacity == EXPERTS and not rank.holdings.refusal
            if rank.member.last_epoch and can_go_alone:
                assert rank.member.lockstep.epoch, "it had the memory to go on"
        while len(self.ranks) < self.size or any(r.is_leaving for r in self.ranks.values()):
            for rank in range(self.size):
                self.repair(rank)
            self.settle()
        for rank in range(self.size):
            self.repair(rank)
        self.settle()
        self.arrive(range(self.size), 0)
        self.settle()

        ranks = self.ranks.values()
        [epoch] = {rank.member.lockstep.epoch for rank in ranks}
        placement = self.placements[epoch]
        assert placement.members == tuple(range(self.size))
        assert not any(rank.member.session.drained for rank in ranks), "a drain was not lifted"
        assert {(r.membership.epoch, r.membership.cause) for r in ranks} == {(epoch, "")}
        assert len({self.taken[epoch, rank] for rank in range(self.size)}) == 1
        assert all(rank.dispatcher.scheduler.pool.in_use == 0 for rank in ranks)
        if self.capacity == EXPERTS:
            due = min(EXPERTS + self.spares, EXPERTS * self.size)
            assert [sum(map(len, layer)) for layer in placement.layers] == [due] * LAYERS


@pytest.mark.thorough
def test_group():
    Group.TestCase.settings = settings(max_examples=250, stateful_step_count=30)
    Group.TestCase().runTest()
    print(SEEN)
    assert len(SEEN) == 15 and min(SEEN.values()) > 10, SEEN


@pytest.mark.parametrize("seed", range(4))
def test_moving_experts_breaks_no_step(seed):
    group = Group()
    group.start(size=2 + seed % 2, spares=0, room=2, eager=False, rng=random.Random(seed))
    for _ in range(60):
        group.load_shifts(tidy=True)
        for _ in range(100):
            if not any(rank.live for rank in group.ranks.values()):
                group.arrive(range(group.size), 0)
            group.time_passes(1)
            for rank in group.ranks.values():
                assert rank.break_off not in rank.events()
    assert len({epoch for epoch, _ in group.steps}) > 10

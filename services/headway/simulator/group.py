"""A group's workers: the real protocol, with waits in place of forward passes and loading."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache, partial

from headway.engine.step import Step
from headway.engine.token_counter import TokenCounter
from headway.simulator.clock import Clock
from headway.simulator.experts import SimulatedExperts, SimulatedLoad
from headway.simulator.settings import Simulating
from headway.v1.batch_pb2 import Batch
from headway.v1.exchange_pb2 import PeerMessage
from headway.v1.worker_pb2 import AttachResponse
from headway.worker.group.member import Ends, Member
from headway.worker.group.placement.holdings import FREE, Job
from headway.worker.group.placement.plan import make_plan

Listener = Callable[[AttachResponse], None]
Messages = list[tuple[int, PeerMessage]]  # Each with the rank that it is for.


@dataclass(eq=False)
class _Worker:
    rank: int
    member: Member
    load: SimulatedLoad
    model: TokenCounter = field(default_factory=lambda: TokenCounter(token=0))
    step: Step | None = None  # The one that it has taken,
    epoch: int = 0  # and in which epoch.


class SimulatedGroup:
    def __init__(self, number: int, clock: Clock, simulating: Simulating, size: int) -> None:
        self._clock = clock
        self._simulating = simulating
        self._size = size
        self._delay = simulating.message_ms / 1e3
        self._experts = SimulatedExperts(simulating, size)
        self._cost_of = lru_cache(1)(self._experts.cost)
        self._nonces = itertools.count((number << 32) + 1)  # Groups need different epochs.
        self._workers: dict[int, _Worker] = {}
        self._outbox: Messages = []  # Of the member that was called last.
        self._stepping: dict[tuple[int, int], list[tuple[_Worker, Step]]] = {}  # By epoch and step.
        self._ended = 0.0  # When the latest step did.
        self._review_at = simulating.rebalance_seconds

    def start(self, rank: int, scheduler: Listener) -> None:
        ends = Ends(
            to_peer=lambda peer, message: self._outbox.append((peer, message)),
            to_scheduler=lambda message: self._clock.after(self._delay, scheduler, message),
            draw_nonce=partial(next, self._nonces),
        )
        member = Member(rank, self._size, ends)
        worker = _Worker(rank, member, SimulatedLoad(self._experts.shares))
        for peer in self._workers.values():
            member.peer_linked(peer.rank)
            peer.member.peer_linked(rank)
            self._follow(peer)
        self._workers[rank] = worker
        load = worker.load if self._simulating.rebalance_seconds else None
        member.loaded(self._experts.first_holdings(rank), load)
        member.scheduler_attached()
        self._follow(worker)

    def kill(self, rank: int) -> None:
        del self._workers[rank]
        for worker in self._workers.values():
            worker.member.peer_lost(rank, "killed")
            self._follow(worker)

    def on_batch(self, rank: int, batch: Batch) -> None:
        if (worker := self._workers.get(rank)) is not None:
            worker.member.on_batch(batch)
            self._follow(worker)

    def _is_alive(self, worker: _Worker) -> bool:
        return self._workers.get(worker.rank) is worker

    def _follow(self, worker: _Worker) -> None:
        """Does what a worker's threads would after an event."""
        member = worker.member
        while (proposals := member.rounds.to_plan) is not None:
            plan = make_plan(proposals, member.holdings.experts, self._simulating.redundant_experts)
            member.end_planning(proposals, plan)
        if worker.step is not None and worker.step.tokens and worker.epoch != member.lockstep.epoch:
            self._stepping.pop((worker.epoch, worker.step.number), None)
            worker.step = None
            member.end_step(None)
        if (step := member.take_step()) is not None:
            self._take(worker, step)
        if member.holdings.has_job and not member.holdings.is_busy:
            self._take_job(worker)
        if self._outbox:  # They travel as one event: a step of 256 ranks has 65,280 headers.
            self._clock.after(self._delay, self._deliver, worker, self._outbox)
            self._outbox = []

    def _deliver(self, sender: _Worker, messages: Messages) -> None:
        if not self._is_alive(sender):
            return
        for peer, message in messages:
            if (worker := self._workers.get(peer)) is not None:
                worker.member.on_peer_message(sender.rank, message)
                self._follow(worker)

    def _take(self, worker: _Worker, step: Step) -> None:
        worker.step = step
        worker.epoch = worker.member.lockstep.epoch
        if not step.tokens:
            self._clock.after(0.0, self._complete, [(worker, step)], 0.0, 0.0)
            return
        taken = self._stepping.setdefault((worker.epoch, step.number), [])
        taken.append((worker, step))
        if len(taken) == len(step.token_counts):  # The first exchange waits for the last member.
            del self._stepping[worker.epoch, step.number]
            seconds = self._cost_of(step.placement).seconds([*step.token_counts.values()])
            gap_seconds = self._clock.now - self._ended if step.number > 1 else 0.0
            self._clock.after(seconds, self._complete, taken, seconds, gap_seconds)

    def _complete(self, taken: list[tuple[_Worker, Step]], seconds: float, gap: float) -> None:
        simulating = self._simulating
        for worker, step in sorted(taken, key=lambda pair: pair[0].rank):
            if worker.step is not step or not self._is_alive(worker):
                continue
            self._ended = self._clock.now
            worker.load.steps += 1
            tokens = step.token_counts[worker.rank]
            worker.load.choices += tokens * simulating.expert_share * simulating.experts
            result = worker.model.run(step)
            result.seconds = seconds
            result.gap_seconds = gap
            worker.step = None
            worker.member.end_step(result)
            self._follow(worker)
        if simulating.expert_skew and 0 < self._review_at <= self._clock.now:
            self._review_at = self._clock.now + simulating.rebalance_seconds
            self._review()

    def _review(self) -> None:
        for worker in self._workers.values():
            worker.member.review()
            worker.load.forget_half()
            self._follow(worker)

    def _take_job(self, worker: _Worker) -> None:
        if (job := worker.member.take_job()) is not None:
            seconds = 0.0 if job.expert == FREE else self._simulating.expert_load_ms / 1e3
            self._clock.after(seconds, self._end_job, worker, job)

    def _end_job(self, worker: _Worker, job: Job) -> None:
        if self._is_alive(worker):
            worker.member.end_job(job)
            self._take_job(worker)
            self._follow(worker)

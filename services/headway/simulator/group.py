"""A group's workers: the real protocol, with waits in place of forward passes and loading."""

import itertools
from collections.abc import Callable, Container
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial

from headway.common.steps.deals import make_deals
from headway.engine.step import Step
from headway.engine.token_counter import TokenCounter
from headway.simulator.clock import Clock
from headway.simulator.experts import SimulatedExperts, SimulatedLoad
from headway.simulator.lockstep import BundledLockstep
from headway.simulator.settings import Simulating
from headway.v1.batch_pb2 import Batch, ForwardComplete
from headway.v1.exchange_pb2 import PeerMessage, StepHeader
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
    lockstep: BundledLockstep  # The member's.
    load: SimulatedLoad
    model: TokenCounter = field(default_factory=lambda: TokenCounter(token=0))
    step: Step | None = None  # The one that it has taken,
    epoch: int = 0  # and in which epoch, or 0 if the step is its alone.


class SimulatedGroup:
    def __init__(self, number: int, clock: Clock, simulating: Simulating, size: int) -> None:
        self._clock = clock
        self._simulating = simulating
        self._size = size
        self._model = simulating.capacity
        self._sharing = simulating.sharing
        self._delay = simulating.message_ms / 1e3
        self._experts = SimulatedExperts(simulating, size)
        self._cost_of = lru_cache(1)(self._experts.cost)
        self._nonces = itertools.count((number << 32) + 1)  # Groups need different epochs.
        self._workers: dict[int, _Worker] = {}
        self._outbox: Messages = []  # Of the member that was called last.
        self._announced: dict[tuple[int, int], dict[int, StepHeader]] = {}  # By epoch and step.
        self._stepping: dict[tuple[int, int], list[tuple[_Worker, Step]]] = {}  # Likewise.
        self._ended = 0.0  # When the latest step did.
        self._review_at = simulating.rebalance_seconds

    def start(self, rank: int, scheduler: Listener) -> None:
        ends = Ends(
            to_peer=lambda peer, message: self._outbox.append((peer, message)),
            to_scheduler=lambda message: self._clock.after(self._delay, scheduler, message),
            draw_nonce=partial(next, self._nonces),
        )
        member = Member(rank, self._size, ends)
        member.lockstep = lockstep = BundledLockstep(rank, ends.to_peer, self._announce)
        worker = _Worker(rank, member, lockstep, SimulatedLoad(self._experts.shares))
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
        if worker.step is not None and worker.epoch not in (0, member.lockstep.epoch):
            self._stepping.pop((worker.epoch, worker.step.number), None)
            worker.step = None
            member.end_step(None)
        if (step := member.take_step()) is not None:
            self._take(worker, step)
        if member.holdings.has_job and not member.holdings.is_busy:
            self._take_job(worker)
        if self._outbox:
            self._clock.after(self._delay, self._deliver, worker, self._outbox)
            self._outbox = []

    def _deliver(self, sender: _Worker, messages: Messages) -> None:
        if not self._is_alive(sender):
            return
        for peer, message in messages:
            if (worker := self._workers.get(peer)) is not None:
                worker.member.on_peer_message(sender.rank, message)
                self._follow(worker)

    def _announce(self, rank: int, message: PeerMessage, members: tuple[int, ...]) -> None:
        key = message.epoch, message.header.step
        headers = self._announced.setdefault(key, {})
        headers[rank] = message.header
        if len(headers) == 1:
            self._clock.after(self._delay, self._open, rank, message, members, headers)
        if len(headers) == len(members):
            self._clock.after(self._delay, self._agree, message.epoch, self._announced.pop(key))

    def _open(
        self, sender: int, message: PeerMessage, members: tuple[int, ...], sent: Container[int]
    ) -> None:
        """The first header of a step reaches the members that have not sent theirs."""
        for rank in members:
            if (worker := self._workers.get(rank)) is not None and rank not in sent:
                worker.member.on_peer_message(sender, message)
                self._follow(worker)

    def _agree(self, epoch: int, headers: dict[int, StepHeader]) -> None:
        for rank in headers:
            if (worker := self._workers.get(rank)) is not None:
                worker.lockstep.on_headers(epoch, headers)
                self._follow(worker)

    def _take(self, worker: _Worker, step: Step) -> None:
        is_shared = len(step.headers) > 1 or step.tokens
        worker.step = step
        worker.epoch = worker.lockstep.epoch if is_shared else 0
        if not is_shared:
            self._clock.after(0.0, self._complete, [(worker, step)], step.new_result(self._model))
            return
        taken = self._stepping.setdefault((worker.epoch, step.number), [])
        taken.append((worker, step))
        if len(taken) == len(step.headers):  # The first exchange waits for the last member.
            del self._stepping[worker.epoch, step.number]
            if self._sharing:
                step = replace(step, deals=make_deals(step.running, *self._sharing))
            outline = step.new_result(self._model)
            outline.seconds = self._cost_of(step.placement).seconds(outline.work)
            outline.gap_seconds = self._clock.now - self._ended if step.number > 1 else 0.0
            self._clock.after(outline.seconds, self._complete, taken, outline)

    def _complete(self, taken: list[tuple[_Worker, Step]], outline: ForwardComplete) -> None:
        """`outline` has what the ranks' results have in common."""
        simulating = self._simulating
        counts_as_load = taken[0][1].counts_as_load  # The same for every member.
        for worker, step in sorted(taken, key=lambda pair: pair[0].rank):
            if worker.step is not step or not self._is_alive(worker):
                continue
            self._ended = self._clock.now
            worker.load.steps += counts_as_load
            tokens = _mean_tokens(step.headers[worker.rank], outline, simulating.layers)
            worker.load.choices += tokens * simulating.expert_share * simulating.experts
            result = ForwardComplete()
            result.CopyFrom(outline)
            result.session = step.batch.session
            result.step = step.batch.step
            worker.model.run(step.batch, result, simulating.layers)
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


def _mean_tokens(header: StepHeader, result: ForwardComplete, layers: int) -> float:
    """Those that a rank had in a step, as a mean over the layers."""
    if result.slice_put_off or not header.HasField("slice"):
        return header.tokens
    sliced = header.slice
    return header.tokens + sliced.tokens * (sliced.end_layer - sliced.first_layer) / layers

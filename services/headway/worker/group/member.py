"""One worker's part in its group: all that it decides. No I/O, clock or thread.

Each event changes some state, and then `_advance` does whatever follows from the state.
"""

import hashlib
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from headway.engine.step import Placement, ProtocolError, Step
from headway.v1.batch_pb2 import Batch, ForwardComplete
from headway.v1.exchange_pb2 import Join, LayerExperts, PeerMessage
from headway.v1.worker_pb2 import AttachResponse, Membership
from headway.worker.group.lockstep import Lockstep
from headway.worker.group.placement.holdings import Holdings, Job
from headway.worker.group.placement.plan import Pause, Plan, make_plan
from headway.worker.group.rounds import Rounds
from headway.worker.group.session import Session

MAX_BREAKS = 4  # Of the steps of one batch. Its requests may be the cause, so they go back.


class Load(Protocol):
    """The experts that this rank's recent tokens chose."""

    @property
    def steps(self) -> int: ...

    def tokens(self) -> Sequence[Sequence[int]]:
        """By layer, and then by expert. It may be empty."""


class Ends(NamedTuple):
    to_peer: Callable[[int, PeerMessage], None]
    to_scheduler: Callable[[AttachResponse], None]
    draw_nonce: Callable[[], int]  # Never 0.


class Planning(NamedTuple):
    """The slow part of a round. It shares nothing with its member, so any thread may run it."""

    proposals: list[Join]
    experts: int
    spares: int

    def run(self, pause: Pause = lambda: None) -> Plan:
        return make_plan(self.proposals, self.experts, self.spares, pause)


class _Stance(NamedTuple):
    """The part of a proposal whose every change calls for a new round."""

    leaving: bool
    drains_group: bool
    drained: bool
    refusal: str


class Member:
    def __init__(self, rank: int, ranks: int, spares: int, ends: Ends) -> None:
        self._rank = rank
        self._ranks = ranks
        self._spares = spares
        self._draw_nonce = ends.draw_nonce
        self._rounds = Rounds(rank, ends.to_peer)
        self.lockstep = Lockstep(rank, ends.to_peer)
        self.session = Session(ends.to_scheduler)
        self.holdings = Holdings(0, 0, (), 0)
        self._load: Load | None = None
        self._loaded = False
        self._linked: set[int] = set()
        self._losses: dict[int, str] = {}  # How each absent peer was lost.
        self._has_met_veteran = False  # A rank that has been in an epoch, itself included.

        self._stance = _Stance(False, False, False, "")  # As last proposed.
        self._proposed_from = Placement(())  # That of the epoch which it last proposed from.
        self.planning: Planning | None = None  # Of the present round, until `end_planning`.
        self._next_plan: tuple[Plan, list[Join]] | None = None  # Until the others have theirs.
        self._complete_round = -1
        self.plan: Plan | None = None  # Of the last round that came to an end.
        self._planned_round = -1
        self._planned_epoch = 0
        self._is_pending = False  # Whether the plan waits for the end of a step.
        self._last_epoch = 0

        self.batch: Batch | None = None  # Kept until its step completes.
        self._step: Step | None = None  # The one that is running. It may outlast its epoch.
        self._breaks = 0
        self._loading = False
        self._leaving = False
        self._drained_session = 0  # The session whose scheduler asked for a drain.
        self._drains_group = False

    @property
    def cause(self) -> str:
        """Why the group can run no step; empty if it can."""
        plan = self.plan
        if plan is None:
            return "the group has not formed yet"
        if plan.placement is not None:
            return "" if self._rank in plan.placement.members else "it has left its group"
        lost = self.absences() or "some experts have no owner"
        if plan.obstacle:
            return f"{lost}; the missing experts have no owner, since {plan.obstacle}"
        return f"{lost}; the other ranks are loading the missing experts"

    @property
    def has_formed(self) -> bool:
        return bool(self._last_epoch)

    @property
    def may_exit(self) -> bool:
        """After `leave`: whether its requests have ended, and the others can do without it."""
        if self.plan is None:
            return True
        return self._rank in self.plan.released and not self._is_pending

    @property
    def must_stand_in(self) -> bool:
        """Whether `batch` is an empty one of its own, for want of a session."""
        return self.batch is not None and not self.batch.session

    def absences(self) -> str:
        """What became of each rank that the plan lacks."""
        present = self.plan.ranks if self.plan else ()
        absent = [rank for rank in range(self._ranks) if rank not in present]
        causes = [self._losses.get(rank, f"rank {rank} is out of reach") for rank in absent[:3]]
        return ", ".join(causes) + (f" and {len(absent) - 3} more" if absent[3:] else "")

    def loaded(self, holdings: Holdings, load: Load | None = None) -> None:
        self.holdings = holdings
        self._load = load
        self._loaded = True
        for peer in self._linked:
            self._rounds.greet(peer)
        self._advance()

    def peer_linked(self, peer: int) -> None:
        self._linked.add(peer)
        if self._loaded:
            self._rounds.greet(peer)

    def peer_lost(self, peer: int, cause: str) -> None:
        self._linked.discard(peer)
        self._losses[peer] = cause
        self._rounds.lose(peer)
        self.lockstep.peer_lost(peer)
        self._advance()

    def on_peer_message(self, peer: int, message: PeerMessage) -> None:
        kind = message.WhichOneof("kind")
        if kind == "header":
            self.lockstep.on_header(peer, message.header)
            self._ask_for_batch()
            return
        if kind == "join":
            self._losses.pop(peer, None)
            self._has_met_veteran |= bool(message.join.group_size)
            self._rounds.on_join(peer, message.join)
        elif kind == "planned":
            self._rounds.on_planned(peer, message.planned)
        elif kind == "leave":
            self.lockstep.on_leave(message.leave)
        self._advance()

    def scheduler_attached(self) -> None:
        self.session.attach()
        self._describe()
        self._advance()

    def scheduler_lost(self) -> None:
        self.session.detach()
        self._advance()

    def on_batch(self, batch: Batch) -> None:
        if not self.session.accepts(batch):
            return
        if self.batch is not None:
            raise ProtocolError(f"a second batch came for step {batch.step}")
        self.batch = batch

    def take_step(self) -> Step | None:
        """The step of `batch`, once every member has a batch for it. `end_step` must follow."""
        if self.batch is None or self._step is not None:
            return None
        if self.batch.sequence_ids or self.lockstep.opened:
            self._step = self.lockstep.take_step(self.batch)
        else:  # The step that it was formed for has gone, with its epoch.
            self._step = Step(self.batch, {self._rank: 0})
        return self._step

    def end_step(self, result: ForwardComplete | None, cause: str = "") -> None:
        """With no result, the step broke for this `cause`, and its batch will run again."""
        assert self._step is not None
        was_shared = bool(self._step.tokens)
        self._step = None
        if result is None:
            self.lockstep.leave()
            self._breaks += 1
            if self._breaks >= MAX_BREAKS:
                self.session.end(f"a step broke {MAX_BREAKS} times; the last time: {cause}")
        else:
            self._drop_batch()
            self.session.complete(result)
            if was_shared:
                self.lockstep.complete()
        self._advance()

    def leave_epoch(self, epoch: int) -> None:
        """Its transport could not connect in this epoch, and gets another."""
        if epoch == self.lockstep.epoch:
            self.lockstep.leave()
            self._advance()

    def end_planning(self, planning: Planning, plan: Plan) -> None:
        if planning is self.planning:
            self.planning = None
            self._next_plan = plan, planning.proposals
            self._rounds.announce_plan(plan.ranks)
            self._advance()

    def take_job(self) -> Job | None:
        job = self.holdings.take_job()
        self._loading = job is not None
        self._advance()
        return job

    def end_job(self, job: Job, refusal: str = "") -> None:
        self._loading = False
        if refusal:
            self.holdings.refuse(refusal)
        else:
            self.holdings.finish(job)
        self._advance()

    def set_refusal(self, refusal: str) -> None:
        self.holdings.refuse(refusal)
        self._advance()

    def review(self) -> None:
        """Has the group look at its load again. One member asks for them all."""
        is_settled = self.lockstep.epoch and self._rounds.number == self._planned_round
        if is_settled and self._rank == self.lockstep.placement.members[0]:
            self._rounds.start_next()
            self._advance()

    def drain(self, session: int, *, whole_group: bool) -> None:
        """For a scheduler that is about to exit."""
        if session and session == self.session.id:
            self._drained_session = session
            self._drains_group |= whole_group
            self._advance()

    def is_drained(self, session: int) -> bool:
        """After `drain`."""
        if not session or session != self.session.id:
            return True
        if self._drains_group:
            return self.plan is not None and self.plan.is_drained
        return self.session.drained

    def on_drained(self, session: int) -> None:
        self.session.on_drained(session)
        self._advance()

    def leave(self) -> None:
        """For a worker that is about to exit."""
        self._leaving = True
        self._advance()

    def _advance(self) -> None:
        if not self._loaded:
            return
        while True:
            self._follow_rounds()
            self._follow_session()
            if not self._needs_round():
                return
            self._rounds.start_next()

    def _follow_rounds(self) -> None:
        rounds = self._rounds
        if rounds.number != self._planned_round:
            self._is_pending = False
            self.holdings.pause()
            sees_all = rounds.sees.bit_count() == self._ranks
            if not rounds.proposed and (sees_all or self._has_met_veteran):
                self._propose()
            self._follow_planning()
        if self._is_pending and self._step is None:
            self._enter()

    def _follow_planning(self) -> None:
        """Steps go on meanwhile. A member that acted on its plan before the others had theirs
        would stop those steps, and keep everybody waiting for the slowest planner."""
        rounds = self._rounds
        if rounds.number != self._complete_round:
            self.planning = None
            self._next_plan = None
            if rounds.complete:
                self._complete_round = rounds.number
                self.planning = Planning(rounds.clique(), self.holdings.experts, self._spares)
        elif self._next_plan is not None and rounds.have_planned(self._next_plan[0].ranks):
            self._adopt(*self._next_plan)
            self._next_plan = None

    def _needs_round(self) -> bool:
        if not self._rounds.proposed:
            return False
        if self._present_stance() != self._stance:
            return True
        if self._rounds.number != self._planned_round or self._is_pending:
            return False
        has_loaded = self.holdings.changed and not (self._loading or self.holdings.has_job)
        return has_loaded or self.lockstep.epoch != self._planned_epoch

    def _present_stance(self) -> _Stance:
        with_group = self._leaving or (self.plan is not None and self.plan.drains_group)
        drained = with_group and self.session.drained
        return _Stance(self._leaving, self._drains_group, drained, self.holdings.refusal)

    def _propose(self) -> None:
        holdings = self.holdings
        self._stance = self._present_stance()
        self._proposed_from = self.lockstep.placement
        holdings.changed = False
        join = Join(
            nonce=self._draw_nonce(),
            epoch=self.lockstep.epoch,
            group_size=len(self.lockstep.placement.members),
            capacity=holdings.capacity,
            steps=self._load.steps if self._load else 0,
            **self._stance._asdict(),
        )
        tokens = self._load.tokens() if self._load else ()
        for index, (slots, wanted) in enumerate(zip(holdings.slots, holdings.wanted, strict=True)):
            counts = tokens[index] if tokens else ()
            join.layers.append(LayerExperts(held=slots, wanted=sorted(wanted), tokens=counts))
        self._rounds.propose(join)

    def _adopt(self, plan: Plan, proposals: list[Join]) -> None:
        self.plan = plan
        self._planned_round = self._rounds.number
        self.holdings.wanted = self.plan.wanted[self._rank]
        placement, epochs = self.plan.placement, {one.epoch for one in proposals}
        if placement is None or self._rank not in placement.members:
            self._planned_epoch = 0
            self._is_pending = True
        elif len(epochs) == 1 and 0 not in epochs and placement == self._proposed_from:
            self._planned_epoch = proposals[0].epoch
            self.holdings.resume(placement.experts_of(self._rank))
            self._describe()
        else:
            nonces = [one.nonce for one in proposals if one.rank in placement.members]
            digest = hashlib.sha256(repr((nonces, placement)).encode()).digest()
            self._planned_epoch = int.from_bytes(digest[:8]) or 1
            self._is_pending = True

    def _enter(self) -> None:
        assert self.plan is not None
        self._is_pending = False
        self.lockstep.leave()
        if self._planned_epoch and self.plan.placement is not None:
            self.lockstep.enter(self._planned_epoch, self.plan.placement)
            self._last_epoch = self._planned_epoch
            self._has_met_veteran = True
            self.holdings.resume(self.plan.placement.experts_of(self._rank))
        else:
            self.holdings.resume(self.holdings.wanted)
        if self.plan.obstacle:
            self.session.end(self.cause)
        self._describe()

    def _describe(self) -> None:
        members = len(self.lockstep.placement.members) if not self.cause else 0
        self.session.describe(
            Membership(
                epoch=self._last_epoch,
                ranks=members,
                configured_ranks=self._ranks,
                cause=self.cause,
            )
        )

    def _follow_session(self) -> None:
        session = self.session
        is_awaited = self._step is not None or self.lockstep.announced
        if self.batch is not None and not session.id and not is_awaited:
            self._drop_batch()
        can_begin = session.attached and self.lockstep.epoch and not self._leaving
        if can_begin and not session.id and self.batch is None:
            session.begin(self._draw_nonce())
        asked = bool(session.id) and session.id == self._drained_session
        self._drains_group &= asked
        with_group = self.plan is not None and self.plan.drains_group
        session.set_draining(asked or self._leaving or with_group)
        self._ask_for_batch()

    def _ask_for_batch(self) -> None:
        if self.batch is not None or not self.lockstep.opened:
            return
        if self.session.id:
            self.session.wake()
        else:
            self.batch = Batch()

    def _drop_batch(self) -> None:
        self.batch = None
        self._breaks = 0

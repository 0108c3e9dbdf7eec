"""One worker's part in its group: all that it decides. No I/O, clock or thread.

Each event changes some state, and then `_advance` does whatever follows from the state.
"""

import hashlib
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from headway.engine.step import Placement, ProtocolError, Step, header_of
from headway.v1.batch_pb2 import Batch, ForwardComplete
from headway.v1.exchange_pb2 import Experts, LayerExperts, PeerMessage, Proposal, Stance
from headway.v1.worker_pb2 import AttachResponse, Membership
from headway.worker.group.lockstep import Lockstep
from headway.worker.group.placement.holdings import Holdings, Job
from headway.worker.group.placement.plan import Plan
from headway.worker.group.rounds import Rounds
from headway.worker.group.session import Session

MAX_BREAKS = 4  # Of the steps of one batch. Its requests may be the cause, so they go back.
CONNECTING = "its collective group is forming"


class Load(Protocol):
    """The experts that this rank's recent tokens chose."""

    steps: int

    def tokens(self) -> Sequence[Sequence[int]]:
        """By layer, and then by expert. It may be empty."""


class Ends(NamedTuple):
    to_peer: Callable[[int, PeerMessage], None]
    to_scheduler: Callable[[AttachResponse], None]
    draw_nonce: Callable[[], int]  # Never 0.


class Member:
    def __init__(self, rank: int, ranks: int, ends: Ends) -> None:
        self._rank = rank
        self.ranks = ranks
        self._draw_nonce = ends.draw_nonce
        self.rounds = Rounds(rank, ends.to_peer)
        self.lockstep = Lockstep(rank, ends.to_peer)
        self.session = Session(ends.to_scheduler)
        self.holdings = Holdings(0, 0, (), 0)
        self._load: Load | None = None
        self._loaded = False
        self._linked: dict[int, int] = {}  # Each peer's max_step_tokens, or 0.
        self._losses: dict[int, str] = {}  # How each absent peer was lost.
        self._has_met_veteran = False  # A rank that has been in an epoch, itself included.

        self._stance = Stance()  # As last proposed.
        self._proposed_from = Placement(())  # That of the epoch which it last proposed from.
        self.plan: Plan | None = None  # Of the last round that came to an end.
        self._planned_round = -1
        self._planned_epoch = 0
        self._is_pending = False  # Whether the plan waits for the end of a step.
        self.last_epoch = 0  # 0 until the group has formed.
        self._connected_epoch: int | None = None  # None if its transport needs no connecting.

        self.batch: Batch | None = None  # Kept until its step completes.
        self._step: Step | None = None  # The one that is running. It may outlast its epoch.
        self._breaks = 0
        self._leaving = False

    @property
    def standing(self) -> object:
        """It changes whenever the plan, the epoch or `own_cause` does."""
        epoch, session = self.lockstep.epoch, self.session.id
        return self._planned_round, epoch, session, self._connected_epoch, self._leaving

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
    def own_cause(self) -> str:
        """Why this rank can take no request; empty if it can."""
        if self._leaving:
            return "it is shutting down"
        own = CONNECTING if self.is_connecting else "" if self.session.id else "it has no scheduler"
        return self.cause or own

    @property
    def is_connecting(self) -> bool:
        connected = self._connected_epoch
        return connected is not None and self.lockstep.epoch not in (0, connected)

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
        absent = [rank for rank in range(self.ranks) if rank not in present]
        causes = [self._losses.get(rank, f"rank {rank} is out of reach") for rank in absent[:3]]
        return ", ".join(causes) + (f" and {len(absent) - 3} more" if absent[3:] else "")

    def loaded(self, holdings: Holdings, load: Load | None, *, connects: bool = False) -> None:
        """With `connects`, the rank is not ready in an epoch until `end_connecting`."""
        self.holdings = holdings
        self._connected_epoch = 0 if connects else None
        self._load = load
        self._loaded = True
        for peer in self._linked:
            self.rounds.greet(peer)
        self._advance()

    def peer_linked(self, peer: int, max_step_tokens: int = 0) -> None:
        self._linked[peer] = max_step_tokens
        self._describe()
        if self._loaded:
            self.rounds.greet(peer)

    def peer_lost(self, peer: int, cause: str) -> None:
        self._linked.pop(peer, None)
        self._losses[peer] = cause
        self.rounds.lose(peer)
        self.lockstep.peer_lost(peer)
        self._advance()

    def on_peer_message(self, peer: int, message: PeerMessage) -> None:
        kind = message.WhichOneof("kind")
        if kind == "header":
            self.lockstep.on_header(peer, message.epoch, message.header)
            self._ask_for_batch()
            return
        if kind == "loaded":
            self._losses.pop(peer, None)
            self.rounds.on_loaded(peer, message.loaded)
        elif kind == "proposal":
            self._has_met_veteran |= bool(message.proposal.members)
            self.rounds.on_proposal(peer, message.proposal)
        elif kind == "planned":
            self.rounds.on_planned(peer, message.planned)
        elif kind == "left":
            self.lockstep.on_left(message.epoch, message.left)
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
        if self.batch is None or self._step is not None or self.is_connecting:
            return None
        # A rank whose chunk waits for its peers' slices opens the step too.
        opens = self.batch.sequence_ids or self.batch.demand.prefill_tokens or self.batch.follows
        if opens or self.lockstep.opened:
            self._step = self.lockstep.take_step(self.batch)
        else:  # The step that it was formed for has gone, with its epoch.
            self._step = Step(self.batch, {self._rank: header_of(self.batch)})
        return self._step

    def end_step(self, result: ForwardComplete | None, cause: str = "") -> None:
        """With no result, the step broke for this `cause`, and its batch will run again."""
        assert self._step is not None
        self._step = None
        if result is None:
            self.lockstep.leave()
            self._breaks += 1
            if self._breaks >= MAX_BREAKS:
                self.session.end(f"a step broke {MAX_BREAKS} times; the last time: {cause}")
        else:
            self._drop_batch()
            self.session.complete(result)
            self.lockstep.complete()
        self._advance()

    def end_connecting(self, epoch: int, *, connected: bool) -> None:
        """A transport that could not connect gets another epoch."""
        if epoch == self.lockstep.epoch:
            if connected:
                self._connected_epoch = epoch
                self._describe()
            else:
                self.lockstep.leave()
            self._advance()

    def end_planning(self, proposals: list[Proposal], plan: Plan) -> None:
        """Any thread may work out the plan of `rounds.to_plan`, which is the slow part."""
        if proposals is self.rounds.to_plan:
            self.rounds.announce(plan)
            self._advance()

    def take_job(self) -> Job | None:
        job = self.holdings.take_job()
        self._advance()
        return job

    def end_job(self, job: Job, refusal: str = "") -> None:
        self.holdings.end_job(job, refusal)
        self._advance()

    def set_refusal(self, refusal: str) -> None:
        self.holdings.refuse(refusal)
        self._advance()

    def review(self) -> None:
        """Has the group look at its load again. One member asks for them all."""
        is_settled = self.lockstep.epoch and self.rounds.number == self._planned_round
        if is_settled and self._rank == self.lockstep.placement.members[0]:
            self.rounds.start_next()
            self._advance()

    def drain(self, session: int, *, whole_group: bool) -> None:
        """For a scheduler that is about to exit."""
        self.session.ask_to_drain(session, whole_group=whole_group)
        self._advance()

    def is_drained(self, session: int) -> bool:
        """After `drain`."""
        if not session or session != self.session.id:
            return True
        if self.session.drains_group:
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
            self.rounds.start_next()

    def _follow_rounds(self) -> None:
        rounds = self.rounds
        if rounds.number != self._planned_round:
            self._is_pending = False
            self.holdings.pause()
            sees_all = rounds.sees.bit_count() == self.ranks
            if not rounds.proposed and (sees_all or self._has_met_veteran):
                self._propose()
            if (plan := rounds.agreed_plan) is not None:
                self._adopt(plan, rounds.clique)
        if self._is_pending and not self._is_in_step:
            self._enter()

    def _needs_round(self) -> bool:
        if not self.rounds.proposed:
            return False
        if self._present_stance() != self._stance:
            return True
        if self.rounds.number != self._planned_round or self._is_pending:
            return False
        holdings = self.holdings
        has_loaded = holdings.changed and not (holdings.is_busy or holdings.has_job)
        return has_loaded or self.lockstep.epoch != self._planned_epoch

    @property
    def _is_in_step(self) -> bool:
        """From when it sends its header, since a peer may begin the step on that."""
        return self._step is not None or self.lockstep.announced

    @property
    def _drains_with_group(self) -> bool:
        return self._leaving or (self.plan is not None and self.plan.drains_group)

    def _present_stance(self) -> Stance:
        return Stance(
            leaving=self._leaving,
            drains_group=self.session.drains_group,
            drained=self._drains_with_group and self.session.drained,
            refusal=self.holdings.refusal,
        )

    def _propose(self) -> None:
        holdings = self.holdings
        self._stance = self._present_stance()
        self._proposed_from = self.lockstep.placement
        holdings.changed = False
        experts = Experts(capacity=holdings.capacity, steps=self._load.steps if self._load else 0)
        tokens = self._load.tokens() if self._load else ()
        for index, (slots, wanted) in enumerate(zip(holdings.slots, holdings.wanted, strict=True)):
            counts = tokens[index] if tokens else ()
            experts.layers.append(LayerExperts(held=slots, wanted=sorted(wanted), tokens=counts))
        proposal = Proposal(
            nonce=self._draw_nonce(),
            epoch=self.lockstep.epoch,
            members=len(self.lockstep.placement.members),
            experts=experts,
            stance=self._stance,
        )
        self.rounds.propose(proposal)

    def _adopt(self, plan: Plan, proposals: list[Proposal]) -> None:
        self.plan = plan
        self._planned_round = self.rounds.number
        self.holdings.wanted = plan.wanted[self._rank]
        # A member that skipped this epoch will neither join its step nor say that it has left.
        entered = {one.rank for one in proposals if one.epoch == self.lockstep.epoch}
        if self._step is None and not entered.issuperset(self.lockstep.placement.members):
            self.lockstep.leave()
        placement, epochs = plan.placement, {one.epoch for one in proposals}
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
            self.last_epoch = self._planned_epoch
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
                epoch=self.last_epoch,
                ranks=members,
                configured_ranks=self.ranks,
                cause=self.cause or (CONNECTING if self.is_connecting else ""),
                max_step_tokens=min(filter(None, self._linked.values()), default=0),
            )
        )

    def _follow_session(self) -> None:
        session = self.session
        if self.batch is not None and not session.id and not self._is_in_step:
            self._drop_batch()
        can_begin = session.attached and self.lockstep.epoch and not self._leaving
        if can_begin and not session.id and self.batch is None:
            session.begin(self._draw_nonce())
        session.follow_draining(with_group=self._drains_with_group)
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

"""Lets the threads of a worker share one `Member`."""

import logging
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from headway.common.service.process import DETAIL
from headway.engine.exchange.channels import GroupBrokenError, PeerChannels, PeerOutbox
from headway.engine.step import ProtocolError, Step
from headway.v1.batch_pb2 import Batch, ForwardComplete
from headway.v1.exchange_pb2 import PeerMessage
from headway.v1.worker_pb2 import AttachResponse, Membership
from headway.worker.group.member import Ends, Load, Member, Planning
from headway.worker.group.placement.balance import START_ABOVE
from headway.worker.group.placement.holdings import Holdings, Job
from headway.worker.group.scheduler_stream import SchedulerStream

log = logging.getLogger(__name__)

CONNECTING = "its collective group is forming"
# Planning is pure Python, and a step needs the GIL after each kernel. So while steps can run, the
# planner rests after each burst, for so many times as long.
PLANNING_BURST_SECONDS = 0.0005
PLANNING_REST = 4


class _OutdatedError(Exception):
    """Another round has begun."""


class Group:
    def __init__(self, rank: int, ranks: int, spares: int) -> None:
        self._ranks = ranks
        # Each learns the new session, or 0, before the scheduler does.
        self.session_watchers: list[Callable[[int], None]] = []
        self.cause_watchers: list[Callable[[str], None]] = []
        # Only the thread that has something to do is woken, since that costs the step its time.
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._stand_in_due = threading.Condition(self._lock)
        self._connection_due = threading.Condition(self._lock)
        self._job_due = threading.Condition(self._lock)
        self._planning_due = threading.Condition(self._lock)
        self._peers: dict[int, PeerOutbox] = {}
        self._step_limits: dict[int, int] = {}  # The max_step_tokens of each linked peer.
        self._scheduler: SchedulerStream | None = None
        self._channels = PeerChannels(0, {})
        ends = Ends(
            to_peer=lambda peer, message: self._peers[peer].put(message),
            to_scheduler=self._to_scheduler,
            draw_nonce=lambda: secrets.randbits(64) or 1,
        )
        self._member = Member(rank, ranks, spares, ends)
        self.session = 0
        self.cause = self._member.cause  # Why this rank can take no request; empty if it can.
        self._is_leaving = False
        self._logged = ""
        self._connected_epoch: int | None = None  # None if the transport needs no connecting.
        self._invitation = PeerMessage()  # Rank 0's latest, which can come before its epoch.
        self._membership = Membership()  # As the member last described it.

    @property
    def has_formed(self) -> bool:
        return self._member.has_formed

    @property
    def imbalance(self) -> float:
        return plan.imbalance if (plan := self._member.plan) else 1.0

    def loaded(self, holdings: Holdings, load: Load | None) -> None:
        with self._event() as member:
            member.loaded(holdings, load)

    def connect_each_epoch(
        self, connect: Callable[[PeerChannels], None], fail: Callable[[Exception], None]
    ) -> None:
        """In each epoch, the rank is then not ready and runs no step until `connect` returns."""

        def keep_connecting() -> None:
            try:
                while True:
                    self._connect(connect)
            except Exception as error:
                fail(error)

        self._connected_epoch = 0
        threading.Thread(target=keep_connecting, daemon=True).start()

    def link(self, peer: int, outbox: PeerOutbox, max_step_tokens: int = 0) -> bool:
        """Returns False if that peer is linked already."""
        with self._event() as member:
            if peer in self._peers:
                return False
            self._peers[peer] = outbox
            self._step_limits[peer] = max_step_tokens
            self._to_scheduler(AttachResponse(membership=self._membership))
            member.peer_linked(peer)
            return True

    def unlink(self, peer: int, cause: str) -> None:
        with self._event() as member:
            del self._peers[peer], self._step_limits[peer]
            member.peer_lost(peer, cause)

    def on_peer_message(self, peer: int, message: PeerMessage) -> None:
        kind = message.WhichOneof("kind")
        if kind in ("tokens", "results", "sharing"):
            channels = self._channels
            if channels.epoch and getattr(message, kind).epoch == channels.epoch:
                channels.deliver(peer, message)
            elif message.tokens.store_port:
                self._keep_invitation(message)
            return
        with self._event() as member:
            member.on_peer_message(peer, message)

    def attach(self, stream: SchedulerStream) -> bool:
        """Returns False if a scheduler is attached already."""
        with self._event() as member:
            if self._scheduler is not None:
                return False
            self._scheduler = stream
            member.scheduler_attached()
            return True

    def detach(self, stream: SchedulerStream) -> None:
        with self._event() as member:
            if self._scheduler is stream:
                stream.close()
                self._scheduler = None
                member.scheduler_lost()

    def tell_scheduler(self, session: int, message: AttachResponse) -> None:
        with self._lock:
            if session == self.session:
                self._to_scheduler(message)

    def submit(self, batch: Batch) -> None:
        with self._lock:
            self._member.on_batch(batch)

    def wait_for_stand_in(self) -> Batch:
        """The next empty batch that the worker must run for want of a scheduler."""
        with self._lock:
            self._stand_in_due.wait_for(lambda: self._member.must_stand_in)
            assert self._member.batch is not None
            return self._member.batch

    def open_step(self, batch: Batch) -> tuple[Step, PeerChannels] | None:
        """Waits until every member has its batch too. `close_step` must follow.

        It gives None if the batch has completed, or will never run.
        """
        with self._lock:
            while self._member.batch is batch:
                step = None if self._is_connecting else self._member.take_step()
                if step is not None:
                    return step, self._channels
                self._changed.wait()
            return None

    def close_step(self, result: ForwardComplete | None, cause: str = "") -> None:
        """The caller must then flush the scheduler's stream."""
        with self._event() as member:
            member.end_step(result, cause)

    def review(self) -> None:
        with self._event() as member:
            member.review()

    def plan_next_round(self) -> None:
        """Waits for a round's proposals, and works out their plan without the lock."""
        with self._lock:
            while (planning := self._member.planning) is None:
                self._planning_due.wait()
        with suppress(_OutdatedError):
            plan = planning.run(self._pacer(planning))
            with self._event() as member:
                member.end_planning(planning, plan)

    def wait_for_job(self, tidy_seconds: float, retry_seconds: float) -> Job | None:
        """Gives None after `retry_seconds` of a refusal. `end_job` must follow any job."""
        holdings = self._member.holdings
        with self._lock:
            while True:
                with self._event() as member:
                    if (job := member.take_job()) is not None:
                        return job
                due = self._job_due
                due.wait_for(lambda: holdings.has_job or holdings.has_unused or holdings.refusal)
                seconds = retry_seconds if holdings.refusal else tidy_seconds
                if due.wait_for(lambda: holdings.has_job, seconds):
                    continue
                if holdings.refusal:
                    return None
                holdings.tidy()

    def end_job(self, job: Job, refusal: str = "") -> None:
        with self._event() as member:
            member.end_job(job, refusal)

    def set_refusal(self, refusal: str) -> None:
        with self._event() as member:
            member.set_refusal(refusal)

    def drain(self, session: int, seconds: float, *, whole_group: bool) -> None:
        """Returns once the requests have ended, or the session has, or the time is up."""
        with self._event() as member:
            member.drain(session, whole_group=whole_group)
        with self._lock:
            self._changed.wait_for(lambda: member.is_drained(session), seconds)

    def on_drained(self, session: int) -> None:
        with self._event() as member:
            member.on_drained(session)

    def leave(self, seconds: float) -> None:
        """Returns once this rank's requests have ended and the others can do without its experts,
        or the time is up."""
        with self._event() as member:
            member.leave()
            self._is_leaving = True
            self._note_cause()
        with self._lock:
            self._changed.wait_for(lambda: member.may_exit, seconds)

    @property
    def _is_connecting(self) -> bool:
        epoch = self._member.lockstep.epoch
        return self._connected_epoch is not None and epoch not in (0, self._connected_epoch)

    def _connect(self, connect: Callable[[PeerChannels], None]) -> None:
        with self._lock:
            self._connection_due.wait_for(lambda: self._is_connecting)
            channels = self._channels
        try:
            connect(channels)
        except (GroupBrokenError, ProtocolError) as error:
            level = DETAIL if isinstance(error, GroupBrokenError) else logging.ERROR
            log.log(level, "the collective group did not form: %s", error)
            with self._event() as member:
                member.leave_epoch(channels.epoch)
            return
        with self._event():
            self._connected_epoch = channels.epoch
            self._to_scheduler(AttachResponse(membership=self._membership))
            self._note_cause()

    def _pacer(self, planning: Planning) -> Callable[[], None]:
        rested = time.monotonic()

        def pause() -> None:
            nonlocal rested
            if self._member.planning is not planning:
                raise _OutdatedError
            burst = time.monotonic() - rested
            if burst >= PLANNING_BURST_SECONDS and self._member.lockstep.epoch:
                time.sleep(PLANNING_REST * burst)
                rested = time.monotonic()

        return pause

    def _keep_invitation(self, message: PeerMessage) -> None:
        with self._lock:
            self._invitation = message
            self._deliver_invitation()

    def _deliver_invitation(self) -> None:
        if self._channels.epoch and self._invitation.tokens.epoch == self._channels.epoch:
            self._channels.deliver(0, self._invitation)

    def _to_scheduler(self, message: AttachResponse) -> None:
        self._follow_session()  # Commands do not wait for the lock, and one may answer at once.
        if message.HasField("membership"):
            self._membership.CopyFrom(message.membership)
            limits = filter(None, self._step_limits.values())
            message.membership.max_step_tokens = min(limits, default=0)
            if self._is_connecting and not message.membership.cause:
                message.membership.cause = CONNECTING
        if self._scheduler is not None:
            self._scheduler.put(message)

    @contextmanager
    def _event(self) -> Iterator[Member]:
        member = self._member
        with self._lock:
            plan, epoch = member.plan, member.lockstep.epoch
            yield member
            if member.lockstep.epoch != epoch:
                self._channels.close("the group has changed")
                self._channels = PeerChannels(member.lockstep.epoch, self._peers)
                self._deliver_invitation()
                self._connection_due.notify()
            if member.plan is not plan or member.lockstep.epoch != epoch:
                self._job_due.notify()
                self._log_change()
                if member.plan is not plan:
                    self._log_moves()
                self._note_cause()
            elif member.holdings.has_job:
                self._job_due.notify()
            self._follow_session()
            if member.planning is not None:
                self._planning_due.notify()
            if member.must_stand_in:
                self._stand_in_due.notify()
            self._changed.notify_all()

    def _follow_session(self) -> None:
        if self._member.session.id != self.session:
            self.session = self._member.session.id
            for watcher in self.session_watchers:
                watcher(self.session)
            self._note_cause()

    def _note_cause(self) -> None:
        own = CONNECTING if self._is_connecting else "" if self.session else "it has no scheduler"
        self.cause = "it is shutting down" if self._is_leaving else self._member.cause or own
        for watcher in self.cause_watchers:
            watcher(self.cause)

    def _log_moves(self) -> None:
        if self.imbalance > START_ABOVE and (count := self._member.holdings.lacking):
            cause = f"the busiest rank has {self.imbalance:.2f} times the mean load"
            log.log(DETAIL, "%s; this one has %d experts to load", cause, count)

    def _log_change(self) -> None:
        member = self._member
        if member.plan is None:
            return
        placement = member.plan.placement
        level, text = logging.WARNING, f"no step can run: {member.cause}"
        if placement is not None and len(placement.members) == self._ranks:
            level, text = logging.INFO if self._logged else DETAIL, "the group is whole"
        elif placement is not None:
            absences = member.absences() or "a rank has handed its experts over"
            text = f"the group goes on with ranks {list(placement.members)}: {absences}"
        if text != self._logged:
            log.log(level, "%s", text)
            self._logged = text

"""Joins the scheduling core to its worker's messages and its routers' requests."""

import asyncio
import itertools
import logging
import math
import secrets
import time
from collections.abc import Callable, Iterable, Set
from copy import deepcopy
from typing import NamedTuple, Protocol

from grpc import StatusCode

from headway.common.errors import HeadwayError, RequestError, invalid
from headway.common.network import protocol
from headway.common.service.process import DETAIL
from headway.common.shares import OVER_SHARE
from headway.scheduler import limits
from headway.scheduler.policy.cache.blocks import BlockPool
from headway.scheduler.policy.cache.feed import CacheFeed
from headway.scheduler.policy.core import Scheduler
from headway.scheduler.policy.dispatch import Dispatcher
from headway.scheduler.policy.request import Progress, Request
from headway.scheduler.settings import SchedulerPlace, Scheduling
from headway.scheduler.telemetry import Telemetry
from headway.v1.batch_pb2 import Batch, ForwardComplete
from headway.v1.scheduler_pb2 import Counters, RankInfo, RankStatus, Submission
from headway.v1.transfer_pb2 import Lease
from headway.v1.worker_pb2 import (
    AttachResponse,
    CommandRequest,
    GrammarCompiled,
    Membership,
    WorkerInfo,
)

log = logging.getLogger(__name__)


class Owner(Protocol):
    """The stream of the router that a request came from."""

    def progress(self, progress: Progress) -> None: ...

    def fail(
        self, request_id: int, error: RequestError, *, in_flight: bool = False, lost_worker: int = 0
    ) -> None: ...

    def forget(self, request_id: int) -> None: ...


class WorkerLink(NamedTuple):
    send: Callable[[Batch], None]
    command: Callable[[CommandRequest], None]


class Rank:
    """It lives as long as the process; its dispatcher, only as long as a session."""

    def __init__(self, place: SchedulerPlace, settings: Scheduling, telemetry: Telemetry) -> None:
        self._place = place
        self._settings = settings
        self._telemetry = telemetry
        self._name = f"rank {place.rank} of group {place.group}"
        self._counters = Counters()
        self._ids = itertools.count(1)
        self._info = RankInfo(
            group=place.group,
            rank=place.rank,
            role=place.role or "mixed",
            max_queue=settings.max_queue,
            http_port=place.http_port,
            lends_prefixes=not settings.no_prefix_cache,
        )
        self._cause = f"its worker at {place.worker} has not answered yet"
        self._dispatcher: Dispatcher | None = None
        self._closing = False
        self._worker_draining = False
        self._owes_drained = False
        self._membership = Membership()
        self._owners: dict[int, Owner] = {}
        self._alarm: asyncio.TimerHandle | None = None
        self.cache_feed = CacheFeed(BlockPool(0))
        self.watchers: set[Callable[[], None]] = set()  # Called when the status may have changed.

    @property
    def cause(self) -> str:
        """Why it takes no new request; empty if it does."""
        if self._closing:
            return "it is shutting down"
        if self._worker_draining:
            return "its worker is draining"
        return self._cause or self._membership.cause

    @property
    def draining(self) -> bool:
        return self._closing or self._worker_draining

    @property
    def session(self) -> int:
        return self._dispatcher.session if self._dispatcher else 0

    @property
    def prefilling(self) -> Iterable[int]:
        """The requests in the running step that have yet to draw a token."""
        in_flight = self._dispatcher.scheduler.in_flight if self._dispatcher else {}
        return (request.id for request in in_flight if not request.drawn)

    def submit(self, submission: Submission, owner: Owner, now: float) -> int:
        """Returns the request's id at this rank. Call `advance` after the last of a run of them."""
        # A draining rank still takes back a hand-off that has nowhere else to go.
        if self._dispatcher is None or (self.draining and not submission.HasField("resumed")):
            raise self._unavailable()
        limits.check(submission, self._info.max_model_len, self._info.worker.capacity.vocab_size)
        if displaced := limits.displaced_by(submission, self._dispatcher, self._info):
            self._owners[displaced.id].fail(displaced.id, limits.full(self._info, OVER_SHARE))
            self.cancel(displaced.id, "displaced")
        request = Request.of(next(self._ids), submission, now)
        if submission.routing.hand_off:
            request.lease = Lease(address=self._info.worker.address, key=secrets.token_bytes(16))
        self._owners[request.id] = owner
        self._telemetry.begin(request, submission)
        if submission.grammar:
            self._dispatcher.grammars.compile(request, submission)
        else:
            self._dispatcher.submit(request, now, more=True)
        self._changed()
        return request.id

    def cancel(self, request_id: int, outcome: str = "cancelled") -> None:
        """Ends a request, or its lease. An id that has ended is ignored."""
        if self._forget(request_id, outcome) and self._dispatcher is not None:
            self._dispatcher.cancel(request_id, time.monotonic())
            self._changed()

    def advance(self, now: float) -> None:
        if self._dispatcher is not None:
            self._dispatcher.advance(now)
            self._changed()

    def close(self) -> None:
        self._closing = True
        self._changed()

    def on_worker_message(self, message: AttachResponse, worker: WorkerLink) -> None:
        try:
            self._on_worker_message(message, worker)
        except Exception as error:  # It ends the process, and any request may be the cause.
            cause = error if isinstance(error, HeadwayError) else type(error).__name__
            self._give_back(f"its scheduler failed: {cause}", {*self._owners})
            raise

    def _on_worker_message(self, message: AttachResponse, worker: WorkerLink) -> None:
        dispatcher, now = self._dispatcher, time.monotonic()
        match message.WhichOneof("kind"):
            case "info":
                self._on_worker_info(message.info)
            case "membership":
                self._membership = deepcopy(message.membership)
                if dispatcher is not None:
                    dispatcher.scheduler.limit_steps(self._membership.max_step_tokens)
            case "session_began":
                self._begin_session(message.session_began, worker)
            case "session_ended":
                self.end_session(message.session_ended)
            case "store_failed":
                self._counters.kv_store_errors += 1
            case "draining" if dispatcher:
                self._worker_draining = message.draining
                self._owes_drained = message.draining
            case "grammar_compiled" if dispatcher:
                self._on_compiled(message.grammar_compiled, dispatcher, now)
            case "wake" if dispatcher:  # Routers hear of a step when it has ended.
                dispatcher.wake(message.wake, now)
                return
            case "forward_complete" if dispatcher:
                self._on_forward_complete(message.forward_complete, dispatcher, now)
                return
            case "transfer_ended" if dispatcher:
                if message.transfer_ended.id not in dispatcher.scheduler.transfers.arriving:
                    self._forget(message.transfer_ended.id, "handed_off")  # If it was a lease.
                dispatcher.hear(message, now)
            case _ if dispatcher:
                dispatcher.hear(message, now)
        self._changed()

    def lose_worker(self, cause: str) -> None:
        self._membership = Membership(configured_ranks=self._membership.configured_ranks)
        self.end_session(cause, lost_worker=self._info.worker.id)

    def end_session(self, cause: str, lost_worker: int = 0) -> None:
        in_flight: set[int] = set()  # All that the worker was at work on.
        if self._dispatcher is not None and not self.draining:  # A planned end is nobody's fault.
            grammars, scheduler = self._dispatcher.grammars, self._dispatcher.scheduler
            in_flight |= grammars.pending.keys() & grammars.held.keys()
            in_flight |= scheduler.transfers.arriving.keys()
            in_flight |= {request.id for request in scheduler.in_flight}
        self._give_back(cause, in_flight, lost_worker)

    def _give_back(self, cause: str, suspects: Set[int], lost_worker: int = 0) -> None:
        """Gives every request back to its router, and forgets the cache, as the worker does."""
        if cause != self._cause:
            log.log(logging.WARNING if self._dispatcher else DETAIL, "not ready: %s", cause)
        self._worker_draining = False
        self._owes_drained = False
        self._dispatcher = None
        self._cause = cause
        self.cache_feed = CacheFeed(BlockPool(0))
        error = self._unavailable()
        for request_id, owner in list(self._owners.items()):
            owner.fail(request_id, error, in_flight=request_id in suspects, lost_worker=lost_worker)
            self._forget(request_id, "lost")
        self._changed()

    def status(self) -> RankStatus:
        return RankStatus(
            cause=self.cause,
            draining=self.draining,
            info=self._info,
            membership=self._membership,
            load=self._dispatcher.load() if self._dispatcher else None,
            counters=self._counters,
        )

    def _on_forward_complete(
        self, result: ForwardComplete, dispatcher: Dispatcher, now: float
    ) -> None:
        tokens, budget = self._counters.step_tokens, dispatcher.scheduler.budget
        progress = dispatcher.complete(result, now)
        tokens = self._counters.step_tokens - tokens

        def tell() -> None:
            for one in progress:
                if one.request.id in self._owners:
                    self._report(one, now)
            self._telemetry.batch(tokens, budget)
            self._changed()

        asyncio.get_running_loop().call_soon(tell)  # After the next batch has been written.

    def _report(self, progress: Progress, now: float) -> None:
        request_id, admission = progress.request.id, progress.request.first_admission
        if progress.first and admission is not None:
            admission.prefill_seconds = now - progress.request.arrived - admission.queue_seconds
        self._owners[request_id].progress(progress)
        if progress.finish or progress.failed:
            self._forget(request_id, "failed" if progress.failed else "finished")
        elif progress.handed_off:
            loop = asyncio.get_running_loop()
            loop.call_later(self._settings.lease_seconds, self.cancel, request_id)

    def _on_compiled(self, compiled: GrammarCompiled, dispatcher: Dispatcher, now: float) -> None:
        if (request := dispatcher.grammars.pending.pop(compiled.id, None)) is None:
            return
        if compiled.error:
            error = invalid(f"the constraint cannot be used: {compiled.error}")
            self._owners[request.id].fail(request.id, error)
            self._forget(request.id, "failed")
        else:
            request.arrived = now
            dispatcher.submit(request, now)

    def _forget(self, request_id: int, outcome: str) -> bool:
        self._telemetry.end(request_id, outcome)
        if self._dispatcher is not None:
            self._dispatcher.grammars.drop(request_id)
        if (owner := self._owners.pop(request_id, None)) is not None:
            owner.forget(request_id)
        return owner is not None

    def _unavailable(self) -> RequestError:
        return RequestError(StatusCode.UNAVAILABLE, f"{self._name} is not ready: {self.cause}")

    def _on_worker_info(self, info: WorkerInfo) -> None:
        if mismatch := protocol.mismatch(info.protocol_version, "its worker"):
            raise HeadwayError(mismatch)
        if self._place.role and info.role not in ("", self._place.role):
            raise HeadwayError(f"--role is {self._place.role}, but its worker's is {info.role}")
        if 0 < (most := info.capacity.max_step_tokens) < (self._settings.max_step_tokens or 0):
            log.warning("--max-step-tokens counts as %d, the most that memory allows", most)
        self._info.worker.CopyFrom(info)
        self._info.role = self._place.role or info.role or "mixed"
        self._info.max_model_len = limits.context_limit(info, self._settings.max_model_len)

    def _begin_session(self, session: int, worker: WorkerLink) -> None:
        def command(request: CommandRequest) -> None:
            request.session = session
            worker.command(request)

        scheduler = Scheduler(self._settings, self._info.worker, self._counters, command)
        scheduler.limit_steps(self._membership.max_step_tokens)
        self._dispatcher = Dispatcher(scheduler, session, worker.send)
        self._cause = ""
        self.cache_feed = CacheFeed(scheduler.pool)
        log.log(DETAIL, "ready")

    def _changed(self) -> None:
        if self._alarm is not None:
            self._alarm.cancel()
        if self._dispatcher is not None and (due := self._dispatcher.alarm) < math.inf:
            loop = asyncio.get_running_loop()
            self._alarm = loop.call_later(due - time.monotonic(), self._on_alarm)
        if self._owes_drained and not self._owners and self._dispatcher and self._dispatcher.empty:
            self._dispatcher.scheduler.command(CommandRequest(drained=True))
            self._owes_drained = False
        for watcher in self.watchers:
            watcher()

    def _on_alarm(self) -> None:
        self.advance(time.monotonic())

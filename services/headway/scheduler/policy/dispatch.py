"""Decides when the next batch is formed."""

import math
from collections.abc import Callable

from headway.common.shares import Shares
from headway.scheduler.policy.core import Scheduler
from headway.scheduler.policy.grammars import Grammars
from headway.scheduler.policy.request import Progress, Request
from headway.v1.batch_pb2 import Batch, ForwardComplete
from headway.v1.scheduler_pb2 import Load, Waiting
from headway.v1.worker_pb2 import AttachResponse


class Dispatcher:
    """Keeps at most one batch in flight, and forms the next on forward-complete, when work turns
    up while the worker is idle, or when a peer opens a step. A batch is empty only then, or when
    the last step's headers said that a peer goes on: that step need not wait for the rank to wake.

    Under `eager`, the new requests of step n + 1 are fixed when step n begins, or at the first
    arrival after that if none was waiting. Later ones are held until step n + 1 has been formed.
    """

    def __init__(self, scheduler: Scheduler, session: int, send: Callable[[Batch], None]) -> None:
        self.scheduler = scheduler
        self.session = session
        self._send = send
        self.grammars = Grammars(scheduler.command)
        self._eager = scheduler.settings.dispatch == "eager"
        self._last_step = 0  # The last step whose batch has been formed.
        self._in_flight = False
        self._next_is_fixed = False  # Whether `eager` has fixed the next step's new requests.
        self._held: dict[int, Request] = {}
        self._arrivals: dict[int, Request] = {}  # Since the step in flight began.

    @property
    def waiting(self) -> int:
        unqueued = len(self.grammars.pending) + len(self._held) + len(self.scheduler.waits.requests)
        return len(self.scheduler.waiting) + unqueued

    @property
    def unqueued(self) -> list[Request]:
        """The waiting requests that have yet to join the queue."""
        for_prefixes = (wait.waiter for wait in self.scheduler.waits.requests.values())
        return [*self.grammars.pending.values(), *self._held.values(), *for_prefixes]

    def waiting_by_tenant(self) -> Shares:
        shares = Shares((one.tenant, 1, one.weight) for one in self.unqueued)
        for name, tenant in self.scheduler.queue.tenants.items():
            shares.add(name, len(tenant.waiting), tenant.weight)
        return shares

    @property
    def empty(self) -> bool:
        return not (self.waiting or self._in_flight or self.scheduler.pool.in_use)

    @property
    def alarm(self) -> float:
        """When to call `advance`, so that waits for prefixes end even if no step runs."""
        return math.inf if self._in_flight else self.scheduler.waits.next_due

    def load(self) -> Load:
        scheduler = self.scheduler
        backlog, committed = scheduler.backlog, scheduler.in_flight_tokens
        if self._next_is_fixed:  # A new request is too late for the next step too.
            committed = min(backlog, committed + scheduler.budget)
        held = sum(request.remaining for request in self._held.values())
        waiting = self.waiting_by_tenant().holdings() if self.waiting else []
        return Load(
            requests_waiting=self.waiting,
            tenants={name: Waiting(requests=n, weight=weight) for name, n, weight in waiting},
            requests_running=scheduler.queue.holding,
            kv_blocks_in_use=scheduler.pool.in_use,
            backlog_tokens=backlog + held + self.grammars.backlog,
            committed_tokens=committed,
            step_token_budget=scheduler.budget,
            step_gap_seconds=scheduler.model.latest.gap_seconds,
            fetch_cost=scheduler.fetch_costs.peer_ratio,
        )

    def submit(self, request: Request, now: float, *, more: bool = False) -> None:
        """With `more` on their way, it is for the caller to `advance` once they have come."""
        request.arrival_step = self._last_step
        if self._in_flight:
            self._arrivals[request.id] = request
        new = not request.is_taken_over
        if self._next_is_fixed and new:
            self._held[request.id] = request
            return
        self.scheduler.add(request)
        if self._in_flight and new:
            self._next_is_fixed = self._eager
        if not more:
            self.advance(now)

    def cancel(self, request_id: int, now: float) -> None:
        self._held.pop(request_id, None)
        self._arrivals.pop(request_id, None)
        self.scheduler.cancel(request_id)
        self.advance(now)

    def hear(self, message: AttachResponse, now: float) -> None:
        """Acts on a message about a prefix, a transfer or a mask."""
        match message.WhichOneof("kind"):
            case "inquiry":
                self.scheduler.waits.on_inquiry(message.inquiry)
                return
            case "found":
                self.scheduler.found(message.found, now)
            case "transfer_ended":
                self.scheduler.transfer_ended(message.transfer_ended, now)
            case "mask_ready":
                self.scheduler.mask_ready(message.mask_ready)
        self.advance(now)

    def wake(self, step: int, now: float) -> None:
        if step > self._last_step and not self._in_flight:
            self._form_batch(now, even_empty=True)

    def complete(self, result: ForwardComplete, now: float) -> list[Progress]:
        if (result.session, result.step) != (self.session, self._last_step) or not self._in_flight:
            return []
        self._in_flight = False
        while self._arrivals:
            _, request = self._arrivals.popitem()
            request.step_wait = now - request.arrived
        progress = self.scheduler.complete(result)
        self.advance(now)
        if not self._in_flight and self.scheduler.model.peers.continuing_ranks:
            self._form_batch(now, even_empty=True, follows=True)
        return progress

    def advance(self, now: float) -> None:
        """Requests may wait with no step in flight, for blocks that transfers hold."""
        if not self._in_flight:
            if not self._form_batch(now) and self._let_held_in():
                self._form_batch(now)
            self.scheduler.transfers.start_save()  # Only now, so that requests get blocks first.
        if self._in_flight:
            self.scheduler.queue.start_fetches(self._last_step + 1, now)

    def _form_batch(self, now: float, *, even_empty: bool = False, follows: bool = False) -> bool:
        batch = self.scheduler.form_batch(self._last_step + 1, now, even_empty=even_empty)
        if batch is None:
            return False
        self._last_step = batch.step
        self._in_flight = True
        batch.session, batch.follows = self.session, follows
        self._send(batch)
        self._let_held_in()
        self._next_is_fixed = self._eager and bool(self.scheduler.waiting)
        return True

    def _let_held_in(self) -> bool:
        held = self._held
        self._held = {}
        self._next_is_fixed = False
        for request in held.values():
            self.scheduler.add(request)
        return bool(held)

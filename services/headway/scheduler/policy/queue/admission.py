"""Shares a rank's turns, running places and blocks among its tenants' requests."""

import itertools
from collections import defaultdict
from collections.abc import Iterator

from headway.scheduler.policy.cache.block_manager import BlockManager
from headway.scheduler.policy.prefixes.transfers import Transfers
from headway.scheduler.policy.prefixes.waits import Waits
from headway.scheduler.policy.queue.order import Tenant
from headway.scheduler.policy.request import Request, Status
from headway.scheduler.settings import Scheduling
from headway.v1.batch_pb2 import Admission, Batch
from headway.v1.scheduler_pb2 import Counters, FirstAdmission

RECENT_SECONDS = 10  # A tenant with no request here is forgotten so long after its last call.
MOST_REFUSALS = 32  # In one batch. It bounds the search for requests that can pass others.


class Queue:
    """For each batch: `begin_batch`, then `prompts` with a `charge` for each, then `announce`."""

    def __init__(
        self,
        settings: Scheduling,
        blocks: BlockManager,
        transfers: Transfers,
        waits: Waits,
        counters: Counters,
    ) -> None:
        self._overdue_seconds = settings.overdue_seconds
        self._blocks = blocks
        self._transfers = transfers
        self._waits = waits
        self._counters = counters
        self.max_running = settings.max_running
        self.tenants = defaultdict[str, Tenant](Tenant)
        self.waiting: dict[int, Request] = {}
        self.waiting_tokens = 0  # To compute, in all.
        self.running: dict[int, Request] = {}
        self._step, self._now, self._due = 0, 0.0, 0.0  # Of this batch.
        self._refusals = 0  # For want of blocks, in this batch.
        self._stalled: set[Request] = set()  # Those that sit it out.
        self._is_closed = False  # Whether nobody else is admitted to it.
        self._is_short = False  # Whether places or blocks ran out in the last one.
        self._held: dict[Tenant, float] = {}  # Their shares of the room, if that was short.
        self._clock = 0.0  # The service from which a tenant goes on, so that none banks credit.
        self._may_fetch = False  # Whether any that has waited since none did has a source.
        self._tickets = itertools.count(1)
        self._admitted: dict[int, Admission] = {}  # Running, but as yet unknown to the worker.
        self._released: list[int] = []  # Sequences that the worker has yet to forget.

    @property
    def holding(self) -> int:
        """Requests that have their blocks and will run here."""
        return len(self.running) + len(self._transfers.arriving)

    def has_backlog(self, request: Request) -> bool:
        return len(self.tenants[request.tenant].pending) > 1

    @property
    def is_contested(self) -> bool:
        """Whether one tenant has a backlog, and another that has called lately has none."""
        lately = (one for one in self.tenants.values() if self._is_present(one))
        return len({len(tenant.pending) > 1 for tenant in lately}) == 2

    def move(self, request: Request, status: Status) -> None:
        """The one place where a status changes."""
        tenant = self.tenants[request.tenant]
        match request.status:
            case Status.NEW:
                tenant.called_at = request.arrived
            case Status.WAITING:
                del self.waiting[request.id], tenant.waiting[request.id]
                self.waiting_tokens -= request.work
            case Status.RUNNING:
                del self.running[request.id]
                if self._admitted.pop(request.id, None) is None:
                    self._released.append(request.id)
        tenant.discard(request)
        request.status, request.ticket = status, next(self._tickets)
        match status:
            case Status.WAITING:
                tenant.weight = request.weight
                tenant.turn_at = tenant.turn_at if tenant.pending else request.since
                self._blocks.release(request)
                request.computed = request.chunk = 0
                request.deferred = False
                tenant.push(request, self._blocks.tokens_to_compute(request))
                self._may_fetch = bool(request.source or (self.waiting and self._may_fetch))
                self.waiting[request.id] = tenant.waiting[request.id] = request
                self.waiting_tokens += request.work
            case Status.RUNNING:
                tenant.push(request, request.remaining)
                self.running[request.id] = request
                self._admitted[request.id] = request.admission()

    def begin_batch(self, batch: Batch, now: float) -> list[Request]:
        """Does all the preempting: for those that grow, and then for those whose turn it is.
        Returns those that join the batch with only a last token to compute."""
        self._step, self._now, self._due = batch.step, now, now - self._overdue_seconds
        self._refusals, self._is_closed = 0, False
        for request in [one for one in self.running.values() if one.work > 1]:
            if self._blocks.is_overtaken(request):
                self.move(request, Status.WAITING)
        self._grow(batch)
        ranked = self._by_urgency() if self._is_short and len(self.tenants) > 1 else []
        # With half a request more, so that the rounding favours no weight.
        self._held = {self.tenants[one.tenant]: held + self._share(one) / 2 for one, held in ranked}
        for name, tenant in sorted(self.tenants.items(), key=lambda one: self._precedence(one[1])):
            tenant.begin_batch(self._due)
            if tenant.waiting and (first := next(tenant.in_order(self._due))).id in self.waiting:
                self._take_room(first)
            elif not self._is_present(tenant):
                del self.tenants[name]
        for grown in [one for one in batch.new_blocks if one.sequence_id in self._released]:
            batch.new_blocks.remove(grown)
        ready = (one for one in self.running.values() if one.remaining == 1 and not one.deferred)
        return [one for one in ready if one not in self._stalled]

    def prompts(self) -> Iterator[Request]:
        """Those that have more than a last token to compute, or that are admitted as they are
        pulled. The order of the tenants follows the charges."""
        lines = {one: one.in_order(self._due) for one in self.tenants.values() if one.pending}
        begun = {one for one in self.running.values() if one.work > 1} - self._stalled
        while lines and (begun or self._may_admit):
            tenant = min(lines, key=self._precedence)
            if (request := next(lines[tenant], None)) is None:
                del lines[tenant]
            elif request in begun or (request.id in self.waiting and self._admit(request)):
                begun.discard(request)
                if request.status is Status.RUNNING:
                    self._clock = max(self._clock, min(one.service for one in lines))
                    yield request

    def charge(self, request: Request, tokens: float) -> None:
        """For so many tokens of its prompt in this batch."""
        tenant = self.tenants[request.tenant]
        tenant.service = max(tenant.service, self._clock) + tokens / tenant.weight
        tenant.note_service()

    def end_turn(self, request: Request, tokens: int) -> None:
        """A pending request has computed so many tokens."""
        tenant = self.tenants[request.tenant]
        tenant.end_turn(request, tokens, self._now)
        if request.remaining > 1:
            tenant.push(request, request.remaining)

    def announce(self, batch: Batch) -> None:
        """Tells the worker which requests have begun or ceased to run."""
        batch.released.extend(self._released)
        batch.admitted.extend(self._admitted.values())
        self._released.clear()
        self._admitted.clear()
        self._is_short = self._refusals > 0 or self.holding >= self.max_running

    def start_fetches(self, step: int, now: float) -> None:
        """Blocks can be on their way while a step runs."""
        self._step, self._now, self._refusals = step, now, 0
        if not self._may_fetch:
            return
        for tenant in sorted(self.tenants.values(), key=self._precedence):
            for request in tenant.in_order(self._due):
                if request.id in self.waiting and not (request.source and self._admit(request)):
                    return

    def _is_present(self, tenant: Tenant) -> bool:
        return bool(tenant.pending) or self._now - tenant.called_at < RECENT_SECONDS

    def _precedence(self, tenant: Tenant) -> tuple[float, float, float]:
        """One whose turn is overdue; then, if room is short, one that holds less of that; and then
        one that has had less service."""
        return min(tenant.turn_at, self._due), self._held.get(tenant, 0), tenant.service

    def _admit(self, request: Request) -> bool:
        """Returns whether it has left the queue. One that was preempted passes nobody."""
        free = self._blocks.pool.available * self._blocks.block_size
        if not self._may_admit or (self._refusals and (request.preempted or request.work > free)):
            return False
        if self._waits.steps_aside(request):
            self.move(request, Status.NEW)
            return True
        if not self._blocks.admit(request):
            self._refusals += 1
            self._is_closed = self._transfers.give_way_to(request)
            return False
        request.passed = self._refusals > 0
        if self._held:
            tenant = self.tenants[request.tenant]
            self._held[tenant] = self._held.get(tenant, 0) + self._share(request)
        if request.first_admission is None:
            hits = min(request.computed, request.prompt_length)
            if not request.is_taken_over:
                self._counters.prefix_cache_hit_tokens += hits
            request.first_admission = FirstAdmission(
                queue_seconds=self._now - request.arrived,
                step=self._step,
                steps_missed=self._step - request.arrival_step - 1,
                cached_tokens=hits,
                step_wait_seconds=request.step_wait,
            )
        if request.fetch_end:
            self.move(request, Status.FETCHING)
            self._transfers.fetch(request)
        else:
            request.source = None
            self.move(request, Status.RUNNING)
        return True

    @property
    def _may_admit(self) -> bool:
        has_place = self.holding < self.max_running
        return has_place and not self._is_closed and self._refusals < MOST_REFUSALS

    def _take_room(self, request: Request) -> None:
        """If it does not fit and then would: from those that passed it, and from tenants that would
        still hold as much as its own. A tenant's only request takes a place from any with two."""
        if self._is_closed or self._fits(request, []) or self._transfers.give_way_to(request):
            return
        ranked = self._by_urgency()
        own = max((held for one, held in ranked if one.tenant == request.tenant), default=0)
        is_only = (
            not own and not self.has_backlog(request) and self._blocks.would_admit(request, [])
        )
        wanted = 1e-9 if is_only else (own + self._share(request)) * (1 - 1e-9)
        victims, givers = list[Request](), set()  # A tenant's less urgent ones give way first.
        for one, held in ranked:
            has_passed = one.passed and one.ticket > request.ticket
            has_passed &= held >= own or one.tenant == request.tenant
            if has_passed or one.tenant in givers or held - self._share(one) >= wanted:
                victims.append(one)
                givers.add(one.tenant)
        victims.reverse()
        in_turn = itertools.takewhile(lambda one: not one.work or one.since > self._due, victims)
        running = [one for one in in_turn if one.status is Status.RUNNING]
        if self._fits(request, running):
            while not self._fits(request, []):
                self._preempt(running.pop(0))
            self._admit(request)
        else:  # No fetch is preempted, and none that is overdue. More of them must not keep it out.
            self._is_closed = self._fits(request, victims)

    def _grow(self, batch: Batch) -> None:
        """Gives a block to each request that has filled its last. They sit the batch out instead
        while saved or lent prefixes give blocks back."""
        full = self._blocks.find_full(self.running.values())
        self._stalled = set()
        if not self._blocks.can_grow(full):
            if self._transfers.give_way():
                self._stalled, self._is_closed = {*full}, True
                return
            victims = [one for one, _ in self._by_urgency() if one.status is Status.RUNNING]
            while not self._blocks.can_grow(full):
                self._preempt(victims.pop())
                full = [one for one in full if one.status is Status.RUNNING]
        for request in full:
            self._blocks.grow(request, batch)

    def _preempt(self, request: Request) -> None:
        self._counters.preemptions += 1
        request.preempted, request.since = True, request.since if request.work else self._now
        self.move(request, Status.WAITING)

    def _fits(self, request: Request, victims: list[Request]) -> bool:
        has_place = self.holding - len(victims) < self.max_running
        return has_place and self._blocks.would_admit(request, victims)

    def _share(self, request: Request) -> float:
        """Its part of the places or of the blocks, whichever is more, for its tenant's weight."""
        pool_tokens = self._blocks.pool.size * self._blocks.block_size
        return max(pool_tokens, len(request.tokens) * self.max_running) / request.weight

    def _by_urgency(self) -> list[tuple[Request, float]]:
        """Each holder, with the share that it and its tenant's more urgent ones hold together. The
        last is the least urgent of the tenant that holds the most."""
        held, ranked = defaultdict[str, float](float), []
        holders = *self.running.values(), *self._transfers.arriving.values()
        for one in sorted(holders, key=lambda one: (one.priority, one.id)):
            held[one.tenant] += self._share(one)
            ranked.append((one, held[one.tenant]))
        return sorted(ranked, key=lambda pair: pair[1])

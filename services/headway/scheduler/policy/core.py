"""Decides which requests join a batch, and which KV blocks they get."""

from collections.abc import Callable, Iterator
from itertools import islice

from headway.common.steps.limits import MAX_STEP_TOKENS
from headway.scheduler.policy.cache.block_manager import BlockManager
from headway.scheduler.policy.cost.budget import make_budget
from headway.scheduler.policy.cost.drafts import Drafts
from headway.scheduler.policy.cost.fetch_costs import FetchCosts
from headway.scheduler.policy.prefixes.saves import Saves
from headway.scheduler.policy.prefixes.transfers import Transfers
from headway.scheduler.policy.prefixes.waits import Waits
from headway.scheduler.policy.queue import order
from headway.scheduler.policy.queue.overdue import Overdue
from headway.scheduler.policy.request import Jump, Progress, Request
from headway.scheduler.settings import Scheduling
from headway.v1.batch_pb2 import Admission, Batch, Demand, ForwardComplete, Outcome
from headway.v1.common_pb2 import (
    FINISH_REASON_LENGTH,
    FINISH_REASON_STOP,
    FINISH_REASON_UNSPECIFIED,
)
from headway.v1.scheduler_pb2 import Counters, FirstAdmission
from headway.v1.transfer_pb2 import Found, TransferEnded
from headway.v1.worker_pb2 import CommandRequest, WorkerInfo

LOOK_AHEAD = 32  # Bounds the search for requests that can pass one which waits for blocks.
REPORTED_ARRIVALS = 16  # A batch tells the group the lengths of at most so many new prompts.
NO_OUTCOME = Outcome()


class Scheduler:
    """One rank's requests during one session. `form_batch` and `complete` alternate."""

    def __init__(
        self,
        settings: Scheduling,
        worker: WorkerInfo,
        counters: Counters,
        command: Callable[[CommandRequest], None],
    ) -> None:
        self.settings = settings
        self.command = command
        self._capacity = worker.capacity
        caching = not settings.no_prefix_cache
        self.blocks = BlockManager(worker.capacity, worker.fingerprint.block_size, caching=caching)
        self.pool = self.blocks.pool
        self.fetch_costs = FetchCosts(settings.prefix_fetch)
        self.transfers = Transfers(self.blocks, command, self.fetch_costs, counters)
        saving = worker.has_store and caching and settings.prefix_fetch != "never"
        self.saves = Saves(self.blocks, self.transfers, enabled=saving)
        self.waits = Waits(self.blocks, self.transfers, self.fetch_costs, command, worker.has_store)
        self.waiting = order.WaitingQueue()
        self.running: dict[int, Request] = {}
        self._counters = counters
        self._budget = None if settings.max_step_tokens else make_budget(settings)
        self.budget = 0  # Of the last batch, in tokens.
        self.gap_seconds = 0.0  # Before the last step.
        speculates = settings.speculate == "lookup" and worker.capacity.checks_drafts
        self._drafts = Drafts() if speculates else None
        self._demand = Demand()  # Of the last batch.
        self._next_demand = Demand()
        self.limit_steps(0)
        self._overdue = Overdue(settings.overdue_seconds)
        self._tokens_computed = 0
        self._lacked_room = False  # For some request, since the last batch was begun.
        self.in_flight: dict[Request, int] = {}  # The batch in flight, with token counts.
        self._admitted: dict[int, Admission] = {}  # Running, but as yet unknown to the worker.
        self._released: list[int] = []  # Sequences that the worker has yet to forget.

    @property
    def holding(self) -> int:
        """Requests that have their blocks and will run here."""
        return len(self.running) + len(self.transfers.arriving)

    @property
    def backlog(self) -> int:
        return self._ready_tokens + self.waits.backlog

    @property
    def _ready_tokens(self) -> int:
        """The part of the backlog that a batch could take now."""
        return self.waiting.tokens + sum(len(r.tokens) - r.computed for r in self.running.values())

    @property
    def in_flight_tokens(self) -> int:
        """The part of the backlog in the running step. A cancelled request is in neither."""
        counts = self.in_flight.items()
        return sum(count - len(one.draft) for one, count in counts if one.id in self.running)

    def add(self, request: Request) -> None:
        """Hashing happens here, during the forward pass, and not in the gap after it."""
        request.priority = max(request.priority, self.settings.min_priority)
        request.precedence = order.precedence(request.priority, self._tokens_computed)
        if self.waits.begin(request, request.arrived):
            self._arrive(request, request.arrived)

    def found(self, found: Found, now: float) -> None:
        if found.peer_failed:
            self._counters.prefix_fetch_failures += 1
        if (request := self.waits.on_found(found, now)) is not None:
            self._arrive(request, now)

    def cancel(self, request_id: int) -> None:
        self.waits.forget(request_id)
        self.waiting.discard(request_id)
        self._overdue.forget(request_id)
        self.transfers.abort(request_id)
        if (request := self.running.get(request_id)) is not None:
            self._stop(request)

    def start_fetches(self, step: int, now: float) -> None:
        """Blocks can be on their way while a step runs."""
        self._end_waits(now)
        while (request := self.waiting.first()) is not None:
            if request.source is None or not self._admit(request, step, now):
                return

    def transfer_ended(self, ended: TransferEnded, now: float) -> None:
        """A request computes whatever its fetch did not bring."""
        was_yielding = ended.id in self.transfers.yielding
        request = self.transfers.end(ended, now)
        if was_yielding:  # If it has given way instead, a request is waiting for the room.
            self.saves.start_next()
        if request is None:
            return
        if ended.whole or self.blocks.keeps_every_position:
            self._start(request, now)
        else:  # Its window and its state are those of the fetch's end.
            self._queue_again(request, now)
            if request.first_admission is not None:
                cached = len(request.tokens) - self.waiting.remaining[request.id]
                request.first_admission.cached_tokens = min(cached, request.prompt_length)

    def mask_ready(self, request_id: int) -> None:
        if (request := self.running.get(request_id)) is not None:
            request.deferred = False

    def limit_steps(self, peers_tokens: int) -> None:
        """To what the memory of the group's workers has room for. A limit of 0 is none."""
        limits = peers_tokens, self._capacity.max_step_tokens, self.settings.max_step_tokens
        self._step_limit = min(filter(None, limits), default=MAX_STEP_TOKENS)
        self._max_running = min(self.settings.max_running, self._step_limit)  # All fit in a batch.

    def form_batch(self, step: int, now: float, *, even_empty: bool = False) -> Batch | None:
        """Every request that is decoding joins. Prefills share what is left of the budget."""
        batch = Batch(step=step)
        self._lacked_room = False
        self._end_waits(now)
        overdue = self._find_overdue(now)
        self._take_back_blocks(overdue, step, now)
        preempted = self._grow(batch, now)
        for request in self.running.values():
            if request.remaining == 1 and not request.deferred:
                self.in_flight[request] = 1
        decoding = len(self.in_flight)
        prompts = self._ready_tokens - decoding  # In tokens.
        wanted = self._budget.tokens(decoding, prompts, now) if self._budget else self._step_limit
        self.budget = min(wanted, self._step_limit)
        budget = self.budget - decoding

        # After a preemption there is no room to spare, and a new request would be the next victim.
        admitting = not preempted or not self.running
        in_order = self._prefills_in_order(overdue, step, now, admitting=admitting)
        while budget > 0 and (prefill := next(in_order, None)) is not None:
            chunk = min(prefill.remaining, budget)
            self.in_flight[prefill] = self.blocks.make_room(prefill, chunk, batch)
            budget -= self.in_flight[prefill]
            self._overdue.forget(prefill.id)
            if self.in_flight[prefill] < prefill.remaining - 1:  # A last token needs no budget.
                self._overdue.waits(prefill.id, now)
        self._overdue.led_last_batch = overdue in self.in_flight
        self.waits.answer_peers(crowded=self._lacked_room)

        if not self.in_flight and not even_empty:
            return None
        self._report_demand(batch, decoding, prompts)
        if budget > 0 and not batch.demand.prefilling_ranks:
            self._add_drafts(batch, budget)
        batch.released.extend(self._released)
        batch.admitted.extend(self._admitted.values())
        self._released.clear()
        self._admitted.clear()
        batch.sequence_ids.extend([request.id for request in self.in_flight])
        batch.token_counts.extend(self.in_flight.values())
        if self.blocks.states is not None:
            self.blocks.states.plan(self.in_flight, batch)
        return batch

    def complete(self, result: ForwardComplete) -> list[Progress]:
        ran = self.in_flight
        self.in_flight = {}
        self._count(ran, result)
        last: dict[int, Outcome] = {}
        accepted: dict[int, list[Outcome]] = {}  # Those before the last: drafts that were right.
        for one in result.outcomes:
            if (id := one.sequence_id) in last:
                accepted.setdefault(id, []).append(last[id])
            last[id] = one
        progress = []
        for request, count in ran.items():
            outcome = last.get(request.id, NO_OUTCOME)
            kind = outcome.WhichOneof("kind")
            if kind == "deferred":
                request.deferred = True
                count -= 1
            if request.draft:
                count -= self._accept(request, accepted.get(request.id, []))
            start = request.computed
            end = start + count
            request.computed = end
            self.blocks.advance(request, start)
            if start < request.prompt_length:
                self._counters.prefill_tokens += min(end, request.prompt_length) - start
                request.scored += len(outcome.prompt_logprobs)
            if request.id not in self.running:  # Cancelled during the step.
                self.blocks.release(request)
                continue
            if request.id in accepted:
                progress += [Progress(request, one) for one in accepted[request.id]]
            if kind == "token_id":
                progress.append(self._append(request, outcome))
            elif kind in ("grammar_error", "error"):
                self._stop(request)
                progress.append(Progress(request, outcome, failed=True))
            elif outcome.prompt_logprobs:
                progress.append(Progress(request, outcome))
        return progress

    def _end_waits(self, now: float) -> None:
        for request in self.waits.end_due(now):
            self._arrive(request, now)

    def _arrive(self, request: Request, now: float) -> None:
        self._enqueue(request, now)
        if not request.is_taken_over:
            self._next_demand.arrivals += 1
            if self._next_demand.arrivals <= REPORTED_ARRIVALS:
                self._next_demand.arrival_tokens.append(self.waiting.remaining[request.id])

    def _add_drafts(self, batch: Batch, budget: int) -> None:
        if self._drafts is None:
            return
        most = int(min(budget, self.blocks.spare_drafts(len(self.in_flight))))
        for request, draft in self._drafts.choose([*self.in_flight], most).items():
            room = self.blocks.make_draft_room(request, len(draft), batch)
            request.draft = draft[:room]
            self.in_flight[request] += room
            batch.drafts.add(sequence_id=request.id, token_ids=request.draft)

    def _accept(self, request: Request, accepted: list[Outcome]) -> int:
        """Returns how many of its drafts were wrong. Their keys and values are written over."""
        self._counters.draft_tokens += len(request.draft)
        self._counters.accepted_draft_tokens += len(accepted)
        request.tokens += [outcome.token_id for outcome in accepted]
        request.drawn += len(accepted)
        wrong = len(request.draft) - len(accepted)
        request.draft = []
        return wrong

    def _report_demand(self, batch: Batch, decoding: int, prefill_tokens: int) -> None:
        prefilled = sum(self.in_flight.values()) - decoding
        self._demand = self._next_demand
        self._next_demand = Demand()
        self._demand.decoding = decoding
        self._demand.prefill_tokens = max(0, prefill_tokens - prefilled)
        self._demand.prefilling_ranks = int(prefilled > 0)
        batch.demand.CopyFrom(self._demand)

    def _append(self, request: Request, outcome: Outcome) -> Progress:
        token = outcome.token_id
        request.tokens.append(token)
        request.drawn += 1
        if request.drawn == 1:
            self.waits.forget(request.id)
            self.saves.add_prompt(request)
        finish = FINISH_REASON_UNSPECIFIED
        if token in request.stop_ids:
            finish = FINISH_REASON_STOP
        elif len(request.tokens) >= request.max_length:
            finish = FINISH_REASON_LENGTH
        if finish:
            self._stop(request)
        elif request.lease is not None:
            self._retire(request)
            self.transfers.lease(request, request.lease.key)
        return Progress(request, outcome, finish, request.drawn == 1)

    def _find_overdue(self, now: float) -> Request | None:
        """The request that goes first in this batch, whatever its place."""
        request_id = next(self._overdue.oldest_first(now), None)
        if request_id is None or self._overdue.led_last_batch:
            return None
        if request_id in self.running:
            return self.running[request_id]
        return None if self._overdue.took_last_admission else self.waiting.requests[request_id]

    def _prefills_in_order(
        self, overdue: Request | None, step: int, now: float, *, admitting: bool
    ) -> Iterator[Request]:
        """Merges begun prefills with the queue, and admits a request only when its turn comes."""
        blocked = None  # The first request that found no room.
        if admitting and overdue is not None and overdue.id in self.waiting.requests:
            if self._admit(overdue, step, now):
                self._overdue.took_last_admission = True
            else:
                blocked = overdue
                overdue = self._admit_next_overdue(blocked, step, now)
        if overdue is not None and self._needs_prefill(overdue):
            yield overdue
        begun = [request for request in self.running.values() if self._needs_prefill(request)]
        places = sorted((order.place(one, one.remaining) for one in begun), reverse=True)
        while admitting and blocked is None and (request := self.waiting.first()) is not None:
            if places and places[-1] < self.waiting.place_of(request):
                yield self.running[places.pop()[1]]
                continue
            if not self._admit(request, step, now):
                blocked = request
            elif request.id in self.running:  # Otherwise its blocks are being fetched.
                yield request
        if blocked is not None and self._may_be_passed(blocked):
            for request in self.waiting.candidates(LOOK_AHEAD):
                place = self.waiting.place_of(request)
                while places and places[-1] < place:
                    yield self.running[places.pop()[1]]
                if request is blocked:
                    continue
                jump = Jump(self.waiting.joins, place, frozenset([blocked.id]))
                if self._admit_past(request, jump, step, now) and request.id in self.running:
                    yield request
        while places:
            yield self.running[places.pop()[1]]

    def _admit_next_overdue(self, blocked: Request, step: int, now: float) -> Request | None:
        """The turn of an overdue request that finds no room goes to the next one that does."""
        if not self._may_be_passed(blocked):
            return None
        passed = [blocked.id]
        for request_id in list(islice(self._overdue.oldest_first(now), 1, LOOK_AHEAD)):
            if (request := self.waiting.requests.get(request_id)) is None:
                continue
            jump = Jump(self.waiting.joins, None, frozenset(passed))
            if self._admit_past(request, jump, step, now):
                self._overdue.took_last_admission = True
                return request
            passed.append(request.id)
        return None

    def _needs_prefill(self, request: Request) -> bool:
        return request.id in self.running and not request.deferred and request not in self.in_flight

    def _admit_past(self, request: Request, jump: Jump, step: int, now: float) -> bool:
        """Admits a request ahead of others, which need more blocks than are free.

        It may be preempted for them later, and so may pass only if it has never been preempted.
        """
        small = self.waiting.remaining[request.id] <= self.pool.available * self.blocks.block_size
        if request.preempted or not small or not self._admit(request, step, now):
            return False
        request.jump = jump
        return True

    def _may_be_passed(self, blocked: Request) -> bool:
        """Not once only its passers are in its way. One that is being fetched cannot be preempted,
        so a steady supply of them would keep it waiting for ever."""
        if self.holding >= self._max_running:
            return False
        arriving = self.transfers.arriving.values()
        passers = self.waiting.passers(blocked, [*self.running.values(), *arriving])
        return not passers or not self.blocks.would_admit(blocked, passers)

    def _take_back_blocks(self, overdue: Request | None, step: int, now: float) -> None:
        """Admits the first waiting request if only those that passed it are in its way."""
        is_waiting = overdue is not None and overdue.id in self.waiting.requests
        first = overdue if is_waiting else self.waiting.first()
        if first is None:
            return
        passers = self.waiting.passers(first, self.running.values())
        if not passers or not self.blocks.would_admit(first, passers):
            return
        while not self._admit(first, step, now) and passers:
            self._preempt(passers.pop(), now)
        self._overdue.took_last_admission = is_waiting

    def _grow(self, batch: Batch, now: float) -> bool:
        """Gives a block to each request that has filled its last. Returns whether it preempted."""
        preempted = False
        full = self.blocks.find_full(self.running.values())
        if not self.blocks.can_grow(full):
            self.transfers.give_way()
            by_urgency = sorted(self.running.values(), key=lambda r: (r.priority, r.id))
            while not self.blocks.can_grow(full):
                victim = by_urgency.pop()
                preempted = True
                if victim in full:
                    full.remove(victim)
                self._preempt(victim, now)
        for request in full:
            self.blocks.grow(request, batch)
        return preempted

    def _preempt(self, request: Request, now: float) -> None:
        self._counters.preemptions += 1
        self._retire(request)
        request.deferred = False
        request.preempted = True
        self._queue_again(request, now)

    def _queue_again(self, request: Request, now: float) -> None:
        self.blocks.release(request)
        request.computed = 0
        self._enqueue(request, now)

    def _admit(self, request: Request, step: int, now: float) -> bool:
        if self.holding >= self._max_running:
            self._lacked_room = True
            return False
        if not self.blocks.admit(request):
            self._lacked_room |= not self.transfers.give_way_to(request)
            return False
        self.waiting.discard(request.id)
        self._overdue.forget(request.id)
        self._overdue.took_last_admission = False
        request.jump = None
        if request.first_admission is None:
            hits = min(request.computed, request.prompt_length)
            if not request.is_taken_over:
                self._counters.prefix_cache_hit_tokens += hits
            request.first_admission = FirstAdmission(
                queue_seconds=now - request.arrived,
                step=step,
                steps_missed=step - request.arrival_step - 1,
                cached_tokens=hits,
                step_wait_seconds=request.step_wait,
            )
        if request.fetch_end:
            self.transfers.fetch(request)
        else:
            request.source = None
            self._start(request, now)
        return True

    def _start(self, request: Request, now: float) -> None:
        self.running[request.id] = request
        self._admitted[request.id] = request.admission()
        if request.remaining > 1:
            self._overdue.waits(request.id, now)

    def _enqueue(self, request: Request, since: float) -> None:
        self._overdue.waits(request.id, since)
        self.waiting.push(request, self.blocks.tokens_to_compute(request))

    def _retire(self, request: Request) -> None:
        del self.running[request.id]
        self._overdue.forget(request.id)
        if self._admitted.pop(request.id, None) is None:
            self._released.append(request.id)

    def _stop(self, request: Request) -> None:
        self._retire(request)
        self.waits.forget(request.id)
        self.saves.add_output(request)
        if request not in self.in_flight:  # Otherwise the worker is still writing to its blocks.
            self.blocks.release(request)

    def _count(self, ran: dict[Request, int], result: ForwardComplete) -> None:
        tokens = sum(ran.values())
        self._tokens_computed += tokens
        if result.seconds:  # Otherwise there was no forward pass.
            if self._budget is not None:
                self._budget.observe(result, self._demand)
            self.fetch_costs.observe_step(result)
            if self._drafts is not None:
                self._drafts.observe(result, self._demand)
        self._counters.steps += 1
        self._counters.step_tokens += tokens
        if not ran:
            self._counters.empty_steps += 1
        self.gap_seconds = result.gap_seconds

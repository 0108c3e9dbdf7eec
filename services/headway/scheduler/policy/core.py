"""Forms a batch from the queue, and completes it."""

from collections import defaultdict
from collections.abc import Callable

from headway.common.steps.limits import MAX_STEP_TOKENS
from headway.scheduler.policy.cache.block_manager import BlockManager
from headway.scheduler.policy.cost.budget import FLOOR, Budget
from headway.scheduler.policy.cost.drafts import Drafts
from headway.scheduler.policy.cost.fetch_costs import FetchCosts
from headway.scheduler.policy.cost.model import CostModel
from headway.scheduler.policy.prefixes.transfers import Transfers
from headway.scheduler.policy.prefixes.waits import Waits
from headway.scheduler.policy.queue.admission import Queue
from headway.scheduler.policy.request import Progress, Request, Status
from headway.scheduler.policy.slices import Slices
from headway.scheduler.settings import Scheduling
from headway.v1.batch_pb2 import Batch, Demand, ForwardComplete, Outcome
from headway.v1.common_pb2 import (
    FINISH_REASON_LENGTH,
    FINISH_REASON_STOP,
    FINISH_REASON_UNSPECIFIED,
)
from headway.v1.scheduler_pb2 import Counters
from headway.v1.transfer_pb2 import Found, TransferEnded
from headway.v1.worker_pb2 import CommandRequest, WorkerInfo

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
        self.model = CostModel(worker.capacity.expert_share)
        self.fetch_costs = FetchCosts(settings, self.model)
        saving = worker.has_store and caching and settings.prefix_fetch != "never"
        self.transfers = Transfers(self.blocks, command, self.fetch_costs, counters, saving)
        overdue = settings.overdue_seconds
        self.waits = Waits(
            self.blocks, self.transfers, self.fetch_costs, command, worker.has_store, overdue
        )
        self.queue = Queue(settings, self.blocks, self.transfers, self.waits, counters)
        self.waiting, self.running = self.queue.waiting, self.queue.running
        self._counters = counters
        self._slices = Slices(
            self.queue, self.waits, self.blocks, self.model, worker.capacity.layers
        )
        self._budget = Budget(settings, self.model, worker.capacity)
        self.budget = settings.max_step_tokens or FLOOR  # Of the last batch, in tokens.
        speculates = settings.speculate == "lookup" and worker.capacity.checks_drafts
        self._drafts = Drafts(self.model) if speculates else None
        self._demand, self._formed = Demand(), 0.0  # Of the last batch.
        self._next_demand = Demand()
        self._streams_wait = False  # Whether some were left out of the last batch.
        self.limit_steps(0)
        self.in_flight: dict[Request, int] = {}  # The batch in flight, with token counts.

    @property
    def backlog(self) -> int:
        return self._ready_tokens + self.waits.backlog

    @property
    def _ready_tokens(self) -> int:
        """The part of the backlog that a batch could take now."""
        begun = sum(len(one.tokens) - one.computed for one in self.running.values())
        return self.queue.waiting_tokens + begun

    @property
    def in_flight_tokens(self) -> int:
        """The part of the backlog in the running step. A cancelled request is in neither."""
        counts = self.in_flight.items()
        return sum(count - len(one.draft) for one, count in counts if one.id in self.running)

    def add(self, request: Request) -> None:
        """Hashing happens here, during the forward pass, and not in the gap after it."""
        request.priority = max(request.priority, self.settings.min_priority)
        if self.waits.begin(request, request.arrived):
            self._arrive(request)

    def found(self, found: Found, now: float) -> None:
        if found.peer_failed:
            self._counters.prefix_fetch_failures += 1
        if (request := self.waits.on_found(found, now)) is not None:
            self._arrive(request)

    def cancel(self, request_id: int) -> None:
        self.waits.forget(request_id)
        if request := self.waiting.get(request_id) or self.transfers.arriving.get(request_id):
            self.queue.move(request, Status.ENDED)
        self.transfers.abort(request_id)
        if (request := self.running.get(request_id)) is not None:
            self._stop(request)

    def transfer_ended(self, ended: TransferEnded, now: float) -> None:
        """A request computes whatever its fetch did not bring."""
        if (request := self.transfers.end(ended, now)) is None:
            return
        if ended.whole or self.blocks.keeps_every_position:
            self.queue.move(request, Status.RUNNING)
        else:  # Its window and its state are those of the fetch's end.
            self.queue.move(request, Status.WAITING)
            if request.first_admission is not None:
                cached = len(request.tokens) - request.work
                request.first_admission.cached_tokens = min(cached, request.prompt_length)

    def mask_ready(self, request_id: int) -> None:
        if (request := self.running.get(request_id)) is not None:
            request.deferred = False

    def limit_steps(self, peers_tokens: int) -> None:
        """To what the memory of the group's workers has room for. A limit of 0 is none."""
        limits = peers_tokens, self._capacity.max_step_tokens, self.settings.max_step_tokens
        self._step_limit = min(filter(None, limits), default=MAX_STEP_TOKENS)
        self.queue.max_running = min(self.settings.max_running, self._step_limit)  # All fit.

    def form_batch(self, step: int, now: float, *, even_empty: bool = False) -> Batch | None:
        """Streams join first. Prompts share what is left of the budget."""
        batch = Batch(step=step)
        for request in self.waits.end_due(now):
            self._arrive(request)
        streams = self.queue.begin_batch(batch, now)
        kept = self._slices.kept_tokens()
        limit = max(self._step_limit, kept)  # A chunk may be older than the limit.
        # Streams that do not fit beside the chunks under way take turns with their slices.
        self._streams_wait = len(streams) > limit - kept and not self._streams_wait
        self.in_flight = dict.fromkeys(streams[: limit - kept * self._streams_wait], 1)
        batch.context = sum(len(request.tokens) for request in self.in_flight)
        demand = batch.demand
        demand.decoding = len(self.in_flight)
        demand.prefill_tokens = self._ready_tokens - len(streams)
        self.budget = min(max(self.budget, demand.decoding + FLOOR), self._step_limit)
        if demand.prefill_tokens:
            self._add_prompts(batch, limit - demand.decoding, now)

        has_chunks = self._slices.kept_tokens() > 0
        if not (self.in_flight or even_empty or has_chunks):
            return None
        demand.MergeFrom(self._next_demand)
        self._demand, self._formed, self._next_demand = demand, now, Demand()
        if not demand.prefilling_ranks and not has_chunks:
            self._add_drafts(batch, self.budget - demand.decoding)
        self.queue.announce(batch)
        batch.sequence_ids.extend([request.id for request in self.in_flight])
        batch.token_counts.extend(self.in_flight.values())
        is_midway = 0 < batch.slice.end_layer < self._capacity.layers
        demand.continuing_ranks = int(is_midway or any(map(_goes_on, self.in_flight)))
        demand.surprised_ranks = int(self.model.is_surprised)
        if self.blocks.states is not None:
            self.blocks.states.plan(self.in_flight, batch)
        return batch

    def complete(self, result: ForwardComplete) -> list[Progress]:
        ran = self.in_flight
        self._counters.empty_steps += not ran
        self.in_flight = {}
        for request in self._slices.complete(result):
            del ran[request]
            if request.status is Status.ENDED:  # Cancelled during the step.
                self.blocks.release(request)
        self.model.observe(result, self._demand)
        self._budget.traffic.add(result, self._formed)
        self._counters.steps += 1
        self._counters.step_tokens += sum(ran.values())
        outcomes = defaultdict[int, list[Outcome]](list)
        for one in result.outcomes:
            outcomes[one.sequence_id].append(one)
        progress = []
        for request, count in ran.items():
            *right_drafts, outcome = outcomes.get(request.id) or [NO_OUTCOME]
            kind = outcome.WhichOneof("kind")
            if kind == "deferred":
                request.deferred = True
                count -= 1
            if request.draft:
                count -= self._accept(request, right_drafts)
            start = request.computed
            end = start + count
            request.computed, request.chunk = end, 0
            self.blocks.advance(request, start)
            if start < request.prompt_length:
                self._counters.prefill_tokens += min(end, request.prompt_length) - start
                request.scored += len(outcome.prompt_logprobs)
            if request.id not in self.running:  # Cancelled during the step.
                self.blocks.release(request)
                continue
            if request.work:
                self.queue.end_turn(request, count)
            if right_drafts:
                progress += [Progress(request, one) for one in right_drafts]
            if kind == "token_id":
                progress.append(self._append(request, outcome))
            elif kind in ("grammar_error", "error"):
                self._stop(request)
                progress.append(Progress(request, outcome, failed=True))
            elif outcome.prompt_logprobs:
                progress.append(Progress(request, outcome))
        return progress

    def _arrive(self, request: Request) -> None:
        is_new = not request.ticket  # Otherwise it has stepped aside for a leader.
        self.queue.move(request, Status.WAITING)
        if is_new and not request.is_taken_over:
            self._next_demand.arrivals += 1
            if self._next_demand.arrivals <= REPORTED_ARRIVALS:
                self._next_demand.arrival_tokens.append(request.work)

    def _add_prompts(self, batch: Batch, room: int, now: float) -> None:
        """The batch's `demand` has all their tokens, and is left with those after this step."""
        demand = batch.demand
        demand.contested_ranks = int(self.queue.is_contested)
        plan = self._budget.plan(demand, batch.context, now)
        prompts = self._slices.fill(batch, plan, room)
        self.in_flight |= {request: request.chunk for request in prompts}
        self.budget = demand.decoding + max(min(plan.tokens, room), sum(r.chunk for r in prompts))
        demand.prefilling_ranks = int(bool(prompts))
        self._offer(batch, prompts)
        if batch.slice.end_layer < self._capacity.layers:
            del prompts[len(prompts) - batch.slice.sequences :]
        demand.prefill_tokens -= min(demand.prefill_tokens, sum(one.chunk for one in prompts))
        pending = len(self.waiting) + len(self.running) - demand.decoding
        demand.prompts = pending - sum(one.chunk == one.remaining for one in prompts)

    def _offer(self, batch: Batch, prompts: list[Request]) -> None:
        """The largest of them, for idle ranks to take rows of. They are the batch's last."""
        unscored = [one for one in prompts if not one.sampling.HasField("prompt_logprobs")]
        if (request := max(unscored, key=lambda one: one.chunk, default=None)) is None:
            return
        offer, from_end = batch.offer, len(prompts) - prompts.index(request)
        offer.sequence = len(self.in_flight) - from_end
        offer.sliced = from_end <= batch.slice.sequences
        offer.start, offer.tokens = request.computed, request.chunk
        offer.seconds = self.model.own_seconds(request.computed, request.chunk, self._capacity)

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

    def _append(self, request: Request, outcome: Outcome) -> Progress:
        token = outcome.token_id
        request.tokens.append(token)
        request.drawn += 1
        if request.drawn == 1:
            self.waits.forget(request.id)
            self.transfers.save_prompt(request)
        finish = FINISH_REASON_UNSPECIFIED
        if token in request.stop_ids:
            finish = FINISH_REASON_STOP
        elif len(request.tokens) >= request.max_length:
            finish = FINISH_REASON_LENGTH
        if finish:
            self._stop(request)
        elif request.lease is not None:
            self.queue.move(request, Status.ENDED)
            self.transfers.lease(request, request.lease.key)
        return Progress(request, outcome, finish, request.drawn == 1)

    def _stop(self, request: Request) -> None:
        self.queue.move(request, Status.ENDED)
        self.waits.forget(request.id)
        self.transfers.save_output(request)
        if request not in self.in_flight:  # Otherwise the worker is still writing to its blocks.
            self.blocks.release(request)


def _goes_on(request: Request) -> bool:
    """Whether it will be in a later batch than the one that has it, unless it stops early."""
    if 0 < request.chunk < request.remaining:
        return True
    return request.lease is None and len(request.tokens) + 1 < request.max_length

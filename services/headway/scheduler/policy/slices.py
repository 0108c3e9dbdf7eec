"""Fills a batch with prompts. A short one goes through all the layers in one step. A long one goes
in chunks, and a chunk through a few layers in each step: a *slice*."""

from collections.abc import Iterator
from dataclasses import dataclass

from headway.common.steps.cost import context
from headway.scheduler.policy.cache.block_manager import BlockManager
from headway.scheduler.policy.cost.budget import FLOOR, Plan
from headway.scheduler.policy.cost.model import CostModel
from headway.scheduler.policy.prefixes.waits import Waits
from headway.scheduler.policy.queue.admission import Queue
from headway.scheduler.policy.request import Request, Status
from headway.v1.batch_pb2 import Batch, ForwardComplete, Slice


@dataclass(eq=False)
class Chunk:
    requests: list[Request]  # Each has its `chunk` tokens in it.
    layer: int = 0  # Where its next slice begins.


class Slices:
    """Several chunks can be under way, so that none stands before a more urgent prompt."""

    def __init__(
        self, queue: Queue, waits: Waits, blocks: BlockManager, model: CostModel, layers: int
    ) -> None:
        self._queue = queue
        self._waits = waits
        self._blocks = blocks
        self._model = model
        self._layers = layers
        self._chunks: list[Chunk] = []
        self._running: tuple[Chunk, int] | None = None  # With the end of its slice.

    def kept_tokens(self) -> int:
        """Of the chunks under way, which a cancelled or preempted request leaves here."""
        for chunk in self._chunks:
            chunk.requests = [r for r in chunk.requests if r.chunk and r.status is Status.RUNNING]
        self._chunks = [chunk for chunk in self._chunks if chunk.requests]
        return sum(request.chunk for chunk in self._chunks for request in chunk.requests)

    def fill(self, batch: Batch, plan: Plan, room: int) -> list[Request]:
        """Those whose `chunk` joins the batch: short prompts in the queue's order, up to the first
        long one, and then a slice. The batch has `room` for so many tokens, as have all chunks."""
        whole: list[Request] = []
        chunk, kept = None, self.kept_tokens()
        tokens, seconds, prompts = min(plan.tokens, room), plan.seconds, self._queue.prompts()
        while tokens > 0 and (request := next(prompts, None)) is not None:
            if request.chunk:
                chunk = next(one for one in self._chunks if request in one.requests)
                break
            is_long = plan.cost(request.computed, request.remaining) > plan.long_seconds
            floods = plan.is_contested and self._queue.has_backlog(request)
            if request.remaining > 1 and (is_long or floods):
                if room - kept < min(request.remaining, kept):  # The oldest must end first.
                    chunk = self._chunks[0]
                else:
                    chunk = self._begin(request, prompts, batch, plan, room - kept)
                break
            most = min(request.remaining, tokens)
            if not (count := plan.fitting(request.computed, most, seconds, 0 if whole else FLOOR)):
                break
            whole.append(request)
            count = self._take(request, count, batch)
            self._queue.charge(request, count)
            batch.context += context(request.computed, count)
            tokens, room = tokens - count, room - count
            seconds -= plan.cost(request.computed, count)
        batch.cuts_in = bool(whole)
        if chunk is None:
            return whole
        if (one := self._next_slice(chunk, plan, seconds)) is None or one.tokens > room:
            return whole
        batch.slice.CopyFrom(one)
        self._running = chunk, one.end_layer
        share = (one.end_layer - chunk.layer) / self._layers
        for request in chunk.requests:
            self._queue.charge(request, request.chunk * share)
        return whole + chunk.requests

    def complete(self, result: ForwardComplete) -> list[Request]:
        """Returns those of the batch that have yet to go through the last layer."""
        if self._running is None:
            return []
        (chunk, end), self._running = self._running, None
        chunk.layer = chunk.layer if result.slice_put_off else end
        return chunk.requests if chunk.layer < self._layers else []

    def _begin(
        self, first: Request, prompts: Iterator[Request], batch: Batch, plan: Plan, room: int
    ) -> Chunk:
        """Its first prompt may take all of it. Others join within the budget, but only whole if the
        chunk may take several steps."""
        seconds = plan.chunk_seconds
        if (windows := self._blocks.windows) is not None:
            spare_blocks = windows.pool.available // 2
            room = min(room, windows.room(first) + spare_blocks * self._blocks.block_size)
        self._chunks.append(chunk := Chunk([]))
        most = min(first.remaining, plan.chunk_tokens, room)
        request, count = first, plan.fitting(first.computed, most, seconds)
        room = min(plan.tokens, room)
        while True:
            chunk.requests.append(request)
            room -= self._take(request, count, batch)
            seconds -= plan.cost(request.computed, request.chunk)
            if room <= 0 or (following := next(prompts, None)) is None or following.chunk:
                return chunk
            request = following
            count = plan.fitting(request.computed, min(request.remaining, room), seconds, 0)
            must_fit = plan.chunk_seconds > plan.slice_seconds
            if count <= 1 or (must_fit and count < request.remaining):
                return chunk

    def _take(self, request: Request, tokens: int, batch: Batch) -> int:
        request.chunk = self._blocks.make_room(request, tokens, batch)
        self._waits.lead(request)
        return request.chunk

    def _next_slice(self, chunk: Chunk, plan: Plan, most_seconds: float) -> Slice | None:
        """Slices of the same layers run side by side, and others one after another. So a chunk goes
        along with the group's leading one, or waits for that, unless it would hold up little."""
        model, layers = self._model, self._layers
        one = Slice(
            sequences=len(chunk.requests),
            tokens=sum(request.chunk for request in chunk.requests),
            context=sum(context(request.computed, request.chunk) for request in chunk.requests),
            first_layer=chunk.layer,
            yields=not model.latest.slice_put_off,
        )

        def seconds_left(of: Slice, per_token: float) -> float:
            seconds = plan.reading + per_token * of.tokens + plan.per_position * of.context
            return seconds * (1 - of.first_layer / layers)

        layer_seconds = seconds_left(one, plan.per_token) / (layers - chunk.layer)
        aim = min(plan.slice_seconds + layer_seconds / 4, most_seconds + plan.reading)
        one.stride = int(max(1, min(aim / layer_seconds, layers)))
        one.end_layer = min(chunk.layer + one.stride, layers)
        lead, peers = model.latest.leading_slice, model.peers.prefilling_ranks
        if peers and lead.first_layer <= chunk.layer < lead.end_layer:
            one.end_layer = lead.end_layer
        elif peers and lead.tokens:
            held_up = peers * seconds_left(one, model.cost().token_us / 1e6)
            return one if held_up < seconds_left(lead, plan.per_token) else None
        return one

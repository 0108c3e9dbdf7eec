"""Runs one step: applies the batch's changes, does the forward pass and samples."""

import time
from itertools import accumulate

import numpy as np

from headway.engine.exchange.channels import PeerChannels
from headway.engine.exchange.meter import Meter
from headway.engine.exchange.transport import Transport
from headway.engine.kv_cache import KvCache
from headway.engine.sampling.grammars import GrammarStates
from headway.engine.sampling.sampler import find_picks, sample
from headway.engine.sequence import Sequence
from headway.engine.settings import Compute
from headway.engine.step import Placement, Step
from headway.models.decoder import Decoder
from headway.models.exchange import Exchange
from headway.ops.delta import StateSlots
from headway.ops.draws import Ints
from headway.ops.interface import Sequences
from headway.v1.batch_pb2 import Batch, ForwardComplete
from headway.worker.group.recent_load import RecentLoad
from headway.worker.metrics import StepRecord, WorkerMetrics
from headway.worker.watchdog import Watchdog


class Runner:
    """A step changes a sequence only once its forward pass has ended. So a broken step can be run
    again: it writes the same keys and values to the same blocks, and no state that it reads."""

    def __init__(
        self,
        model: Decoder,
        transport: Transport,
        kv: KvCache,
        compute: Compute,
        metrics: WorkerMetrics,
        watchdog: Watchdog,
        load: RecentLoad | None,
    ) -> None:
        self._watchdog = watchdog
        self._metrics = metrics
        self._load = load
        self._model = model
        self._transport = transport
        self._block_size = compute.block_size
        self.kv = kv
        self._sequences: dict[int, Sequence] = {}
        self._applied = Batch()
        self._placement: Placement | None = None
        self._ended = 0.0
        self._read_counts()

    def run(self, step: Step, channels: PeerChannels, grammars: GrammarStates) -> ForwardComplete:
        with self._watchdog.watching(channels):
            self._apply(step.batch, grammars)
            if not step.tokens:
                return step.new_result()
            self._model.ops.copies.wait()  # On a new thread, this also selects the worker's GPU.
            self._place_experts(step)
            try:
                return self._run(step, self._transport.begin(step, channels))
            finally:
                self._model.ops.copies.wait()  # Even a broken step must have left the KV blocks.
                self._transport.end()

    def _place_experts(self, step: Step) -> None:
        if step.placement is not self._placement:
            self._model.expert_map.place(step.placement.layers)
            self._placement = step.placement
        self._model.expert_map.begin(step.number, step.tokens)

    def _run(self, step: Step, exchange: Exchange) -> ForwardComplete:
        batch = step.batch
        result = step.new_result()
        ran = [self._sequences[sequence_id] for sequence_id in batch.sequence_ids]
        counts = list(batch.token_counts)
        drafts = _drafts(batch)
        token_ids, sequences = self._next_tokens(ran, counts, drafts)
        picks = find_picks(ran, counts, drafts)

        meter = Meter(exchange)
        on_layer = self._watchdog.note_progress
        started = time.perf_counter()
        if ran:
            wanted = [pick.row for pick in picks]
            states = _state_slots(batch) if self._model.spec.recurrent_layers else None
            hidden = self._model.forward(
                token_ids, sequences, self.kv.caches, meter, wanted, on_layer, states
            )
            for sequence, count, draft in zip(ran, counts, drafts, strict=True):
                sequence.computed += count - len(draft)
            sample(self._model, hidden, picks, result)
        else:
            self._model.forward_empty(meter, on_layer)
        self._model.ops.copies.wait()  # A step that samples nothing has only been queued so far.
        result.gap_seconds = started - self._ended if step.number > 1 else 0.0
        self._ended = time.perf_counter()
        result.seconds = self._ended - started
        self._metrics.step(StepRecord.of(batch, result, meter.seconds))
        self._read_counts()
        if self._load is not None:
            self._load.note_step(self._metrics.tokens_by_expert)
        return result

    def _read_counts(self) -> None:
        if self._model.spec.sparse_layers:
            by_expert, by_rank = self._model.expert_map.counts()
            self._metrics.tokens_by_expert = by_expert
            self._metrics.tokens_by_rank = by_rank

    def _apply(self, batch: Batch, grammars: GrammarStates) -> None:
        if batch is self._applied:
            return
        if batch.session != self._applied.session:
            self._sequences.clear()
        self._applied = batch
        for sequence_id in batch.released:
            del self._sequences[sequence_id]
        for admission in batch.admitted:
            grammar = grammars.get(batch.session, admission.id)
            self._sequences[admission.id] = Sequence(admission, grammar, grammars.spell)
        for new in batch.new_blocks:
            sequence = self._sequences[new.sequence_id]
            (sequence.window_blocks if new.windowed else sequence.blocks).append(new.block_id)

    def _next_tokens(
        self, ran: list[Sequence], counts: list[int], drafts: list[list[int]]
    ) -> tuple[Ints, list[Sequences]]:
        """Each sequence's next tokens, and where they stand in each pool."""
        token_ids: list[int] = []
        positions: list[int] = []
        for sequence, count, draft in zip(ran, counts, drafts, strict=True):
            start = sequence.computed
            end = start + count
            token_ids += sequence.tokens[start:end] + draft
            positions += range(start, end)
        tables = {0: [sequence.blocks for sequence in ran]}  # By window.
        if window := self._model.spec.window:
            tables[window] = [sequence.window_blocks for sequence in ran]
        return np.array(token_ids, np.int32), [
            Sequences(
                row_starts=np.array([0, *accumulate(counts)], np.int32),
                positions=np.array(positions, np.int32),
                block_starts=np.array([0, *accumulate(map(len, own))], np.int32),
                block_ids=np.frombuffer(bytearray().join(own), np.int32),
                block_size=self._block_size,
                window=window,
            )
            for window, own in tables.items()
        ]


def _drafts(batch: Batch) -> list[list[int]]:
    """For each sequence."""
    drafts = {draft.sequence_id: [*draft.token_ids] for draft in batch.drafts}
    return [drafts.get(sequence_id, []) for sequence_id in batch.sequence_ids]


def _state_slots(batch: Batch) -> StateSlots:
    row_starts = np.array([0, *accumulate(batch.token_counts)], np.int32)
    targets = np.full(row_starts[-1], -1, np.int32)
    targets[list(batch.states.target_rows)] = batch.states.targets
    return StateSlots(row_starts, np.array(batch.states.sources, np.int32), targets)

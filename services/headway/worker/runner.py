"""Runs one step: applies the batch's changes, does the forward pass and samples."""

import time
from itertools import accumulate
from typing import Protocol

import numpy as np

from headway.models.decoder import Decoder
from headway.models.exchange import Exchange
from headway.ops.base import Sequences
from headway.ops.draws import Ints
from headway.v1.worker_pb2 import Batch, ForwardComplete
from headway.worker.group import Mail
from headway.worker.kv_pool import KvPool
from headway.worker.lockstep import Step
from headway.worker.sampler import find_picks, sample
from headway.worker.sequence import Sequence
from headway.worker.settings import Compute


class Transport(Exchange, Protocol):
    """An exchange that is told of each step. `end` follows `begin`, even if the step fails."""

    def begin(self, step: Step, mail: Mail) -> None: ...

    def end(self) -> None: ...


class Runner:
    def __init__(
        self, model: Decoder, exchange: Transport, kv_blocks: int, compute: Compute
    ) -> None:
        self._model, self._exchange, self._block_size = model, exchange, compute.block_size
        self.kv = KvPool(model.spec, model.ops, kv_blocks, compute)
        self._sequences: dict[int, Sequence] = {}
        self._ended = 0.0

    def run(self, step: Step, mail: Mail) -> ForwardComplete:
        try:
            self._exchange.begin(step, mail)
            return self._run(step)
        finally:
            self._exchange.end()

    def _run(self, step: Step) -> ForwardComplete:
        batch = step.batch
        result = ForwardComplete(
            epoch=batch.epoch, step=batch.step, group_token_counts=step.token_counts
        )
        self._apply(batch)
        ran = [self._sequences[sequence_id] for sequence_id in batch.sequence_ids]
        counts = list(batch.token_counts)
        token_ids, sequences = self._advance(ran, counts)
        picks = find_picks(ran, counts)

        started = time.perf_counter()
        if ran:
            wanted = [pick.row for pick in picks]
            hidden = self._model(token_ids, sequences, self.kv.caches, self._exchange, wanted)
            sample(self._model, hidden, picks, result)
        else:
            self._model.forward_empty(self._exchange)
        result.gap_seconds = started - self._ended if batch.step > 1 else 0.0
        self._ended = time.perf_counter()
        result.seconds = self._ended - started
        return result

    def _apply(self, batch: Batch) -> None:
        if batch.step == 1:
            self._sequences.clear()
        for sequence_id in batch.released:
            del self._sequences[sequence_id]
        for admission in batch.admitted:
            self._sequences[admission.id] = Sequence(admission)
        for sequence_id, block in zip(batch.grown, batch.grown_block_ids, strict=True):
            self._sequences[sequence_id].blocks.append(block)

    def _advance(self, ran: list[Sequence], counts: list[int]) -> tuple[Ints, Sequences]:
        """Takes each sequence's next tokens, and says where they stand."""
        token_ids: list[int] = []
        positions: list[int] = []
        for sequence, count in zip(ran, counts, strict=True):
            start = sequence.computed
            sequence.computed = end = start + count
            token_ids += sequence.tokens[start:end]
            positions += range(start, end)
        tables = [sequence.blocks for sequence in ran]
        return np.array(token_ids, np.int32), Sequences(
            row_starts=np.array([0, *accumulate(counts)], np.int32),
            positions=np.array(positions, np.int32),
            block_starts=np.array([0, *accumulate(map(len, tables))], np.int32),
            block_ids=np.frombuffer(bytearray().join(tables), np.int32),
            block_size=self._block_size,
        )

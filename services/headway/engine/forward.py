"""One forward pass over a batch: from sequences to the arrays that the model takes, and back."""

from collections.abc import Callable, Mapping
from itertools import accumulate

import numpy as np

from headway.engine.kv_cache import KvCache
from headway.engine.sampling.sampler import find_picks, sample
from headway.engine.sampling.sequence import Sequence
from headway.models.decoder import Decoder
from headway.models.exchange import Exchange
from headway.ops.delta import StateSlots
from headway.ops.interface import Sequences
from headway.v1.batch_pb2 import Batch, ForwardComplete


class Forward:
    """It changes a sequence only once the model has run. So a broken pass can be run again: it
    writes the same keys and values to the same blocks, and no state that it reads."""

    def __init__(
        self, model: Decoder, kv: KvCache, batch: Batch, sequences: Mapping[int, Sequence]
    ) -> None:
        self._model = model
        self._kv = kv
        self._states = _state_slots(batch) if model.spec.recurrent_layers else None
        self._sequences = [sequences[sequence_id] for sequence_id in batch.sequence_ids]
        self._counts = list(batch.token_counts)
        drafts = {draft.sequence_id: [*draft.token_ids] for draft in batch.drafts}
        self._drafts = [drafts.get(sequence.id, []) for sequence in self._sequences]
        self._picks = find_picks(self._sequences, self._counts, self._drafts)

        token_ids: list[int] = []
        positions: list[int] = []
        for sequence, count, draft in zip(self._sequences, self._counts, self._drafts, strict=True):
            start = sequence.computed
            end = start + count
            token_ids += sequence.tokens[start:end] + draft
            positions += range(start, end)
        self._token_ids = np.array(token_ids, np.int32)
        self._in_pools = self._locate(positions)

    def run(
        self, exchange: Exchange, on_layer: Callable[[], None], result: ForwardComplete
    ) -> None:
        """Adds the outcomes to `result`."""
        if not self._sequences:
            self._model.forward_empty(exchange, on_layer)
            return
        caches, wanted = self._kv.caches, [pick.row for pick in self._picks]
        hidden = self._model.forward(
            self._token_ids, self._in_pools, caches, exchange, wanted, on_layer, self._states
        )
        for sequence, count, draft in zip(self._sequences, self._counts, self._drafts, strict=True):
            sequence.computed += count - len(draft)
        sample(self._model, hidden, self._picks, result)

    def _locate(self, positions: list[int]) -> list[Sequences]:
        """Where the tokens stand in each pool of blocks."""
        tables = {0: [sequence.blocks for sequence in self._sequences]}  # By window.
        if window := self._model.spec.window:
            tables[window] = [sequence.window_blocks for sequence in self._sequences]
        return [
            Sequences(
                row_starts=np.array([0, *accumulate(self._counts)], np.int32),
                positions=np.array(positions, np.int32),
                block_starts=np.array([0, *accumulate(map(len, own))], np.int32),
                block_ids=np.frombuffer(bytearray().join(own), np.int32),
                block_size=self._kv.block_size,
                window=window,
            )
            for window, own in tables.items()
        ]


def _state_slots(batch: Batch) -> StateSlots:
    row_starts = np.array([0, *accumulate(batch.token_counts)], np.int32)
    targets = np.full(row_starts[-1], -1, np.int32)
    targets[list(batch.states.target_rows)] = batch.states.targets
    return StateSlots(row_starts, np.array(batch.states.sources, np.int32), targets)

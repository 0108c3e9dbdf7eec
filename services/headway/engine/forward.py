"""One forward pass over a batch: from sequences to the arrays that the model takes, and back."""

from collections.abc import Callable, Iterator, Mapping
from itertools import accumulate

import numpy as np
from paddle import Tensor

from headway.common.steps.cost import stretches
from headway.engine.kv_cache import KvCache
from headway.engine.sampling.sampler import find_picks, sample
from headway.engine.sampling.sequence import Parked, Sequence
from headway.engine.step import ProtocolError, Step
from headway.models.decoder import Decoder
from headway.models.exchange import Exchange
from headway.ops.delta import StateSlots
from headway.ops.draws import Ints
from headway.ops.interface import Sequences
from headway.v1.batch_pb2 import ForwardComplete


class Forward:
    """A slice's sequences are the batch's last. So the rows of any layer are those of the batch's
    first so many sequences, and nothing moves when the slice joins or leaves.

    It changes a sequence only once the model has run. So a broken pass can be run again: it writes
    the same keys and values to the same blocks, and no state or parked row that it reads.
    """

    def __init__(
        self, model: Decoder, kv: KvCache, step: Step, sequences: Mapping[int, Sequence]
    ) -> None:
        self._model = model
        self._kv = kv
        self._step = step
        batch = step.batch
        self._whole = len(batch.sequence_ids) - batch.slice.sequences
        self._sliced_layers = range(batch.slice.first_layer, batch.slice.end_layer)
        running = self._whole if step.puts_off_slices else len(batch.sequence_ids)
        self._sequences = [sequences[sequence_id] for sequence_id in batch.sequence_ids[:running]]
        self._counts = batch.token_counts[:running]
        self._row_starts = [0, *accumulate(self._counts)]
        drafts = {draft.sequence_id: [*draft.token_ids] for draft in batch.drafts}
        self._drafts = [drafts.get(sequence.id, []) for sequence in self._sequences]

    def run(
        self, exchange: Exchange, on_layer: Callable[[], None], result: ForwardComplete
    ) -> None:
        """Adds the outcomes to `result`."""
        model, step = self._model, self._step
        ending = self._sequences_in(model.spec.layers - 1)
        picks = find_picks(self._sequences[:ending], self._counts[:ending], self._drafts[:ending])
        wanted = [pick.row for pick in picks]
        hidden = last = self._input() if self._sequences else None

        for layers in stretches(step.running.values(), model.spec.layers):
            token_counts = step.token_counts_in(layers.start)
            if not (group_tokens := sum(token_counts.values())):
                continue
            model.expert_map.begin(step.number, group_tokens)
            exchange.enter(token_counts)
            if count := self._sequences_in(layers.start):
                own, in_pools = self._rows_of(hidden, count), self._locate(count)
                states = self._state_slots(count) if model.spec.recurrent_layers else None
                last = model.forward(
                    layers, own, in_pools, self._kv.caches, exchange, wanted, on_layer, states
                )
            else:
                model.forward_empty(layers, exchange, on_layer)

        self._park(hidden, ending)
        for sequence, count, draft in self._first(ending):
            sequence.computed += count - len(draft)
            sequence.parked = None
        sample(model, last, picks, result)

    def _sequences_in(self, layer: int) -> int:
        return len(self._sequences) if layer in self._sliced_layers else self._whole

    def _first(self, count: int) -> Iterator[tuple[Sequence, int, list[int]]]:
        """So many sequences, each with its number of tokens and its draft."""
        return zip(self._sequences[:count], self._counts, self._drafts, strict=False)

    def _rows_of(self, hidden: Tensor, count: int) -> Tensor:
        """Those of the first `count` sequences."""
        return hidden if count == len(self._sequences) else hidden[: self._row_starts[count]]

    def _input(self) -> Tensor:
        """Every row, as it enters its first layer of this step."""
        model, layer = self._model, self._sliced_layers.start
        hidden = model.new_hidden(self._row_starts[-1])
        if beginning := self._sequences_in(0):
            model.embed(self._token_ids(beginning), self._rows_of(hidden, beginning))
        for index in range(beginning, len(self._sequences)):
            parked, rows = self._sequences[index].parked, self._counts[index]
            if parked is None or (parked.hidden.shape[0], parked.layer) != (rows, layer):
                raise ProtocolError(f"a slice has {rows} rows that are not parked at layer {layer}")
            model.ops.copies.copy_rows(parked.hidden, 0, hidden, self._row_starts[index], rows)
        return hidden

    def _park(self, hidden: Tensor, first: int) -> None:
        """Keeps the rows of the sequences from `first` on."""
        ops, layers = self._model.ops, self._sliced_layers
        for index in range(first, len(self._sequences)):
            sequence, rows = self._sequences[index], self._counts[index]
            if layers.start and sequence.parked:
                room = sequence.parked.hidden
            else:
                room = ops.allocate([rows, hidden.shape[1]], "float32")
            ops.copies.copy_rows(hidden, self._row_starts[index], room, 0, rows)
            sequence.parked = Parked(room, layers.stop)

    def _token_ids(self, count: int) -> Ints:
        token_ids: list[int] = []
        for sequence, tokens, draft in self._first(count):
            token_ids += sequence.tokens[sequence.computed : sequence.computed + tokens] + draft
        return np.array(token_ids, np.int32)

    def _locate(self, count: int) -> list[Sequences]:
        """Where the tokens of the first `count` sequences stand in each pool of blocks."""
        positions: list[int] = []
        for sequence, tokens, _ in self._first(count):
            positions += range(sequence.computed, sequence.computed + tokens)
        sequences = self._sequences[:count]
        tables = {0: [sequence.blocks for sequence in sequences]}  # By window.
        if window := self._model.spec.window:
            tables[window] = [sequence.window_blocks for sequence in sequences]
        return [
            Sequences(
                row_starts=np.array(self._row_starts[: count + 1], np.int32),
                positions=np.array(positions, np.int32),
                block_starts=np.array([0, *accumulate(map(len, own))], np.int32),
                block_ids=np.frombuffer(bytearray().join(own), np.int32),
                block_size=self._kv.block_size,
                window=window,
            )
            for window, own in tables.items()
        ]

    def _state_slots(self, count: int) -> StateSlots:
        """Those of the first `count` sequences."""
        batch = self._step.batch
        targets = np.full(sum(batch.token_counts), -1, np.int32)
        targets[list(batch.states.target_rows)] = batch.states.targets
        row_starts = np.array(self._row_starts[: count + 1], np.int32)
        sources = np.array(batch.states.sources[:count], np.int32)
        return StateSlots(row_starts, sources, targets[: row_starts[-1]])

"""A prompt's rows on several ranks: what its owner and its helpers send one another.

The owner hands out hidden rows before some layers, and takes them back after. In each of those
layers the members swap keys and values, as whole blocks. Only the owner keeps any.
"""

from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np
from paddle import Tensor

from headway.common.steps.deals import Deal, Terms, first_seen
from headway.engine.exchange.channels import PeerChannels
from headway.engine.kv_cache import locate, new_cache
from headway.engine.settings import Compute
from headway.models.decoder import Decoder
from headway.ops.draws import Ints

PIECE_BYTES = 256 << 10  # Of one copy, so that the next finds it in the processor's cache.


class Team:
    """One member's side of a deal."""

    def __init__(
        self, deal: Deal, rank: int, channels: PeerChannels, model: Decoder, compute: Compute
    ) -> None:
        self.deal = deal
        self._rank = rank
        self._channels = channels
        self._spec = model.spec
        self._copies = model.ops.copies
        self._compute = compute

    def rows_of(self, helper: int, first_row: int) -> Ints:
        """Its rows in a tensor where the deal's first position has `first_row`."""
        positions = np.concatenate(self.deal.runs_of(helper), dtype=np.int32)
        return positions + (first_row - self.deal.edges[0])

    def send_rows(self, peer: int, hidden: Tensor, rows: Ints) -> None:
        for piece in _pieces(rows, 4 * self._spec.hidden_size):
            self._channels.send_array(peer, self._copies.read_rows(hidden, piece))

    def receive_rows(self, peer: int, hidden: Tensor, rows: Ints) -> None:
        width = self._spec.hidden_size
        for piece in _pieces(rows, 4 * width):
            values = self._channels.receive_array(peer, np.empty((len(piece), width), np.float32))
            self._copies.write_rows(hidden, piece, values)

    def swap(self, tables: dict[int, Ints], layer: int, cache: Tensor) -> None:
        """Once this rank's rows are in `cache`. `tables` has the sequence's blocks, by window."""
        kind, compute, copies = self._spec.caches[layer], self._compute, self._copies
        size = compute.block_size * kind.bytes_per_token(compute.kv_dtype)
        members, edges, table = self.deal.members, self.deal.edges, tables[kind.window]
        starts = [edge // compute.block_size for edge in edges]
        starts[0] = first_seen(edges[0], kind.window) // compute.block_size
        copies.wait()
        # Nobody attends to the last run. A member needs those before its own second one.
        for sends in (True, False):
            for run in range(len(edges) - 2):
                holder = members[min(run, len(edges) - 2 - run)]
                readers = [one for one in members[: len(edges) - 2 - run] if one != holder]
                for piece in _pieces(table[starts[run] : starts[run + 1]], size):
                    if sends and holder == self._rank:
                        blocks = copies.read_blocks(cache, piece, size)
                        for reader in readers:
                            self._channels.send_array(reader, blocks)
                    elif not sends and self._rank in readers:
                        blocks = np.empty((len(piece), size), np.uint8)
                        self._channels.receive_array(holder, blocks)
                        copies.write_blocks(cache, piece, blocks)


class Helper:
    """Takes another rank's rows through some layers. Each layer writes over the last one's keys and
    values, and nothing is used again in a later step."""

    def __init__(self, model: Decoder, compute: Compute, terms: Terms) -> None:
        self._model = model
        self._compute = compute
        self._terms = terms

    @cached_property
    def _scratch(self) -> Tensor:
        size, dtype = self._compute.block_size, self._compute.kv_dtype
        kind = next(one for one in self._model.spec.caches if one.bytes_per_token(dtype))
        positions = min(self._terms.positions, self._terms.room / 2 / kind.bytes_per_token(dtype))
        return new_cache(self._model.ops, kind, int(positions) // size + 2, size, dtype)

    def run(self, team: Team, rank: int, layers: range, forward: Callable[..., object]) -> None:
        """`forward` is the model's, and lacks only what concerns the rows."""
        model, deal, size = self._model, team.deal, self._compute.block_size
        runs = deal.runs_of(rank)
        rows = np.arange(sum(map(len, runs)), dtype=np.int32)
        hidden = model.new_hidden(len(rows))
        team.receive_rows(deal.owner, hidden, rows)
        blocks = np.arange(-(-deal.edges[-2] // size), dtype=np.int32)
        tables = {
            window: np.maximum(blocks - first_seen(deal.edges[0], window) // size, -1)
            for window in {model.spec.caches[layer].window for layer in layers}
        }
        sequences = [locate(runs, [table] * 2, size, window) for window, table in tables.items()]
        forward(
            hidden=hidden,
            sequences=sequences,
            caches=[self._scratch] * model.spec.layers,
            wanted=[],
            swap=lambda layer, cache: team.swap(tables, layer, cache),
        )
        if layers.stop < model.spec.layers:
            team.send_rows(deal.owner, hidden, rows)


def _pieces(items: Ints, item_bytes: int) -> Iterator[Ints]:
    count = max(1, PIECE_BYTES // item_bytes)
    return (items[start : start + count] for start in range(0, len(items), count))

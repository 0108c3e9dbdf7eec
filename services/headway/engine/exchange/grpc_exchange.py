"""The `grpc` expert exchange.

A token goes once to each rank that owns one of its experts, and one row comes back for each of
those experts. Summing them at the owner would save traffic, but make the order of a token's sum
depend on the size of the group.
"""

from collections.abc import Mapping
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from paddle import Tensor

from headway.engine.exchange.channels import PeerChannels
from headway.engine.step import ProtocolError, Step
from headway.models.exchange import OWN_TURN, PEERS_TURN, Exchange, Tokens
from headway.models.experts import is_small_step
from headway.models.spec import ModelSpec
from headway.ops.draws import Floats, Ints
from headway.ops.interface import Copies
from headway.ops.workspace import HOST_COPIES, Workspace
from headway.v1.exchange_pb2 import PeerMessage, Rows

CHUNK_BYTES = 1 << 20

Kind = Literal["tokens", "results"]
Indices = NDArray[np.intp]


class GrpcExchange:
    def __init__(self, spec: ModelSpec, rank: int, copies: Copies = HOST_COPIES) -> None:
        self._spec = spec
        self._rank = rank
        self._copies = copies
        self._chunk_rows = max(1, CHUNK_BYTES // (4 * spec.hidden_size))
        self._space = Workspace()
        # Of the present layer: the (row * top_k + choice) slots that each peer will fill,
        self._awaited: dict[int, Indices] = {}
        # and what was gathered, with how many of its rows came from each peer.
        self._gathered: Tokens | None = None
        self._gathered_ids: Ints = np.empty(0, np.int32)
        self._gathered_rows: dict[int, int] = {}
        self._peers: list[int] = []
        self.turns: list[int] = []

    def begin(self, step: Step, channels: PeerChannels, peers: list[int] | None = None) -> Exchange:
        """With `peers`, it serves only those, and the caller sees to the rank's own tokens."""
        self._channels = channels
        self._step = step.number
        others = [member for member in step.headers if member != self._rank]
        self._peers = others if peers is None else peers
        self._serves_own = peers is None
        return self

    def enter(self, token_counts: Mapping[int, int]) -> None:
        self._senders = [peer for peer in self._peers if token_counts[peer]]
        # In a large step, a rank computes its own tokens while those of its peers are on the way.
        few = is_small_step(self._spec, sum(token_counts.values()))
        self._joint = bool(self._senders) and few and self._copies.on_host
        self.turns = [OWN_TURN] if self._serves_own and not self._joint else []
        self.turns += [PEERS_TURN] if self._senders else []

    def end(self, *, completed: bool) -> None:
        """Nothing is left in flight that the next step could mistake for its own."""

    def send(self, layer: int, own: Tokens) -> None:
        self._awaited = {}
        if not self._peers:  # Reading the ids would make the host wait for the device.
            return
        chosen = self._copies.read(own.ids, np.int32)
        owners = chosen // self._spec.experts
        for peer in self._peers:
            theirs = owners == peer
            rows = theirs.any(axis=1).nonzero()[0]
            self._send(peer, "tokens", layer, self._copies.read_rows(own.x, rows), chosen[rows])
            if len(rows):
                self._awaited[peer] = theirs.ravel().nonzero()[0]

    def gather(self, layer: int, turn: int, own: Tokens | None) -> Tokens | None:
        """In their turn, the peers' tokens in order of rank; in a small step, then also `own`."""
        if turn == OWN_TURN:
            return own
        width, top_k, copies = self._spec.hidden_size, self._spec.top_k, self._copies
        values: list[bytes | memoryview] = []
        ids: list[bytes | memoryview] = []
        for peer in self._senders:
            chunks = self._receive(peer, "tokens", layer)
            values += [chunk.values for chunk in chunks]
            ids += [chunk.expert_ids for chunk in chunks]
            self._gathered_rows[peer] = sum(map(len, ids[-len(chunks) :])) // (4 * top_k)
        if self._joint and own is not None:
            values.append(copies.read(own.x, np.float32).data)
            ids.append(copies.read(own.ids, np.int32).data)
        self._gathered_ids = np.frombuffer(b"".join(ids), np.int32)
        rows = len(self._gathered_ids) // top_k
        self._gathered = None
        if rows:
            self._gathered = self._room_for(rows)
            x = np.frombuffer(b"".join(values), np.float32)
            copies.write(self._gathered.x, x.reshape(rows, width))
            copies.write(self._gathered.ids, self._gathered_ids.reshape(rows, top_k))
        return self._gathered

    def give_back(self, layer: int, turn: int, own: Tokens | None) -> None:
        if turn == OWN_TURN or self._gathered is None:
            return
        copies, out = self._copies, self._gathered.out
        filled = self._gathered_ids // self._spec.experts == self._rank  # For each slot.
        first = 0
        for peer in self._senders:
            end = first + self._gathered_rows[peer] * self._spec.top_k
            if first < end:
                slots = first + filled[first:end].nonzero()[0]
                self._send(peer, "results", layer, copies.read_rows(out, slots))
            first = end
        if self._joint and own is not None:
            slots = filled[first:].nonzero()[0]
            copies.write_rows(own.out, slots, copies.read_rows(out, first + slots))

    def collect(self, layer: int, own: Tokens) -> Tensor:
        width = self._spec.hidden_size
        for peer, slots in self._awaited.items():
            for chunk in self._receive(peer, "results", layer):
                rows = np.frombuffer(chunk.values, np.float32).reshape(-1, width)
                self._copies.write_rows(own.out, slots[: len(rows)], rows)
                slots = slots[len(rows) :]
            if len(slots):
                raise ProtocolError(f"rank {peer} left {len(slots)} expert results out")
        return own.out

    def _room_for(self, rows: int) -> Tokens:
        width, top_k = self._spec.hidden_size, self._spec.top_k
        return Tokens(
            x=self._space.get("x", rows, width),
            ids=self._space.get("ids", rows, top_k, dtype="int32"),
            out=self._space.get("out", rows, top_k, width),
        )

    def _send(
        self, peer: int, kind: Kind, layer: int, values: Floats, ids: Ints | None = None
    ) -> None:
        """Sends the rows of `values` and `ids`, in at least one chunk."""
        for start in range(0, max(len(values), 1), self._chunk_rows):
            part = slice(start, start + self._chunk_rows)
            message = PeerMessage()
            chunk: Rows = getattr(message, kind)
            chunk.step = self._step
            chunk.layer = layer
            chunk.more = part.stop < len(values)
            chunk.values = values[part].tobytes()
            if ids is not None:
                chunk.expert_ids = ids[part].tobytes()
            self._channels.send(peer, message)

    def _receive(self, peer: int, kind: Kind, layer: int) -> list[Rows]:
        chunks: list[Rows] = []
        while not chunks or chunks[-1].more:
            chunk: Rows = getattr(self._channels.receive(peer), kind)
            if (chunk.step, chunk.layer) != (self._step, layer):
                raise ProtocolError(f"rank {peer} sent no {kind} for layer {layer}")
            chunks.append(chunk)
        return chunks

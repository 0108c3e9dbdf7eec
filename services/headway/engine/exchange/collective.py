"""The `collective` expert exchange: two padded all-to-alls in each layer.

Only the device knows where a token's experts live, so every token goes to every peer, and a row
comes back for each of its choices. The step headers then give all sizes, and the host never waits
for a count. Values are only ever copied, which keeps the result exact.
"""

from collections.abc import Mapping

import numpy as np
import paddle
from paddle import Tensor

from headway.engine.exchange.channels import PeerChannels
from headway.engine.exchange.communicator import Communicator
from headway.engine.step import Step
from headway.models.exchange import Exchange, Tokens
from headway.models.spec import ModelSpec
from headway.ops.interface import Copies
from headway.ops.weights import Packed
from headway.ops.workspace import Workspace

OWN_TURN, PEERS_TURN = 0, 1


class CollectiveExchange:
    turns = (OWN_TURN, PEERS_TURN)
    pools_cores = False

    def __init__(
        self, spec: ModelSpec, rank: int, ranks: int, communicator: Communicator, copies: Copies
    ) -> None:
        self._copies = copies
        self._spec = spec
        self._rank = rank
        self._peers = ranks - 1
        self._communicator = communicator
        self._space = Workspace()
        # For each place: its owner's number among the peers, or -1 if it is this rank's.
        numbers = [*range(rank), -1, *range(rank, ranks - 1)]
        self._peer_of = paddle.to_tensor(np.repeat(numbers, spec.experts), "int64")

    def connect(self, channels: PeerChannels) -> None:
        """Forms the process group of a new epoch."""
        self._copies.wait()  # On a new thread, this selects the worker's GPU.
        try:
            self._communicator.begin(channels)
        finally:
            self._communicator.end()

    def begin(self, step: Step, channels: PeerChannels) -> Exchange:
        self._communicator.begin(channels)
        return self

    def enter(self, token_counts: Mapping[int, int]) -> None:
        counts = np.array([*token_counts.values()])  # Every rank is a member.
        self._senders = counts.sum() > counts[self._rank]
        padded = np.maximum(counts, 1)  # Each rank sends a row, so that no tensor is empty.
        self._rows = int(padded[self._rank])
        self._traffic = padded[:, None] * (1 - np.eye(len(counts), dtype=int))  # [from, to]

    def end(self, *, completed: bool) -> None:
        self._communicator.end()

    def send(self, reader: Packed, own: Tokens) -> None:
        # Expert ids ride as more columns. The last layer may have fewer rows than the header said.
        packet = paddle.concat([own.x, own.ids.astype("float32")], axis=1)
        if len(packet) < self._rows:
            packet = paddle.concat([packet, self._padding(self._rows - len(packet))])
        self._send(packet)

    def gather(self, reader: Packed, turn: int, own: Tokens | None) -> Tokens | None:
        if turn == OWN_TURN:
            if own is None:
                self._send(self._padding(1))
            return own
        width, top_k = self._spec.hidden_size, self._spec.top_k
        self._out = self._space.get("out", len(self._arrived), top_k, width)
        if not self._senders:
            return None
        x, ids = self._arrived.split([width, top_k], axis=1)
        return Tokens(x.contiguous(), ids.astype("int32").contiguous(), self._out)

    def give_back(self, turn: int) -> None:
        if turn == PEERS_TURN:
            self._results = self._communicator.all_to_all(self._out.flatten(1), self._traffic.T)

    def collect(self, own: Tokens) -> Tensor:
        peer = paddle.index_select(self._peer_of, own.ids.flatten().clip(min=0))  # For each choice.
        slots = peer.clip(min=0) * (self._rows * self._spec.top_k) + paddle.arange(len(peer))
        theirs = paddle.index_select(self._results.reshape([-1, self._spec.hidden_size]), slots)
        here = (peer < 0).reshape([*own.ids.shape, 1])
        own.out[:] = paddle.where(here, own.out, theirs.reshape(own.out.shape))
        del self._results  # Or it would still be there while the next layer's arrive.
        return own.out

    def _send(self, packet: Tensor) -> None:
        self._arrived = self._communicator.all_to_all(packet.tile([self._peers, 1]), self._traffic)

    def _padding(self, rows: int) -> Tensor:
        """Rows that name no expert."""
        return paddle.full([rows, self._spec.hidden_size + self._spec.top_k], -1, "float32")

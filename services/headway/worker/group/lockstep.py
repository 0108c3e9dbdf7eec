"""The steps of an epoch, as one member sees them. No I/O, clock or thread."""

from collections.abc import Callable

from headway.engine.step import Placement, Step, header_of
from headway.v1.batch_pb2 import Batch
from headway.v1.exchange_pb2 import PeerMessage, StepHeader


class Lockstep:
    def __init__(self, rank: int, to_peer: Callable[[int, PeerMessage], None]) -> None:
        self._rank = rank
        self._to_peer = to_peer
        self.epoch = 0  # 0 between epochs.
        self.placement = Placement(())
        self._peers: list[int] = []  # The other members, until one is lost.
        # By (epoch, step), and then by rank. A peer may be in the next epoch already.
        self._headers: dict[tuple[int, int], dict[int, StepHeader]] = {}
        self._step = 1  # The step that is running, or comes next.
        self._running = False
        self._is_last = False  # Whether a member has left after the running step.

    @property
    def opened(self) -> bool:
        """Whether some member has its batch for the present step."""
        return (self.epoch, self._step) in self._headers

    @property
    def announced(self) -> bool:
        return self._rank in self._headers.get((self.epoch, self._step), ())

    def enter(self, epoch: int, placement: Placement) -> None:
        self.epoch = epoch
        self.placement = placement
        self._peers = [member for member in placement.members if member != self._rank]
        self._headers = {key: got for key, got in self._headers.items() if key[0] == epoch}
        self._step = 1
        self._is_last = False

    def leave(self) -> None:
        """A running step is broken, unless it needs nothing more from the others."""
        if not self.epoch:
            return
        self._tell_peers(PeerMessage(epoch=self.epoch, left=self._step))
        self._forget(self.epoch)
        self.epoch = 0
        self._running = False

    def peer_lost(self, peer: int) -> None:
        if self.epoch and peer in self._peers:
            self._peers.remove(peer)
            self.leave()

    def on_left(self, epoch: int, step: int) -> None:
        if epoch != self.epoch:
            self._forget(epoch)
        elif self._running and step > self._step:
            self._is_last = True
        else:
            self.leave()

    def on_header(self, peer: int, epoch: int, header: StepHeader) -> None:
        self._headers.setdefault((epoch, header.step), {})[peer] = header

    def take_step(self, batch: Batch) -> Step | None:
        """Tells the peers of the batch, and gives the step once they all have theirs."""
        if not self.epoch:
            return None
        headers = self._headers.setdefault((self.epoch, self._step), {})
        if self._rank not in headers:
            own = header_of(batch, self._step)
            headers[self._rank] = own
            self._tell_peers(PeerMessage(epoch=self.epoch, header=own))
        if len(headers) < len(self.placement.members):
            return None
        self._running = True
        in_order = {member: headers[member] for member in self.placement.members}
        return Step(batch, in_order, self._step, self.placement)

    def complete(self) -> None:
        """It passes over a step that it did not give, or whose epoch has ended."""
        if not self._running:
            return
        del self._headers[self.epoch, self._step]
        self._step += 1
        self._running = False
        if self._is_last:
            self.leave()

    def _tell_peers(self, message: PeerMessage) -> None:
        for peer in self._peers:
            self._to_peer(peer, message)

    def _forget(self, epoch: int) -> None:
        self._headers = {key: got for key, got in self._headers.items() if key[0] != epoch}

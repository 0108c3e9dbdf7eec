"""The real lockstep, with a step's headers carried together: 256 ranks would send 65,280."""

from collections.abc import Callable

from headway.v1.exchange_pb2 import PeerMessage, StepHeader
from headway.worker.group.lockstep import Lockstep


class BundledLockstep(Lockstep):
    """A member acts only on a step's first header, which wakes it, and on its last."""

    def __init__(
        self,
        rank: int,
        to_peer: Callable[[int, PeerMessage], None],
        announce: Callable[[int, PeerMessage, tuple[int, ...]], None],
    ) -> None:
        """`announce` gets this rank, its header and the epoch's members."""
        super().__init__(rank, to_peer)
        self._announce = announce

    def on_headers(self, epoch: int, headers: dict[int, StepHeader]) -> None:
        """Those of every member, this one included."""
        self._headers[epoch, self._step] = headers

    def _tell_peers(self, message: PeerMessage) -> None:
        if self._peers and message.HasField("header"):
            self._announce(self._rank, message, self.placement.members)
        else:
            super()._tell_peers(message)

"""The queues that carry one epoch's expert traffic between a worker and its peers."""

from concurrent.futures import Future, wait
from queue import SimpleQueue

from headway.v1.exchange_pb2 import PeerMessage

# None ends the stream. Lockstep bounds the queue: it never holds more than one step's traffic.
PeerOutbox = SimpleQueue[PeerMessage | None]


class GroupBrokenError(Exception):
    """The epoch ended during a step."""


class PeerChannels:
    def __init__(self, epoch: int, outboxes: dict[int, PeerOutbox]) -> None:
        self.epoch = epoch
        self._outboxes = dict(outboxes)
        self._inboxes: dict[int, SimpleQueue[PeerMessage | str]] = {
            peer: SimpleQueue() for peer in outboxes
        }
        self.ended = Future[str]()  # Gives the cause, once the epoch is over.
        self.is_waiting = False  # Whether the step waits for a peer, and so has not hung.

    def send(self, peer: int, message: PeerMessage) -> None:
        message.epoch = self.epoch
        self._outboxes[peer].put(message)

    def receive(self, peer: int) -> PeerMessage:
        """Waits for as long as every peer answers pings: a slow step is not a dead one."""
        self.is_waiting = True
        message = self._inboxes[peer].get()
        self.is_waiting = False
        if isinstance(message, str):
            raise GroupBrokenError(message)
        return message

    def check(self) -> None:
        """Raises GroupBrokenError if the epoch has ended."""
        if self.ended.done():
            raise GroupBrokenError(self.ended.result())

    def sleep(self, seconds: float) -> None:
        """Raises GroupBrokenError as soon as the epoch ends."""
        self.is_waiting = True
        wait([self.ended], seconds)
        self.is_waiting = False
        self.check()

    def deliver(self, peer: int, message: PeerMessage) -> None:
        self._inboxes[peer].put(message)

    def close(self, cause: str) -> None:
        if not self.ended.done():
            self.ended.set_result(cause)
        for inbox in self._inboxes.values():
            inbox.put(cause)

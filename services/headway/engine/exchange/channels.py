"""The queues that carry one epoch's expert traffic between a worker and its peers."""

import threading
from collections.abc import Callable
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
        self.waiting_threads: set[int] = set()
        self._cause = ""
        self._closed = threading.Event()
        self._on_close: list[Callable[[], None]] = []

    def send(self, peer: int, message: PeerMessage) -> None:
        self._outboxes[peer].put(message)

    def receive(self, peer: int) -> PeerMessage:
        """Waits for as long as every peer answers pings: a slow step is not a dead one."""
        self.waiting_threads.add(threading.get_ident())
        message = self._inboxes[peer].get()
        self.waiting_threads.remove(threading.get_ident())
        if isinstance(message, str):
            raise GroupBrokenError(message)
        return message

    def check(self) -> None:
        """Raises GroupBrokenError if the epoch has ended."""
        if self._closed.is_set():
            raise GroupBrokenError(self._cause)

    def sleep(self, seconds: float) -> None:
        """Raises GroupBrokenError as soon as the epoch ends."""
        self.waiting_threads.add(threading.get_ident())
        self._closed.wait(seconds)
        self.waiting_threads.remove(threading.get_ident())
        self.check()

    def deliver(self, peer: int, message: PeerMessage) -> None:
        self._inboxes[peer].put(message)

    def on_close(self, callback: Callable[[], None]) -> None:
        """For waits elsewhere than in `receive`. The callback may be called twice."""
        self._on_close.append(callback)
        if self._closed.is_set():
            callback()

    def close(self, cause: str) -> None:
        self._cause = cause
        self._closed.set()
        for callback in self._on_close:
            callback()
        for inbox in self._inboxes.values():
            inbox.put(cause)

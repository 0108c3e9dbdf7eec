"""What carries the frames of one link: a socket of its own, or the peers' gRPC stream."""

import socket
from collections.abc import Callable
from contextlib import suppress

from headway.engine.exchange.channels import PeerOutbox
from headway.ops import cpu_modules
from headway.v1.exchange_pb2 import PeerMessage
from headway.worker.threads import Threads

CHUNK_BYTES = 1 << 20  # The most in one gRPC message.


class Carrier:
    """A link knows only a socket. With no connection, it gets one whose other end is here."""

    def __init__(self, connection: socket.socket | None, outbox: PeerOutbox) -> None:
        self._outbox = outbox
        self.name = "network" if connection else "grpc"
        self._relay = None
        if connection is None:
            connection, self._relay = socket.socketpair()
        with connection:
            self.link = cpu_modules.load().Link(connection.fileno())

    def start(self, threads: Threads, on_failure: Callable[[str], None]) -> None:
        """`on_failure` gets the cause once the link has ended, for whatever reason."""
        threads.start(lambda: on_failure(self.link.pump()))
        if self._relay is not None:
            threads.start(self._relay_frames)

    def feed(self, frames: bytes) -> None:
        """What came by gRPC. The link takes it at once, even during a step."""
        if self._relay is not None:
            with suppress(OSError):  # It has ended, and so will the stream.
                self._relay.sendall(frames)

    def close(self) -> None:
        self.link.close()

    def _relay_frames(self) -> None:
        assert self._relay is not None
        with suppress(OSError):
            while frames := self._relay.recv(CHUNK_BYTES):
                self._outbox.put(PeerMessage(frames=frames))

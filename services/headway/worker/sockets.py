"""The TCP connections of the network carrier. Each is made by an invitation that went by gRPC."""

import hmac
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from queue import Empty, SimpleQueue

from headway.v1.transfer_pb2 import Invitation
from headway.worker.threads import Threads

SECRET_BYTES = 32
DIAL_SECONDS = 2.0  # For each of connecting, showing the secret and answering it.
MAX_UNPROVEN = 64  # Connections that have yet to show a secret. A further one ends the oldest.
RETRY_SECONDS = 0.1  # After the system has had no room for a connection.

# Waits so many seconds for the invited connection.
Arrival = Callable[[float], socket.socket | None]


def hang_up(connection: socket.socket) -> None:
    """Ends another thread's wait on it. What has been sent still arrives."""
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


class Sockets:
    def __init__(self, listener: socket.socket, liveness_seconds: float, threads: Threads) -> None:
        """`listener` is bound."""
        self._listener = listener
        self._liveness_seconds = liveness_seconds
        self._threads = threads
        self._unproven: dict[socket.socket, None] = {}  # Oldest first.
        self._is_closed = False
        self._lock = threading.Lock()
        self._invited: dict[bytes, tuple[bytes, SimpleQueue[socket.socket]]] = {}  # By secret.
        listener.listen()
        self.port: int = listener.getsockname()[1]
        threads.start(self._accept)

    @contextmanager
    def invite(self) -> Iterator[tuple[Invitation, Arrival]]:
        """The invitation is good for one connection, until the end of the block."""
        secret, answer = secrets.token_bytes(SECRET_BYTES), secrets.token_bytes(SECRET_BYTES)
        arrived = SimpleQueue[socket.socket]()

        def wait(seconds: float) -> socket.socket | None:
            with suppress(Empty):
                return arrived.get(timeout=seconds)
            return None

        with self._lock:
            self._invited[secret] = answer, arrived
        try:
            yield Invitation(port=self.port, secret=secret, answer=answer), wait
        finally:
            with self._lock:
                self._invited.pop(secret, None)
            if unwanted := wait(0):
                unwanted.close()

    def dial(self, address: str, invitation: Invitation) -> socket.socket:
        """`address` is the one at which the invitation came by gRPC. Raises OSError."""
        host = address.rpartition(":")[0].strip("[]")
        connection = socket.create_connection((host, invitation.port), DIAL_SECONDS)
        try:
            connection.sendall(invitation.secret)
            if not hmac.compare_digest(connection.recv(SECRET_BYTES), invitation.answer):
                raise ConnectionError("another program answers there")
            self._prepare(connection)
        except OSError:
            connection.close()
            raise
        return connection

    def close(self) -> None:
        """It takes no more connections."""
        self._is_closed = True
        hang_up(self._listener)

    def _accept(self) -> None:
        with self._listener:
            while not self._is_closed:
                try:
                    connection, _ = self._listener.accept()
                except OSError:
                    time.sleep(0 if self._is_closed else RETRY_SECONDS)
                    continue
                with self._lock:
                    self._unproven[connection] = None
                    if len(self._unproven) > MAX_UNPROVEN:
                        del self._unproven[oldest := next(iter(self._unproven))]
                        hang_up(oldest)
                self._threads.start(partial(self._let_in, connection))

    def _let_in(self, connection: socket.socket) -> None:
        """It reads once, so a caller cannot hold its place by sending slowly."""
        try:
            connection.settimeout(DIAL_SECONDS)
            shown = connection.recv(SECRET_BYTES)
            with self._lock:
                del self._unproven[connection]
                answer, arrived = self._invited.pop(shown)
                connection.sendall(answer)
                self._prepare(connection)
                arrived.put(connection)
        except (OSError, KeyError):
            with self._lock:
                self._unproven.pop(connection, None)
            connection.close()

    def _prepare(self, connection: socket.socket) -> None:
        """It fails once the other host has acknowledged nothing for the liveness time."""
        connection.settimeout(self._liveness_seconds)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        half = max(1, round(self._liveness_seconds / 2))
        for name, value in (
            (socket.TCP_NODELAY, 1),
            (socket.TCP_KEEPIDLE, half),
            (socket.TCP_KEEPINTVL, half),
            (socket.TCP_USER_TIMEOUT, round(1000 * self._liveness_seconds)),
        ):
            connection.setsockopt(socket.IPPROTO_TCP, name, value)

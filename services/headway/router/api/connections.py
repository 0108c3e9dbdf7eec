"""How many connections the router takes, and which it closes to make room."""

from socket import socket

from headway.common.network.rpc import MAX_CALLS

WANTED_FILES = 4 * MAX_CALLS
SPARE_CONNECTIONS = 32  # Of the HTTP port. No call may take them, so probes and refusals get in.
GRACE_SECONDS = 0.5  # A new connection has this long to send its request.


def connection_limits(files: int) -> tuple[int, int]:
    """For HTTP and for gRPC. An eighth of the files is left for ranks, grammar checks and the like.
    HTTP gets most of the rest, since a gRPC connection carries many calls."""
    public = max(files - max(files // 8, 64), 8)
    return min(public * 3 // 4, MAX_CALLS + SPARE_CONNECTIONS), min(public // 4, MAX_CALLS)


class Connections:
    """A port's connections. One is idle until its request's headers are whole, and between
    requests."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self.max_calls = max(limit - SPARE_CONNECTIONS, limit // 2)
        self._idle: dict[socket, float] = {}  # Since when; the earliest first.
        self.busy: set[socket] = set()

    @property
    def full(self) -> bool:
        return len(self._idle) + len(self.busy) >= self._limit

    def set_idle(self, connection: socket, now: float) -> None:
        self.remove(connection)
        self._idle[connection] = now

    def set_busy(self, connection: socket) -> None:
        self.remove(connection)
        self.busy.add(connection)

    def remove(self, connection: socket) -> None:
        self._idle.pop(connection, None)
        self.busy.discard(connection)

    def take_longest_idle(self, now: float) -> socket | None:
        for connection, since in self._idle.items():
            if now - since < GRACE_SECONDS:
                break
            del self._idle[connection]
            return connection
        return None

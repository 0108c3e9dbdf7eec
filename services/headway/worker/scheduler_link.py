"""A worker's messages to its scheduler, in order."""

import threading
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue

from headway.v1.worker_pb2 import AttachResponse

Send = Callable[[AttachResponse | None], None]  # It waits for gRPC. None ends the stream.


class SchedulerStream:
    """The call's own thread sends most messages. The thread that ran a step sends its
    forward-complete, with `flush`: waking another thread would lengthen every gap between steps."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self._unsent = deque[AttachResponse]()
        self._sending = threading.Lock()
        self._wake_ups = SimpleQueue[bool]()  # False ends the stream.

    def put(self, message: AttachResponse) -> None:
        """It never waits, so the caller may hold a lock."""
        self._unsent.append(message)
        if not message.HasField("forward_complete"):
            self._wake_ups.put(True)

    def close(self) -> None:
        self._wake_ups.put(False)

    def flush(self) -> None:
        with self._sending:
            while self._unsent:
                self._send(self._unsent.popleft())

    def serve(self) -> None:
        """Returns after `close`."""
        while self._wake_ups.get():
            self.flush()
        with self._sending:
            self._send(None)


class SchedulerLink:
    """Whichever scheduler is attached, and the session that it has been told of."""

    def __init__(self) -> None:
        self.stream: SchedulerStream | None = None
        self.session = 0
        # Each learns the new session, or 0, before the scheduler does, whose commands may follow
        # at once.
        self.watchers: list[Callable[[int], None]] = []
        self._lock = threading.Lock()

    def put(self, message: AttachResponse) -> None:
        """For the member, which begins and ends the sessions."""
        if message.WhichOneof("kind") in ("session_began", "session_ended"):
            self._change_session(message.session_began)
        with self._lock:  # So that nothing is told in a session before its beginning.
            self.session = message.session_began or self.session
            if self.stream is not None:
                self.stream.put(message)

    def tell(self, session: int, message: AttachResponse) -> None:
        """For any thread. It never waits, and drops the message if that session has ended."""
        with self._lock:
            if session == self.session and (stream := self.stream) is not None:
                stream.put(message)

    def detach(self) -> None:
        self._change_session(0)
        self.stream = None

    def _change_session(self, session: int) -> None:
        """There is none while the watchers work."""
        if session != self.session:
            with self._lock:
                self.session = 0
            for watcher in self.watchers:
                watcher(session)

"""uvicorn, with the limits that it lacks."""

import asyncio
import socket
from collections import deque
from collections.abc import Generator
from contextlib import contextmanager, suppress
from typing import NoReturn

import uvicorn
from grpc import StatusCode
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from headway.common.errors import RequestError, invalid
from headway.common.network.reloading import Reloading
from headway.common.network.tls import Identity
from headway.router.api.connections import Connections
from headway.router.api.upload import Upload
from headway.router.memory import Account, MemoryBudget
from headway.router.requests.call import log_failure

MAX_HEAD_BYTES = 64 << 10
MAX_HEADERS = 256
MAX_PIPELINED = 32
HEAD_SECONDS = 30
BACKLOG = 4096
RETRY_SECONDS = 0.05
# The system would queue megabytes for a client that does not read, at the cost of the router's pod.
MAX_UNSENT_BYTES = 128 << 10


class HttpServer(uvicorn.Server):
    """It accepts connections itself, so that they count from before any TLS handshake."""

    def __init__(
        self,
        config: uvicorn.Config,
        listener: socket.socket,
        connections: Connections[socket.socket],
        budget: MemoryBudget,
        unread_seconds: float,
        identity: Reloading[Identity] | None,
    ) -> None:
        super().__init__(config)
        self._identity = identity
        self._listener = listener
        self.connections = connections
        self.budget = budget
        self.unread_seconds = unread_seconds
        self._openings: set[asyncio.Task[None]] = set()

    @contextmanager
    def capture_signals(self) -> Generator[None]:
        yield  # Signals are for the process, not for one of its two servers.

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup([])
        self._listener.setblocking(False)
        self._listen()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().remove_reader(self._listener.fileno())
        await super().shutdown([self._listener])

    def _listen(self) -> None:
        if not self.should_exit:
            asyncio.get_running_loop().add_reader(self._listener.fileno(), self._accept)

    def _pause(self) -> None:
        loop = asyncio.get_running_loop()
        loop.remove_reader(self._listener.fileno())
        loop.call_later(RETRY_SECONDS, self._listen)

    def _accept(self) -> None:
        loop = asyncio.get_running_loop()
        if self.connections.full:
            idle = self.connections.take_longest_idle(loop.time())
            if idle is None:
                self._pause()
                return
            with suppress(OSError):  # Whoever reads it sees the end, and closes it.
                idle.shutdown(socket.SHUT_RDWR)
        while not self.connections.full:
            try:
                link, _ = self._listener.accept()
            except BlockingIOError:
                return
            except OSError:  # Something else has used up the files.
                self._pause()
                return
            self.connections.set_idle(link, loop.time())
            opening = loop.create_task(self._open(link))
            self._openings.add(opening)
            opening.add_done_callback(self._openings.discard)

    async def _open(self, link: socket.socket) -> None:
        try:
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with suppress(OSError):  # Some sandboxes lack it.
                link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, MAX_UNSENT_BYTES)
            await asyncio.get_running_loop().connect_accepted_socket(
                lambda: HttpProtocol(self, link),
                link,
                ssl=self._identity.current().context if self._identity else None,
                ssl_handshake_timeout=HEAD_SECONDS if self._identity else None,
            )
        except OSError:
            self.connections.remove(link)
            link.close()


class HttpProtocol(HttpToolsProtocol):
    """Bounds a request's head and body, and the waits for a head and for a client to read."""

    def __init__(self, server: HttpServer, link: socket.socket) -> None:
        super().__init__(server.config, server.server_state, {})
        self._server = server
        self._link = link
        self._head_bytes = 0  # Of the request's line and its whole headers.
        self._pending_bytes = 0  # Received since the parser last had a whole head or some body.
        self._pending: Account | None = None
        self._uploads: deque[Upload] = deque()  # Of the requests that have yet to be answered.
        self._keep_alive = True  # Whether the last request lets the connection stay open.
        self._refusal = ""
        self._idle_timer: asyncio.TimerHandle | None = None
        self._stall_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._idle_timer = self.loop.call_later(HEAD_SECONDS, transport.abort)

    def connection_lost(self, exc: Exception | None) -> None:
        _cancel(self._idle_timer)
        _cancel(self._stall_timer)
        self._clear_pending()
        for upload in self._uploads:
            upload.close()
        self._server.connections.remove(self._link)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._pending_bytes += len(data)
        super().data_received(data)
        if not self._pending_bytes or self.transport.is_closing():
            return
        if self._pending_bytes > MAX_HEAD_BYTES:
            self.send_400_response(f"The headers are larger than {MAX_HEAD_BYTES} bytes.")
            return
        self._pending = self._pending or Account(self._server.budget, self.transport.abort)
        self._pending.buffer(len(data))

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._head_bytes = 0
        if len(self.pipeline) >= MAX_PIPELINED:
            self._refuse(f"Over {MAX_PIPELINED} requests were sent ahead on one connection.")

    def on_url(self, url: bytes) -> None:
        self._count_head(len(url))
        super().on_url(url)

    def on_header(self, name: bytes, value: bytes) -> None:
        self._count_head(len(name) + len(b": ") + len(value) + len(b"\r\n"))
        if len(self.headers) >= MAX_HEADERS:
            self._refuse(f"There are over {MAX_HEADERS} headers.")
        super().on_header(name, value)

    def on_headers_complete(self) -> None:
        self._clear_pending()
        _cancel(self._idle_timer)
        self._server.connections.set_busy(self._link)
        super().on_headers_complete()
        upload = Upload(self._server.budget, self.cycle.message_event.set)
        self.scope["state"]["upload"] = upload
        self._uploads.append(upload)
        # Closing in the middle of a body would reset the connection, and lose an early refusal.
        self._keep_alive, self.cycle.keep_alive = self.cycle.keep_alive, True

    def on_body(self, body: bytes) -> None:
        self._clear_pending()
        if not self.cycle.response_complete:
            self._uploads[-1].add(body)

    def on_message_complete(self) -> None:
        self._clear_pending()
        self.cycle.keep_alive &= self._keep_alive
        if self.cycle.response_complete and not self.cycle.keep_alive:
            self.transport.close()
        super().on_message_complete()

    def on_response_complete(self) -> None:
        self._uploads.popleft().close()
        if self.cycle.response_complete and self in self.connections:
            self._server.connections.set_idle(self._link, self.loop.time())
            self._idle_timer = self.loop.call_later(HEAD_SECONDS, self.transport.abort)
        super().on_response_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        _cancel(self._stall_timer)
        self._stall_timer = self.loop.call_later(self._server.unread_seconds, self._give_up)

    def resume_writing(self) -> None:
        super().resume_writing()
        _cancel(self._stall_timer)

    def send_400_response(self, msg: str) -> None:
        log_failure(invalid(self._refusal or msg))
        super().send_400_response(self._refusal or msg)

    def _give_up(self) -> None:
        stalled = (
            f"the client read nothing for {self._server.unread_seconds:g} s (--unread-seconds)"
        )
        log_failure(RequestError(StatusCode.RESOURCE_EXHAUSTED, stalled), started=True)
        self.transport.abort()

    def _count_head(self, size: int) -> None:
        self._head_bytes += size
        if self._head_bytes > MAX_HEAD_BYTES:
            self._refuse(f"The headers are larger than {MAX_HEAD_BYTES} bytes.")

    def _refuse(self, cause: str) -> NoReturn:
        """An exception stops the parser, and uvicorn then sends a 400."""
        self._refusal = cause
        raise ValueError(cause)

    def _clear_pending(self) -> None:
        self._pending_bytes = 0
        if self._pending is not None:
            self._pending.close()
            self._pending = None


def _cancel(timer: asyncio.TimerHandle | None) -> None:
    if timer is not None:
        timer.cancel()

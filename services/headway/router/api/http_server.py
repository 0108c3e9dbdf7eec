"""The HTTP port. uvicorn runs the app and writes the replies.

It bounds neither connections nor what they send, and waits for a client for ever. So connections
are accepted and read here, and uvicorn is given only the heads of requests that passed the limits.
"""

import asyncio
import socket
from collections import deque
from collections.abc import Generator
from contextlib import contextmanager, suppress
from typing import Any, cast

import httptools
import uvicorn
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from headway.common.errors import RequestError, invalid
from headway.common.network.reloading import Reloading
from headway.common.network.tls import Identity
from headway.router.api.connections import Connections
from headway.router.api.upload import Upload
from headway.router.core import Router
from headway.router.memory import Account
from headway.router.requests.call import log_failure
from headway.router.tenants import UNKNOWN, Tenant

MAX_HEAD_BYTES = 64 << 10
MAX_HEADERS = 256
MAX_PIPELINED = 32
HEAD_SECONDS = 30
FLUSH_SECONDS = 2  # For the last replies to leave, when the router stops.
RETRY_SECONDS = 0.05
# The system would queue megabytes for a client that does not read, at the cost of the router's pod.
MAX_UNSENT_BYTES = 128 << 10

_LARGE_HEAD = f"the headers are larger than {MAX_HEAD_BYTES} bytes"
_NOT_HTTP = "the request is not valid HTTP"
_FRAMING = (b"connection", b"content-length", b"transfer-encoding")
_BAD_REQUEST = b"HTTP/1.1 400 Bad Request\r\nconnection: close\r\ncontent-length: %d\r\n\r\n%s"


class HttpServer(uvicorn.Server):
    def __init__(
        self,
        app: ASGIApp,
        router: Router,
        connections: Connections,
        identity: Reloading[Identity] | None,
    ) -> None:
        async def answer(scope: Scope, receive: Receive, send: Send) -> None:
            with scope["state"].pop("connection").answering() as upload:
                scope["state"]["upload"] = upload
                await app(scope, receive, send)

        config = uvicorn.Config(
            answer,
            http="httptools",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            timeout_keep_alive=86_400,  # A Connection times its own wait for a head.
            timeout_graceful_shutdown=FLUSH_SECONDS,
        )
        super().__init__(config)
        self.router = router
        self.connections = connections
        self._identity = identity

    @contextmanager
    def capture_signals(self) -> Generator[None]:
        yield  # Signals are for the process, not for one of its two servers.

    async def accept(self, listener: socket.socket) -> None:
        """Until it is cancelled. A connection counts from before any TLS handshake."""
        loop = asyncio.get_running_loop()
        listener.setblocking(False)
        openings: set[asyncio.Task[None]] = set()
        while True:
            try:
                link = await _next_link(listener)
            except OSError:  # Something else has used up the files.
                await asyncio.sleep(RETRY_SECONDS)
                continue
            while self.connections.full:
                idle = self.connections.take_longest_idle(loop.time())
                if idle is not None:
                    with suppress(OSError):  # Whoever reads it sees the end, and closes it.
                        idle.shutdown(socket.SHUT_RDWR)
                await asyncio.sleep(RETRY_SECONDS if idle is None else 0)
            self.connections.set_idle(link, loop.time())
            openings.add(opening := loop.create_task(self._open(link)))
            opening.add_done_callback(openings.discard)

    async def _open(self, link: socket.socket) -> None:
        try:
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with suppress(OSError):  # Some sandboxes lack it.
                link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, MAX_UNSENT_BYTES)
            await asyncio.get_running_loop().connect_accepted_socket(
                lambda: Connection(self, link),
                link,
                ssl=self._identity.current().context if self._identity else None,
                ssl_handshake_timeout=HEAD_SECONDS if self._identity else None,
            )
        except OSError:
            self.connections.remove(link)
            link.close()


async def _next_link(listener: socket.socket) -> socket.socket:
    """`sock_accept` alone takes a turn of the loop for each, which is long while streams run."""
    try:
        return listener.accept()[0]
    except BlockingIOError:
        return (await asyncio.get_running_loop().sock_accept(listener))[0]


class Connection(asyncio.Protocol):
    """Reads a client's requests, and has uvicorn answer them in turn. httptools calls `on_*`."""

    def __init__(self, server: HttpServer, link: socket.socket) -> None:
        self._server = server
        self._link = link
        self._loop = asyncio.get_running_loop()
        protocol: Any = server.config.http_protocol_class
        self._uvicorn = protocol(server.config, server.server_state, {"connection": self})
        self._start_parser()
        self._unanswered: deque[tuple[bytes, Upload]] = deque()  # Each request's head and body.
        self._is_last = False  # Whether a whole request has come that ends the connection.
        self._stall_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        # What has been received since the parser last had a whole head, or some of a body.
        self._pending = Account(self._server.router.budget, self._transport.abort)
        self._idle_timer = self._loop.call_later(HEAD_SECONDS, self._transport.abort)
        self._uvicorn.connection_made(transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._idle_timer.cancel()
        self._cancel_stall_timer()
        self._pending.close()
        for _, upload in self._unanswered:
            upload.break_off()
        self._server.connections.remove(self._link)
        self._uvicorn.connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._progressed = False
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            # The parser would skip the body, so the request is read again without its offer.
            head = self._head(self._parser.get_http_version(), without=(b"upgrade",))
            self._start_parser()
            self.data_received(head + data[upgrade.args[0] :])
            return
        except httptools.HttpParserError as error:
            ours = error.__context__
            self._refuse(ours if isinstance(ours, RequestError) else invalid(_NOT_HTTP))
            return
        if self._progressed:
            self._pending.release(self._pending.backlog)
        elif self._pending.backlog + len(data) > MAX_HEAD_BYTES:
            self._refuse(invalid(_LARGE_HEAD))
        else:
            self._pending.buffer(len(data))

    def pause_writing(self) -> None:
        self._uvicorn.pause_writing()
        self._stall_timer = self._loop.call_later(self._server.router.unread_seconds, self._give_up)

    def resume_writing(self) -> None:
        self._uvicorn.resume_writing()
        self._cancel_stall_timer()

    def on_message_begin(self) -> None:
        self._target = b""
        self._headers: list[tuple[bytes, bytes]] = []
        if len(self._unanswered) > MAX_PIPELINED:
            raise invalid(f"over {MAX_PIPELINED} requests were sent ahead on one connection")

    def on_url(self, url: bytes) -> None:
        self._target += url

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers.append((name.lower(), value))
        if len(self._headers) > MAX_HEADERS:
            raise invalid(f"there are over {MAX_HEADERS} headers")

    def on_headers_complete(self) -> None:
        """To uvicorn, a head announces no body and does not end the connection. It would close one
        in the middle of a body, and the reset would lose an early refusal."""
        self._progressed = True
        if len(self._head("1.1")) > MAX_HEAD_BYTES:
            raise invalid(_LARGE_HEAD)
        if self._parser.get_method() == b"CONNECT":
            raise invalid("the router is no proxy")
        if self._parser.should_upgrade():
            return
        length = int(dict(self._headers).get(b"content-length", 0))
        self._upload = Upload(self._server.router.budget, self._tenant(), length)
        self._unanswered.append((self._head("1.1", without=_FRAMING), self._upload))
        if len(self._unanswered) == 1:
            self._idle_timer.cancel()
            self._server.connections.set_busy(self._link)
            self._uvicorn.data_received(self._unanswered[0][0])

    def on_body(self, body: bytes) -> None:
        self._progressed = True
        self._upload.add(body)

    def on_message_complete(self) -> None:
        if self._parser.should_upgrade():
            return
        self._progressed = True
        self._upload.ended.set()
        parser = self._parser
        self._is_last = parser.get_http_version() == "1.0" or not parser.should_keep_alive()
        self._close_after_last()

    @contextmanager
    def answering(self) -> Generator[Upload]:
        """Around the app's work on the first of the unanswered requests."""
        _, upload = self._unanswered[0]
        try:
            yield upload
        finally:
            upload.close()
            self._unanswered.popleft()
            if not self._transport.is_closing():
                self._go_on()

    def _tenant(self) -> Tenant:
        """Of the request that is being read. The app will refuse a wrong key."""
        try:
            return self._server.router.tenants.identify(Headers(raw=self._headers))
        except RequestError:
            return UNKNOWN

    def _start_parser(self) -> None:
        self._parser = httptools.HttpRequestParser(self)
        self._parser.set_dangerous_leniencies(lenient_data_after_close=True)

    def _head(self, version: str, without: tuple[bytes, ...] = ()) -> bytes:
        """Of the request that is being read."""
        first = b"%s %s HTTP/%s\r\n" % (self._parser.get_method(), self._target, version.encode())
        lines = (b"%s: %s\r\n" % pair for pair in self._headers if pair[0] not in without)
        return first + b"".join(lines) + b"\r\n"

    def _go_on(self) -> None:
        if self._unanswered:
            self._uvicorn.data_received(self._unanswered[0][0])
            self._close_after_last()
            return
        self._server.connections.set_idle(self._link, self._loop.time())
        self._idle_timer = self._loop.call_later(HEAD_SECONDS, self._transport.abort)

    def _close_after_last(self) -> None:
        """uvicorn says so in its reply, or some clients would send on the connection again."""
        if self._is_last and len(self._unanswered) <= 1:
            self._uvicorn.shutdown()

    def _refuse(self, error: RequestError) -> None:
        log_failure(error)
        self._transport.write(_BAD_REQUEST % (len(error.message), error.message.encode()))
        self._transport.close()

    def _give_up(self) -> None:
        log_failure(self._server.router.unread_error(), started=True)
        self._transport.abort()

    def _cancel_stall_timer(self) -> None:
        if self._stall_timer is not None:
            self._stall_timer.cancel()

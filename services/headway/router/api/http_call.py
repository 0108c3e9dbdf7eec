"""An HTTP call with a body: reading it, answering it, and failing it, all within the budget.

A route gives an HttpCall its kind of Reply, and gets the limits, cancellation, the log line and
error handling from here.
"""

import asyncio
import json
import time
from abc import ABC, abstractmethod
from collections.abc import Callable

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from headway.common.errors import RequestError
from headway.common.service.process import until_first
from headway.router.api.bodies import JsonObject, read_fields
from headway.router.api.http_errors import ApiError, error_response
from headway.router.api.upload import Upload
from headway.router.core import Router
from headway.router.memory import Account
from headway.router.requests.call import Call, drop_tracebacks

WRITE_BYTES = 64 << 10  # The most that is handed to a connection at once.
MAX_UNSENT_BYTES = 4 << 20  # Of a JSON reply. A longer one is sent while it is being rendered.
QUIET_SECONDS = 10  # A stream is never silent for longer, or a proxy might cut it.

# Only ASCII: some clients split lines at U+2028 and the like.
dumps = json.JSONEncoder(separators=(",", ":")).encode


class HttpWriter:
    """A reply's body, in ASCII. The status goes out with the first of it, so a call that fails
    before then gets its own. Text that has not been sent is charged to the call."""

    def __init__(self, send: Send, account: Account) -> None:
        self._send = send
        self._account = account
        self._unsent = ""
        self._writing = False
        self._sent_at = time.monotonic()
        self.headers: dict[str, str] = {}
        self.events = False  # Whether the body is server-sent events, or else JSON.
        self.begun = False

    async def write(self, text: str, *, last: bool = False) -> None:
        self._account.reserve(len(text))
        self._writing = True
        if not self.begun:
            self._unsent += text
            if not (self.events or last or len(self._unsent) > MAX_UNSENT_BYTES):
                return
            await self._begin(whole=last)
            text, self._unsent = self._unsent, ""
        for start in range(0, len(text), WRITE_BYTES):
            await self._send_body(text[start : start + WRITE_BYTES])
        self._account.release(len(text))
        if last:
            await self._send_body("", last=True)
        self._writing = last

    async def keep_alive(self) -> None:
        """Sends a comment whenever a stream has been quiet, until it is cancelled."""
        while True:
            await asyncio.sleep(self._sent_at + QUIET_SECONDS - time.monotonic())
            if time.monotonic() < self._sent_at + QUIET_SECONDS:
                continue
            self._sent_at = time.monotonic()
            if self.events and not self.begun:
                await self._begin(whole=False)
            if self.events and not self._writing:
                await self._send_body(": keep-alive\n\n")

    async def break_off(self, event: str) -> None:
        """Ends a body that has begun, perhaps within an event. JSON can only be left unfinished."""
        if self.events:
            await self._send_body("\n\n" + event if self._writing else event, last=True)

    async def _begin(self, *, whole: bool) -> None:
        headers = {"content-type": "application/json"}
        if self.events:
            headers = {"content-type": "text/event-stream", "cache-control": "no-cache"}
            headers["x-accel-buffering"] = "no"  # Or nginx would hold tokens back.
        elif whole:
            headers["content-length"] = str(len(self._unsent))
        raw = [(name.encode(), value.encode()) for name, value in (headers | self.headers).items()]
        self.begun = True
        await self._send({"type": "http.response.start", "status": 200, "headers": raw})

    async def _send_body(self, text: str, *, last: bool = False) -> None:
        message = {"type": "http.response.body", "body": text.encode(), "more_body": not last}
        await self._send(message)
        self._sent_at = time.monotonic()


class Reply(ABC):
    """A route's answer to one body. It may be made on another thread, and should keep nothing
    large beside its GenerateRequests, which `Router.generate` charges for."""

    @abstractmethod
    async def send(self, call: Call, writer: HttpWriter) -> None: ...

    def error_event(self, error: RequestError) -> str:
        """The last event of a stream that breaks off."""
        return f"data: {dumps(ApiError.of(error).body)}\n\n"


MakeReply = Callable[[Router, JsonObject], Reply]  # From the body's fields.


class HttpCall(Response):
    """A client that leaves cancels it."""

    def __init__(self, router: Router, make_reply: MakeReply) -> None:
        super().__init__()
        self._router = router
        self._make_reply = make_reply

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def client_leaves() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        request = Request(scope, receive)
        writer = None
        try:
            async with self._router.call(request.headers) as call:
                writer = HttpWriter(send, call.account)
                reply = await self._read(request, call.account)
                await until_first(reply.send(call, writer), client_leaves(), writer.keep_alive())
        except RequestError as error:
            drop_tracebacks(error)
            if writer is not None and writer.begun:
                await writer.break_off(reply.error_event(error))
            else:
                await error_response(error, scope["path"])(scope, receive, send)

    async def _read(self, request: Request, account: Account) -> Reply:
        """FastAPI's own reading has no limit on size, depth or time."""
        upload: Upload = request.state.upload
        if not upload.ended.is_set():
            await request.receive()  # This makes uvicorn answer `Expect: 100-continue`.
        data = await upload.take()
        account.admit(len(data), upload=True)
        reply = await self._router.thread_pools.run(
            account.tenant, len(data), lambda: self._make_reply(self._router, read_fields(data))
        )
        account.release(len(data))
        return reply

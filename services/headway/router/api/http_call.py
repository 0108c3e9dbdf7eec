"""An HTTP call with a body: reading it, answering it, and failing it, all within the budget.

A route returns an HttpCall with two functions of its own, and gets the limits, cancellation, the
log line and error handling from here.
"""

import asyncio
import json
import time
from collections import deque
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any, Generic, TypeVar

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from headway.common.errors import RequestError
from headway.common.network.rpc import UPLOAD_SECONDS
from headway.common.service.process import until_first
from headway.router.api.http_errors import ApiError
from headway.router.api.upload import Upload, check_size
from headway.router.core import Router
from headway.router.memory import Account
from headway.router.requests.call import Call, drop_tracebacks

T = TypeVar("T")

WRITE_BYTES = 64 << 10  # The most that is handed to a connection at once.
MAX_UNSENT_BYTES = 4 << 20  # Of a JSON reply. A longer one is sent while it is being rendered.
QUIET_SECONDS = 10  # A stream is never silent for longer, or a proxy might cut it.

# Only ASCII: some clients split lines at U+2028 and the like.
dumps = json.JSONEncoder(separators=(",", ":")).encode


class HttpWriter:
    """A reply's body, in ASCII. The status goes out with the first of it, so a call that fails
    before then gets its own. Text that has been added and not sent is charged to the call."""

    def __init__(self, send: Send, account: Account) -> None:
        self._send = send
        self._account = account
        self._unsent: deque[str] = deque()
        self._size = 0
        self._cut = False  # Whether what was last sent ends within an event.
        self._flushing = False
        self._sent_at = time.monotonic()
        self.headers: dict[str, str] = {}
        self.events = False  # Whether the body is server-sent events, or else JSON.
        self.begun = False

    def add(self, text: str) -> None:
        self._unsent.append(text)
        self._size += len(text)
        self._account.buffer(len(text))

    async def flush_if_long(self) -> None:
        if self.begun or self._size > MAX_UNSENT_BYTES:
            await self.flush()

    async def flush(self, *, last: bool = False) -> None:
        if self._account.error is not None:
            raise self._account.error
        if not self.begun:
            await self._begin(whole=last)
        self._flushing = True
        while self._unsent:
            text = self._unsent.popleft()
            while self._unsent and len(text) < WRITE_BYTES:
                text += self._unsent.popleft()
            for start in range(0, len(text), WRITE_BYTES):
                await self._write(text[start : start + WRITE_BYTES])
            self._size -= len(text)
            self._account.release(len(text))
        if last:
            await self._write("", last=True)
        self._flushing = last

    async def keep_alive(self) -> None:
        """Sends a comment whenever a stream has been quiet, until it is cancelled."""
        while True:
            await asyncio.sleep(self._sent_at + QUIET_SECONDS - time.monotonic())
            if time.monotonic() < self._sent_at + QUIET_SECONDS:
                continue
            self._sent_at = time.monotonic()
            if self.events and not self.begun:
                await self._begin(whole=False)
            if self.events and not (self._flushing or self._cut):
                await self._write(": keep-alive\n\n")

    async def break_off(self, event: str) -> None:
        """Ends a body that has begun. JSON can only be left unfinished."""
        self._unsent.clear()
        if self.events:
            await self._write("\n\n" + event if self._cut else event, last=True)

    async def _begin(self, *, whole: bool) -> None:
        headers = {"content-type": "application/json"}
        if self.events:
            headers = {"content-type": "text/event-stream", "cache-control": "no-cache"}
            headers["x-accel-buffering"] = "no"  # Or nginx would hold tokens back.
        elif whole:
            headers["content-length"] = str(self._size)
        raw = [(name.encode(), value.encode()) for name, value in (headers | self.headers).items()]
        self.begun = True
        await self._send({"type": "http.response.start", "status": 200, "headers": raw})

    async def _write(self, text: str, *, last: bool = False) -> None:
        message = {"type": "http.response.body", "body": text.encode(), "more_body": not last}
        await self._send(message)
        self._sent_at = time.monotonic()
        self._cut = not text.endswith("\n\n")


class HttpCall(Response, Generic[T]):
    """A client that leaves cancels it. For another API's errors, override the last two methods."""

    def __init__(
        self,
        router: Router,
        parse: Callable[[bytes], T],
        answer: Callable[[T, Call, HttpWriter], Coroutine[Any, Any, None]],
    ) -> None:
        """`parse` may run on another thread. It should keep nothing large beside the
        GenerateRequests, which `Router.generate` charges for."""
        super().__init__()
        self._router = router
        self._parse = parse
        self._answer = answer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def client_leaves() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        request = Request(scope, receive)
        writer = None
        try:
            async with self._router.call(request.headers) as call:
                writer = HttpWriter(send, call.account)
                parsed = await self._read(request, call.account)
                answer = self._answer(parsed, call, writer)
                await until_first(answer, client_leaves(), writer.keep_alive())
        except RequestError as error:
            drop_tracebacks(error)
            if writer is not None and writer.begun:
                await writer.break_off(self.error_event(error, parsed))
            else:
                await self.error_response(error)(scope, receive, send)

    async def _read(self, request: Request, account: Account) -> T:
        """FastAPI's own reading has no limit on size, depth or time."""
        check_size(int(request.headers.get("content-length", 0)))
        upload: Upload = request.state.upload
        try:
            async with asyncio.timeout(UPLOAD_SECONDS):
                while (message := await request.receive()).get("more_body"):
                    upload.check()
        except TimeoutError:
            raise ApiError(408, f"the body did not arrive within {UPLOAD_SECONDS} s") from None
        if message["type"] == "http.disconnect":
            raise ApiError(408, "the client left before its body had arrived")
        data = upload.take()
        account.admit(len(data), upload=True)
        parsed = await self._router.thread_pools.run(len(data), partial(self._parse, data))
        account.release(len(data))
        return parsed

    def error_response(self, error: RequestError) -> Response:
        return ApiError.of(error).response()

    def error_event(self, error: RequestError, parsed: T) -> str:
        return f"data: {dumps(ApiError.of(error).body)}\n\n"

"""The router's stream to one scheduler, and the requests on it."""

import asyncio
import itertools
import logging
from collections import deque
from collections.abc import Callable
from typing import NoReturn

import grpc

from headway.common import rpc
from headway.common.duplex import converse
from headway.common.errors import RequestError
from headway.common.process import DETAIL
from headway.router.balancer import Load
from headway.v1.scheduler_pb2 import Output, RankStatus, ServeRequest, ServeResponse, Submission
from headway.v1.scheduler_pb2_grpc import SchedulerStub

log = logging.getLogger(__name__)

MAX_UNREAD_TOKENS = 4096

_CODES = {code.value[0]: code for code in grpc.StatusCode}


class Ticket:
    """One request's outputs, from their arrival until its client reads them."""

    def __init__(self, id: int, prefill_tokens: int) -> None:
        self.id = id
        self.prefill_tokens = prefill_tokens  # 0 once its first token has come.
        self.unread: deque[Output] = deque()
        self._error: RequestError | None = None
        self._arrived = asyncio.Event()

    async def wait(self) -> None:
        """Returns once there is something unread. What came before a failure is read first."""
        while not self.unread:
            if self._error is not None:
                raise self._error
            self._arrived.clear()
            await self._arrived.wait()

    def deliver(self, output: Output) -> None:
        if self.unread:  # It may wait long, and a view would keep the step's whole message alive.
            output = Output.FromString(output.SerializeToString())
        self.unread.append(output)
        self._arrived.set()

    def fail(self, error: RequestError) -> None:
        self._error = error
        self._arrived.set()


class RankLink:
    def __init__(self, address: str, config_digest: str, on_change: Callable[[], None]) -> None:
        """`on_change` is called when the rank becomes ready or stops being so."""
        self.address, self._config_digest, self._on_change = address, config_digest, on_change
        self.status: RankStatus | None = None  # The last one heard.
        self.cause = "it has not answered yet"  # Empty while the rank is ready.
        self.load = Load()
        self._ids = itertools.count(1)
        self._tickets: dict[int, Ticket] = {}
        self._outbox = asyncio.Queue[ServeRequest]()  # Two messages for each request, at most.

    @property
    def ready(self) -> bool:
        return not self.cause

    def submit(self, submission: Submission) -> Ticket:
        submission.id = next(self._ids)
        ticket = self._tickets[submission.id] = Ticket(
            submission.id, len(submission.prompt_token_ids)
        )
        self.load.requests += 1
        self.load.prefill_tokens += ticket.prefill_tokens
        self._outbox.put_nowait(ServeRequest(submit=submission))
        return ticket

    def cancel(self, ticket: Ticket) -> None:
        """Does nothing if the request has ended."""
        if ticket.id in self._tickets:
            self._retire(ticket)
            self._outbox.put_nowait(ServeRequest(cancel=ticket.id))

    async def run(self) -> NoReturn:
        stub = SchedulerStub(grpc.aio.insecure_channel(self.address, rpc.INTERNAL_CHANNEL))
        while True:
            cause = await converse(stub.Serve(), self._outbox, self._on_response)
            self._outbox = asyncio.Queue()
            self._set_cause(cause)
            if self.status is not None:
                for gauge in ("requests_waiting", "requests_running", "kv_blocks_in_use", "ready"):
                    self.status.ClearField(gauge)
            for ticket in list(self._tickets.values()):
                self._retire(ticket)
                lost = f"lost the scheduler at {self.address}: {cause}"
                ticket.fail(RequestError(grpc.StatusCode.UNAVAILABLE, lost))
            await asyncio.sleep(rpc.REDIAL_SECONDS)

    def _on_response(self, response: ServeResponse) -> None:
        self.status = status = response.status
        if status.ready and status.fingerprint.model_config != self._config_digest:
            self._set_cause("it serves another model than this router: their config.json differ")
        else:
            self._set_cause("" if status.ready else status.cause or "it is not ready")
        status.ready = self.ready
        for output in response.outputs:
            if (ticket := self._tickets.get(output.id)) is not None:
                self._on_output(ticket, output)

    def _on_output(self, ticket: Ticket, output: Output) -> None:
        if output.HasField("failure"):
            self._retire(ticket)
            code = _CODES.get(output.failure.code, grpc.StatusCode.UNKNOWN)
            ticket.fail(RequestError(code, output.failure.message))
            return
        ticket.deliver(output)
        if ticket.prefill_tokens and output.HasField("token_id"):
            self.load.prefill_tokens -= ticket.prefill_tokens
            ticket.prefill_tokens = 0
        if output.finish_reason:
            self._retire(ticket)
        elif len(ticket.unread) >= MAX_UNREAD_TOKENS:
            self.cancel(ticket)
            behind = f"the client fell {MAX_UNREAD_TOKENS} tokens behind in reading the stream"
            ticket.fail(RequestError(grpc.StatusCode.RESOURCE_EXHAUSTED, behind))

    def _retire(self, ticket: Ticket) -> None:
        del self._tickets[ticket.id]
        self.load.requests -= 1
        self.load.prefill_tokens -= ticket.prefill_tokens

    def _set_cause(self, cause: str) -> None:
        if cause == self.cause:
            return
        level = logging.WARNING if self.ready else DETAIL
        log.log(level, "scheduler at %s: %s", self.address, cause or "ready")
        self.cause = cause
        self._on_change()

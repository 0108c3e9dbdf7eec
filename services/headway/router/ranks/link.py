"""The router's stream to one scheduler, and the requests on it."""

import asyncio
import itertools
import logging
from collections import deque
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from typing import NoReturn

import grpc

from headway.common.errors import RequestError
from headway.common.network import protocol, rpc
from headway.common.network.duplex import run_stream
from headway.common.service.process import DETAIL
from headway.router.memory import Account, parsed_bytes
from headway.router.ranks.coalescer import Coalescer
from headway.router.ranks.view import RankView
from headway.v1.scheduler_pb2 import Output, ServeRequest, ServeResponse, Submission
from headway.v1.scheduler_pb2_grpc import SchedulerStub
from headway.v1.transfer_pb2 import Lease

log = logging.getLogger(__name__)

MAX_UNREAD_TOKENS = 4096
MANY_OUTPUTS = 64

_CODES = {code.value[0]: code for code in grpc.StatusCode}


@dataclass
class Strike:
    """Says that a request may have brought its rank down. From afar, a cut link looks like a
    death, so the strike is withdrawn if the worker that seemed to die answers again."""

    withdrawn: bool = False


class RankLostError(Exception):
    """The rank cannot go on with a request, but another could."""

    def __init__(self, cause: str, strike: Strike | None) -> None:
        super().__init__(cause)
        self.strike = strike


class Attempt:
    """One request's stay on one rank, with the outputs that its client has yet to read."""

    def __init__(self, link: "RankLink", id: int, account: Account) -> None:
        self.link = link
        self.id = id
        self.unread: deque[Output] = deque()
        self._account = account
        self._charged = 0
        self.lease: Lease | None = None  # Set once the rank has handed the request off.
        self._error: Exception | None = None
        self._arrived = asyncio.Event()

    @property
    def open(self) -> bool:
        """Whether the rank still has the request, or its lease."""
        return self.id in self.link.attempts

    def add(self, output: Output) -> None:
        """One that waits behind another is charged to the call, until the client has caught up."""
        if self.unread or output.prompt_logprobs:
            # They may wait long, and a view would keep the step's whole message alive.
            output = deepcopy(output)
            if len(self.unread) == 1:
                self.unread[0] = deepcopy(self.unread[0])
            size = parsed_bytes(output.ByteSize())
            self._account.buffer(size)
            self._charged += size
        self.unread.append(output)

    async def wait(self) -> None:
        """Returns once there is something unread. What came before a failure is read first."""
        while not self.unread:
            if self._charged:
                self._release()
            if self._error is not None:
                raise self._error
            self._arrived.clear()
            await self._arrived.wait()

    def wake(self) -> None:
        self._arrived.set()

    def fail(self, error: Exception) -> None:
        self._error = error
        self.wake()

    def close(self) -> None:
        self.link.cancel(self)
        self.unread.clear()
        self._release()

    def _release(self) -> None:
        self._account.release(self._charged)
        self._charged = 0


class RankLink(RankView):
    def __init__(self, address: str, config_digest: str, on_change: Callable[[], None]) -> None:
        """`on_change` is called when the rank becomes ready or stops being so."""
        super().__init__()
        self.address = address
        self._config_digest = config_digest
        self._on_change = on_change
        self.cause = "it has not answered yet"  # Empty while the rank is ready.
        self.last_epoch = 0  # The latest that the rank has been in.
        self.attempts: dict[int, Attempt] = {}
        self._prefilling: set[int] = set()  # Attempts, as it last reported them.
        self._doubts: dict[int, Strike] = {}  # By victim, until the rank is ready again.
        self._coalescer = Coalescer()
        self._ids = itertools.count(1)
        self._outbox: asyncio.Queue[ServeRequest] | None = None  # Two for each request, at most.
        self._unsent: dict[Account, ServeRequest] = {}  # A call's last, in this turn of the loop.

    @property
    def ready(self) -> bool:
        return not self.cause

    def submit(self, submission: Submission, tokens: int, account: Account) -> Attempt:
        """`tokens` is what the rank is expected to compute before it draws one. `account` pays
        for unread outputs."""
        attempt = Attempt(self, next(self._ids), account)
        self.attempts[attempt.id] = attempt
        self.sent(attempt.id, tokens, submission.tenant, submission.weight)
        request = ServeRequest(submit=submission)  # A copy.
        request.submit.id = attempt.id
        if account in self._unsent:
            self._unsent[account].more = True
        self._unsent[account] = request
        asyncio.get_running_loop().call_soon(self._unsent.clear)
        self._send(request)
        return attempt

    def cancel(self, attempt: Attempt) -> None:
        """Ends the request or its lease, unless it has ended."""
        if self.attempts.pop(attempt.id, None) is not None:
            self._send(ServeRequest(cancel=attempt.id))

    def fail_all(self, error: Callable[[Attempt], Exception]) -> None:
        for attempt in list(self.attempts.values()):
            self.cancel(attempt)
            attempt.fail(error(attempt))

    async def run(self, network: rpc.Network) -> NoReturn:
        while True:
            async with network.async_channel(self.address) as channel:
                self._outbox = asyncio.Queue()
                call = SchedulerStub(channel).Serve()
                self._on_end(await run_stream(call, self._outbox, self._on_response))
            await asyncio.sleep(rpc.REDIAL_SECONDS)

    def _send(self, request: ServeRequest) -> None:
        if self._outbox is not None:
            self._outbox.put_nowait(request)

    def _on_end(self, cause: str) -> None:
        self._outbox = None
        self.mark_lost()
        self._set_cause(cause)
        lost = f"lost the scheduler at {self.address}: {cause}"
        self.fail_all(lambda attempt: RankLostError(lost, self._blame(attempt)))

    def _blame(self, attempt: Attempt) -> Strike | None:
        """For a stream that has ended. A request that only waited is not to blame. Nor is one that
        was decoding: if it is the cause, it will be again while its replay is prefilled."""
        if self.status.draining:
            return None
        if attempt.id in self._prefilling:  # Its worker may have taken the scheduler with it.
            return self._strike(self.info.worker.id)
        return None

    def _strike(self, victim: int) -> Strike:
        """`victim` is the id of the worker that seems to have died, if one does."""
        return self._doubts.setdefault(victim, Strike()) if victim else Strike()

    def _on_response(self, response: ServeResponse) -> None:
        if mismatch := protocol.mismatch(response.protocol_version, "it"):
            self._set_cause(mismatch)
            return
        self.update(response)
        self.last_epoch = self.epoch or self.last_epoch
        self._prefilling = {*response.prefilling}
        cause = self.status.cause
        if not cause and self.info.worker.fingerprint.model_config != self._config_digest:
            cause = "it serves another model than this router: their config.json differ"
        self._set_cause(cause)
        many = len(response.outputs) >= MANY_OUTPUTS
        for output in response.outputs:
            if (attempt := self.attempts.get(output.id)) is not None:
                self._on_output(attempt, output)
                if many and not output.HasField("first_admission"):
                    self._coalescer.add(attempt.wake)
                else:
                    attempt.wake()
        if many:
            self._coalescer.wait_for_more()
        while not cause and self._doubts:
            victim, strike = self._doubts.popitem()
            strike.withdrawn = victim == self.info.worker.id

    def _on_output(self, attempt: Attempt, output: Output) -> None:
        if output.HasField("failure"):
            del self.attempts[attempt.id]
            failure = output.failure
            code = _CODES.get(failure.code, grpc.StatusCode.UNKNOWN)
            strike = self._strike(failure.lost_worker_id) if failure.in_flight else None
            attempt.fail(
                RankLostError(failure.message, strike)
                if code == grpc.StatusCode.UNAVAILABLE
                else RequestError(code, failure.message)
            )
            return
        attempt.add(output)
        if output.finish_reason:
            del self.attempts[attempt.id]
        elif output.HasField("lease"):
            attempt.lease = Lease(address=output.lease.address, key=output.lease.key)
        elif len(attempt.unread) >= MAX_UNREAD_TOKENS:
            self.cancel(attempt)
            behind = f"the client fell {MAX_UNREAD_TOKENS} tokens behind in reading the stream"
            attempt.fail(RequestError(grpc.StatusCode.RESOURCE_EXHAUSTED, behind))

    def _set_cause(self, cause: str) -> None:
        if cause == self.cause:
            return
        level = DETAIL if self.cause else logging.WARNING
        log.log(level, "scheduler at %s: %s", self.address, cause or "ready")
        self.cause = cause
        self._on_change()

"""The scheduler's end of each router's stream."""

import asyncio
import time
from collections.abc import AsyncIterator

import grpc

from headway.common.errors import RequestError, invalid
from headway.common.network.protocol import PROTOCOL_VERSION
from headway.common.service.process import until_first
from headway.scheduler.policy.request import Progress
from headway.scheduler.rank import Rank
from headway.v1.batch_pb2 import Outcome
from headway.v1.scheduler_pb2 import Failure, Output, ServeRequest, ServeResponse
from headway.v1.scheduler_pb2_grpc import SchedulerServicer

MAX_OUTPUTS_A_MESSAGE = 4096


class RouterStream:
    """One router's requests, and the outputs that it has not been sent yet."""

    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self._ours: dict[int, int] = {}  # The router's id: the rank's.
        self._theirs: dict[int, int] = {}
        self._last_submission = 0
        self._outputs: list[Output] = []
        self.changed = asyncio.Event()

    def on_request(self, request: ServeRequest) -> None:
        if request.HasField("cancel"):
            if (ours := self._ours.get(request.cancel)) is not None:
                self._rank.cancel(ours)
        elif request.submit.id not in self._ours:
            self._last_submission = request.submit.id
            now = time.monotonic()  # Once, so that a request at an idle rank has no wait.
            try:
                ours = self._rank.submit(request.submit, self, now)
            except RequestError as error:
                self._note(_failure(request.submit.id, error))
            else:
                self._ours[request.submit.id] = ours
                self._theirs[ours] = request.submit.id
            if not request.more:
                self._rank.advance(now)

    def progress(self, progress: Progress) -> None:
        ours = progress.request.id
        if progress.failed:
            self.fail(ours, _cause_of_failure(progress.outcome))
        else:
            self._note(_output(self._theirs[ours], progress))

    def fail(
        self, request_id: int, error: RequestError, *, in_flight: bool = False, lost_worker: int = 0
    ) -> None:
        output = _failure(self._theirs[request_id], error)
        output.failure.in_flight = in_flight
        output.failure.lost_worker_id = lost_worker
        self._note(output)

    def forget(self, request_id: int) -> None:
        del self._ours[self._theirs.pop(request_id)]

    def take(self) -> ServeResponse:
        outputs = self._outputs[:MAX_OUTPUTS_A_MESSAGE]
        self._outputs = self._outputs[MAX_OUTPUTS_A_MESSAGE:]
        if not self._outputs:
            self.changed.clear()
        return ServeResponse(
            protocol_version=PROTOCOL_VERSION,
            outputs=outputs,
            status=self._rank.status(),
            last_submission=self._last_submission,
            cache=self._rank.cache_feed.take(self),
            prefilling=[self._theirs[id] for id in self._rank.prefilling if id in self._theirs],
        )

    def close(self) -> None:
        for ours in reversed([*self._theirs]):  # Queued ones first, so that none is admitted.
            self._rank.cancel(ours)

    def _note(self, output: Output) -> None:
        self._outputs.append(output)
        self.changed.set()


class SchedulerService(SchedulerServicer):
    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self._closing = False

    def close(self) -> None:
        """Gives every request back to its router, and then ends the streams."""
        self._closing = True
        self._rank.close()
        self._rank.end_session("it is shutting down")

    async def Serve(  # type: ignore[override]  # The stubs omit the `context.write` style.
        self,
        request_iterator: AsyncIterator[ServeRequest],
        context: grpc.aio.ServicerContext[ServeRequest, ServeResponse],
    ) -> None:
        stream = RouterStream(self._rank)

        async def write() -> None:
            while True:
                await context.write(stream.take())
                if self._closing and not stream.changed.is_set():
                    return
                await stream.changed.wait()

        async def read() -> None:
            async for request in request_iterator:
                stream.on_request(request)

        self._rank.watchers.add(stream.changed.set)
        try:
            await until_first(read(), write())
        finally:
            self._rank.watchers.discard(stream.changed.set)
            stream.close()


def _cause_of_failure(outcome: Outcome) -> RequestError:
    if outcome.HasField("grammar_error"):
        return invalid(f"the constraint cannot be followed any further: {outcome.grammar_error}")
    return RequestError(grpc.StatusCode.INTERNAL, outcome.error)


def _failure(theirs: int, error: RequestError) -> Output:
    return Output(id=theirs, failure=Failure(code=error.code.value[0], message=error.message))


def _output(theirs: int, progress: Progress) -> Output:
    request, outcome = progress.request, progress.outcome
    output = Output(id=theirs)
    if outcome.prompt_logprobs:
        output.prompt_logprobs.extend(outcome.prompt_logprobs)
    if outcome.HasField("token_id"):
        output.token_id = outcome.token_id
    if outcome.HasField("logprobs"):
        output.logprobs.CopyFrom(outcome.logprobs)
    if progress.finish:
        output.finish_reason = progress.finish
    if progress.first and request.first_admission is not None:
        output.first_admission.CopyFrom(request.first_admission)
    if progress.handed_off and request.lease is not None:
        output.lease.CopyFrom(request.lease)
    return output

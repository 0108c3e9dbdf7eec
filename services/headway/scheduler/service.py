"""The scheduler's end of each router's stream."""

import asyncio
from collections.abc import AsyncIterator

import grpc

from headway.common.errors import RequestError, invalid
from headway.common.service.process import until_first
from headway.scheduler.policy.request import Progress
from headway.scheduler.rank import Rank
from headway.v1.scheduler_pb2 import Failure, Output, ServeRequest, ServeResponse
from headway.v1.scheduler_pb2_grpc import SchedulerServicer
from headway.v1.worker_pb2 import ForwardComplete

MAX_OUTPUTS_A_MESSAGE = 4096


class RouterStream:
    """One router's requests, and the updates that it has not been sent yet.

    They are only noted here, and become a message after the next batch has left for the worker.
    """

    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self._ours: dict[int, int] = {}  # The router's id: the rank's.
        self._theirs: dict[int, int] = {}
        self._last_submission = 0
        self._updates: list[tuple[int, Progress, ForwardComplete] | Output] = []
        self.changed = asyncio.Event()

    def on_request(self, request: ServeRequest) -> None:
        if request.HasField("cancel"):
            if (ours := self._ours.get(request.cancel)) is not None:
                self._rank.cancel(ours)
        elif request.submit.id not in self._ours:
            self._last_submission = request.submit.id
            try:
                ours = self._rank.submit(request.submit, self)
            except RequestError as error:
                self._note(_failure(request.submit.id, error))
            else:
                self._ours[request.submit.id] = ours
                self._theirs[ours] = request.submit.id

    def progress(self, progress: Progress, result: ForwardComplete) -> None:
        ours = progress.request.id
        if progress.token == -1:
            self.fail(ours, _no_token(ours, result))
        else:
            self._updates.append((self._theirs[ours], progress, result))

    def fail(
        self, request_id: int, error: RequestError, *, in_flight: bool = False, lost_worker: int = 0
    ) -> None:
        output = _failure(self._theirs[request_id], error)
        output.failure.aboard = in_flight
        output.failure.lost_worker_id = lost_worker
        self._note(output)

    def forget(self, request_id: int) -> None:
        del self._ours[self._theirs.pop(request_id)]

    def take(self) -> ServeResponse:
        updates = self._updates[:MAX_OUTPUTS_A_MESSAGE]
        self._updates = self._updates[MAX_OUTPUTS_A_MESSAGE:]
        if not self._updates:
            self.changed.clear()
        outputs = [item if isinstance(item, Output) else _output(*item) for item in updates]
        return ServeResponse(
            outputs=outputs,
            status=self._rank.status(),
            last_submission=self._last_submission,
            cache=self._rank.cache_feed.take(self),
            prefilling=[self._theirs[id] for id in self._rank.prefilling if id in self._theirs],
        )

    def close(self) -> None:
        self._rank.cache_feed.leave(self)
        for ours in reversed(
            list(self._theirs)
        ):  # Queued ones first, so that none of them is admitted.
            self._rank.cancel(ours)

    def _note(self, output: Output) -> None:
        self._updates.append(output)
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


def _no_token(request_id: int, result: ForwardComplete) -> RequestError:
    if request_id in result.grammar_errors:
        cause = result.grammar_errors[request_id]
        return invalid(f"the constraint cannot be followed any further: {cause}")
    return RequestError(grpc.StatusCode.INTERNAL, result.errors[request_id])


def _failure(theirs: int, error: RequestError) -> Output:
    return Output(id=theirs, failure=Failure(code=error.code.value[0], message=error.message))


def _output(theirs: int, progress: Progress, result: ForwardComplete) -> Output:
    request = progress.request
    output = Output(id=theirs, token_id=progress.token, finish_reason=progress.finish)
    if request.id in result.logprobs:
        later = result.later_logprobs[request.id].tokens
        output.logprobs.CopyFrom([result.logprobs[request.id], *later][progress.earlier])
    if request.id in result.prompt_logprobs:
        output.prompt_logprobs.extend(result.prompt_logprobs[request.id].tokens)
    if progress.first and request.first_admission is not None:
        output.boarding.CopyFrom(request.first_admission)
    if progress.handed_off and request.offer is not None:
        output.lease.CopyFrom(request.offer)
    return output

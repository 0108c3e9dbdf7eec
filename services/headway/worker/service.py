"""The worker's end of its scheduler's streams: batches in, forward-complete out."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

import grpc

from headway.engine.sampling.grammars import GrammarStates
from headway.engine.step import ProtocolError
from headway.v1.batch_pb2 import ForwardComplete
from headway.v1.worker_pb2 import (
    AttachRequest,
    AttachResponse,
    CommandRequest,
    CommandResponse,
    DrainRequest,
    DrainResponse,
    GrammarCompiled,
    WorkerInfo,
)
from headway.v1.worker_pb2_grpc import WorkerServicer
from headway.worker.group.shared import SharedMember
from headway.worker.kv.sharing import Sharing
from headway.worker.scheduler_link import SchedulerLink, SchedulerStream, Send
from headway.worker.steps import Steps
from headway.worker.threads import Threads

log = logging.getLogger(__name__)

MAX_DRAIN_SECONDS = 86_400


class WorkerService(WorkerServicer):
    def __init__(
        self, shared: SharedMember, scheduler: SchedulerLink, sharing: Sharing, threads: Threads
    ) -> None:
        self._shared = shared
        self._scheduler = scheduler
        self._sharing = sharing
        self._threads = threads
        self._info: WorkerInfo | None = None

    def open(self, info: WorkerInfo, grammars: GrammarStates, steps: Steps) -> None:
        """Lets a scheduler in, now that the weights are loaded."""
        self._scheduler.watchers.append(grammars.begin_session)
        self._grammars = grammars
        self._steps = steps
        self._info = info

    def Attach(  # type: ignore[override]  # The stubs omit the style with a callback.
        self, request_iterator: Iterator[AttachRequest], context: grpc.ServicerContext, send: Send
    ) -> None:
        if self._info is None:
            context.abort(grpc.StatusCode.UNAVAILABLE, "it is loading the model")
        stream = SchedulerStream(send)
        stream.put(AttachResponse(info=self._info))
        with self._shared as member:
            if self._scheduler.stream is not None:
                context.abort(grpc.StatusCode.ALREADY_EXISTS, "it has a scheduler already")
            self._scheduler.stream = stream
            member.scheduler_attached()
        context.add_callback(partial(self._detach, stream))  # Even in the middle of a step.
        self._threads.start(partial(self._compute, request_iterator, stream))
        stream.serve()

    # This makes gRPC pass `send`, as it does to its own health service.
    Attach.experimental_non_blocking = True  # type: ignore[attr-defined]

    def Command(
        self, request_iterator: Iterator[CommandRequest], context: grpc.ServicerContext
    ) -> CommandResponse:
        with suppress(grpc.RpcError):
            for command in request_iterator:
                kind, session = command.WhichOneof("kind"), command.session
                if kind == "drained":
                    with self._shared as member:
                        member.on_drained(session)
                elif kind == "compile_grammar":
                    done = partial(self._report_compiled, session)
                    self._grammars.compile(session, command.compile_grammar, done)
                elif kind == "drop_grammar":
                    self._grammars.drop(session, command.drop_grammar)
                else:
                    self._sharing.on_command(command)
        return CommandResponse()

    def Drain(self, request: DrainRequest, context: grpc.ServicerContext) -> DrainResponse:
        with self._shared as member:
            member.drain(request.session, whole_group=request.whole_group)
        seconds = min(context.time_remaining(), MAX_DRAIN_SECONDS)
        with suppress(TimeoutError):
            self._shared.wait_for(lambda: member.is_drained(request.session), seconds)
        return DrainResponse()

    def _compute(self, requests: Iterator[AttachRequest], stream: SchedulerStream) -> None:
        """The thread that reads a batch also runs it: waking another would lengthen every gap."""
        try:
            for request in requests:
                batch = request.batch
                with self._shared.lock:  # No other thread waits for this.
                    self._shared.member.on_batch(batch)
                if (result := self._steps.run(batch, stream.flush)) is not None:
                    self._report_masks(result)
        except ProtocolError as error:
            log.error("dropping the scheduler: %s", error)
        except grpc.RpcError:
            pass  # However the stream ends, the scheduler is lost.
        finally:
            self._detach(stream)

    def _detach(self, stream: SchedulerStream) -> None:
        with self._shared as member:
            if self._scheduler.stream is stream:
                self._scheduler.detach()
                stream.close()
                member.scheduler_lost()

    def _report_compiled(self, session: int, compiled: GrammarCompiled) -> None:
        self._scheduler.tell(session, AttachResponse(grammar_compiled=compiled))

    def _report_masks(self, result: ForwardComplete) -> None:
        """Only after forward-complete, so that the scheduler hears of a deferral first."""
        session = result.session
        for outcome in result.outcomes:
            if outcome.deferred and (state := self._grammars.get(session, outcome.sequence_id)):
                message = AttachResponse(mask_ready=outcome.sequence_id)
                state.when_ready(partial(self._scheduler.tell, session, message))

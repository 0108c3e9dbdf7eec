"""The worker's end of its scheduler's streams: batches in, forward-complete out."""

import logging
import secrets
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

import grpc

from headway.common.service.process import DETAIL
from headway.engine.exchange.channels import GroupBrokenError, PeerChannels
from headway.engine.sampling.grammars import GrammarStates
from headway.engine.step import ProtocolError, Step
from headway.v1.batch_pb2 import Batch, ForwardComplete
from headway.v1.worker_pb2 import (
    AttachRequest,
    AttachResponse,
    CommandRequest,
    CommandResponse,
    Compiled,
    DrainRequest,
    DrainResponse,
    WorkerInfo,
)
from headway.v1.worker_pb2_grpc import WorkerServicer
from headway.worker.group.membership import Group
from headway.worker.group.scheduler_stream import SchedulerStream, Send
from headway.worker.kv.sharing import Sharing

log = logging.getLogger(__name__)

MAX_DRAIN_SECONDS = 86_400


class WorkerService(WorkerServicer):
    def __init__(self, group: Group, sharing: Sharing, fail: Callable[[Exception], None]) -> None:
        self._group = group
        self._sharing = sharing
        self._fail = fail
        self._info: WorkerInfo | None = None

    def open(
        self,
        info: WorkerInfo,
        grammars: GrammarStates,
        run: Callable[[Step, PeerChannels], ForwardComplete],
    ) -> None:
        """Lets a scheduler in, now that the weights are loaded."""
        self._grammars = grammars
        self._run = run
        info.id = secrets.randbits(64)
        self._info = info
        for task in (self._stand_in, self._group.plan_next_round):
            threading.Thread(target=self._repeat, args=(task,), daemon=True).start()

    def Attach(  # type: ignore[override]  # The stubs omit the style with a callback.
        self, request_iterator: Iterator[AttachRequest], context: grpc.ServicerContext, send: Send
    ) -> None:
        if self._info is None:
            context.abort(grpc.StatusCode.UNAVAILABLE, "it is loading the model")
        stream = SchedulerStream(send)
        stream.put(AttachResponse(info=self._info))
        if not self._group.attach(stream):
            context.abort(grpc.StatusCode.ALREADY_EXISTS, "it has a scheduler already")
        context.add_callback(lambda: self._group.detach(stream))  # Even in the middle of a step.
        threading.Thread(target=self._compute, args=(request_iterator, stream), daemon=True).start()
        stream.serve()

    # This makes gRPC pass `send`, as it does to its own health service.
    Attach.experimental_non_blocking = True  # type: ignore[attr-defined]

    def Command(
        self, request_iterator: Iterator[CommandRequest], context: grpc.ServicerContext
    ) -> CommandResponse:
        with suppress(grpc.RpcError):
            for command in request_iterator:
                if command.HasField("drained"):
                    self._group.on_drained(command.session)
                elif command.HasField("compile"):
                    done = partial(self._on_compiled, command.session)
                    self._grammars.compile(command.session, command.compile, done)
                elif command.HasField("drop_grammar"):
                    self._grammars.drop(command.session, command.drop_grammar)
                else:
                    self._sharing.on_command(command)
        return CommandResponse()

    def Drain(self, request: DrainRequest, context: grpc.ServicerContext) -> DrainResponse:
        seconds = min(context.time_remaining(), MAX_DRAIN_SECONDS)
        self._group.drain(request.session, seconds, whole_group=request.whole_group)
        return DrainResponse()

    def _on_compiled(self, session: int, compiled: Compiled) -> None:
        self._group.tell_scheduler(session, AttachResponse(compiled=compiled))

    def _compute(self, requests: Iterator[AttachRequest], stream: SchedulerStream) -> None:
        """The thread that reads a batch also runs it: waking another would lengthen every gap."""
        try:
            for request in requests:
                batch = request.batch
                self._group.submit(batch)
                self._step(batch)
                stream.flush()
        except ProtocolError as error:
            log.error("dropping the scheduler: %s", error)
        except grpc.RpcError:
            pass  # However the stream ends, the scheduler is lost.
        except Exception as error:
            self._fail(error)
        finally:
            self._group.detach(stream)

    def _repeat(self, task: Callable[[], None]) -> None:
        try:
            while True:
                task()
        except Exception as error:
            self._fail(error)

    def _stand_in(self) -> None:
        """Serves the worker's experts while it has no scheduler."""
        self._step(self._group.wait_for_stand_in())

    def _step(self, batch: Batch) -> None:
        """Runs the batch, in as many epochs as it takes."""
        result = None
        while result is None:
            if (opened := self._group.open_step(batch)) is None:
                return
            cause = ""
            try:
                result = self._run(*opened)
            except (GroupBrokenError, ProtocolError) as error:
                cause = str(error)
                level = DETAIL if isinstance(error, GroupBrokenError) else logging.ERROR
                log.log(level, "a step broke off: %s", cause)
            finally:
                self._group.close_step(result, cause)
        for outcome in result.outcomes:  # Only now, so the scheduler hears of a deferral first.
            if outcome.deferred:
                ready = AttachResponse(mask_ready=outcome.sequence_id)
                tell = partial(self._group.tell_scheduler, batch.session, ready)
                self._grammars.when_ready(batch.session, outcome.sequence_id, tell)

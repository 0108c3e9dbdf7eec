"""The worker's end of its scheduler's stream."""

import logging
import threading
from collections.abc import Iterator

import grpc

from headway.v1.worker_pb2 import AttachRequest, AttachResponse, WorkerInfo
from headway.v1.worker_pb2_grpc import WorkerServicer
from headway.worker.group import Group, SchedulerOutbox
from headway.worker.lockstep import ProtocolError

log = logging.getLogger(__name__)


class WorkerService(WorkerServicer):
    def __init__(self, group: Group) -> None:
        self._group = group
        self.info: WorkerInfo | None = None  # Set once the weights are loaded.

    def Attach(
        self, request_iterator: Iterator[AttachRequest], context: grpc.ServicerContext
    ) -> Iterator[AttachResponse]:
        if self.info is None:
            context.abort(grpc.StatusCode.UNAVAILABLE, "it is loading the model")
        outbox = SchedulerOutbox()
        outbox.put(AttachResponse(info=self.info))
        if not self._group.attach(outbox):
            context.abort(grpc.StatusCode.ALREADY_EXISTS, "it has a scheduler already")
        threading.Thread(target=self._read, args=(request_iterator, outbox), daemon=True).start()
        yield from iter(outbox.get, None)

    def _read(self, requests: Iterator[AttachRequest], outbox: SchedulerOutbox) -> None:
        try:
            for request in requests:
                self._group.on_batch(request.batch)
        except ProtocolError as error:
            log.error("dropping the scheduler: %s", error)
        except grpc.RpcError:
            pass  # However the stream ends, the scheduler is lost.
        finally:
            outbox.put(None)
            self._group.detach()

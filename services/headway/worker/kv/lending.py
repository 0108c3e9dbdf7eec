"""Hands out a worker's blocks to other workers: those under a lease, and cached prefixes."""

import itertools
import socket
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial

import grpc

from headway.common.model.fingerprint import differences
from headway.v1.fingerprint_pb2 import Fingerprint
from headway.v1.transfer_pb2 import FetchRequest, FetchResponse, FindRequest, FindResponse, Inquiry
from headway.v1.transfer_pb2_grpc import TransferServicer
from headway.v1.worker_pb2 import AttachResponse
from headway.worker.kv.transfers import Transfer, TransferClosedError
from headway.worker.scheduler_link import SchedulerLink
from headway.worker.sockets import DIAL_SECONDS, Sockets, hang_up

MAX_FETCH_CALLS = 64  # At once.
MAX_FIND_CALLS = 64  # At once. They are counted apart, since they can wait for long.
MAX_UNFETCHED = 4096
ANSWER_SECONDS = 1.0  # A busy scheduler answers late, and a fetch can overtake its lease.
WAIT_SECONDS = 120.0  # For a prefix that is being computed.

Key = bytes | int  # A lease's key, or an inquiry's id.
Answer = Transfer | int | None


class Lending(TransferServicer):
    """Every call waits for the scheduler's *answer*, which is a count of blocks or a transfer. A
    lease is an answer that has come before its call."""

    def __init__(
        self, scheduler: SchedulerLink, fingerprint: Fingerprint, sockets: Sockets | None
    ) -> None:
        self._scheduler = scheduler
        self._sockets = sockets
        self._fingerprint = fingerprint
        self._changed = threading.Condition()
        self._inquiry_ids = itertools.count(1)
        self._answers: dict[Key, Answer] = {}  # None while it is awaited.
        self._unfetched = deque[Key](maxlen=MAX_UNFETCHED)  # Ended leases: none is waited for.
        self._fetches = threading.Semaphore(MAX_FETCH_CALLS)
        self._finds = threading.Semaphore(MAX_FIND_CALLS)
        scheduler.watchers.append(self._give_up_inquiries)

    def Find(self, request: FindRequest, context: grpc.ServicerContext) -> FindResponse:
        self._let_in(request.fingerprint, self._finds, context)
        seconds = WAIT_SECONDS if request.wait else ANSWER_SECONDS
        blocks = self._inquire(Inquiry(find=request), seconds, context)
        return FindResponse(blocks=blocks if isinstance(blocks, int) else 0)

    def Fetch(
        self, request: FetchRequest, context: grpc.ServicerContext
    ) -> Iterator[FetchResponse]:
        self._let_in(request.fingerprint, self._fetches, context)
        if request.fetch.source.HasField("lease"):
            gone = "the lease has ended"
            transfer = self._take(request.fetch.source.lease.key, ANSWER_SECONDS, context)
        else:
            gone = "the prefix has been evicted"
            transfer = self._inquire(Inquiry(fetch=request), ANSWER_SECONDS, context)
        if not isinstance(transfer, Transfer):
            context.abort(grpc.StatusCode.NOT_FOUND, gone)
        _after_call(context, transfer.close)
        del transfer.blocks["full"][: request.fetch.skipped_blocks]
        connection = None
        if request.takes_socket and self._sockets is not None:
            with self._sockets.invite() as (invitation, arrival):
                yield FetchResponse(invitation=invitation)
                if connection := arrival(DIAL_SECONDS):
                    transfer.when_closed(partial(hang_up, connection))
        try:
            with connection or nullcontext():
                yield from _send(transfer, connection)
        except TransferClosedError:
            context.abort(grpc.StatusCode.NOT_FOUND, gone)
        except OSError as error:
            context.abort(grpc.StatusCode.UNAVAILABLE, f"its socket failed: {error}")

    def lease(self, transfer: Transfer) -> None:
        key = transfer.order.lease
        with self._changed:
            self._answers[key] = transfer
            self._changed.notify_all()
        transfer.when_closed(lambda: self._take_back(key))

    def answer(self, key: Key, answer: Answer) -> bool:
        """Returns whether that call was still waiting."""
        with self._changed:
            is_awaited = key in self._answers and self._answers[key] is None
            if is_awaited:
                self._answers[key] = answer
                self._changed.notify_all()
            return is_awaited

    def _let_in(
        self, fingerprint: Fingerprint, places: threading.Semaphore, context: grpc.ServicerContext
    ) -> None:
        if different := differences(self._fingerprint, fingerprint):
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, f"the ranks differ: {different}")
        if not places.acquire(blocking=False):
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "too many calls are under way")
        _after_call(context, places.release)

    def _inquire(self, inquiry: Inquiry, seconds: float, context: grpc.ServicerContext) -> Answer:
        with self._changed:  # So that no answer comes before it is awaited.
            if not (session := self._scheduler.session):
                return None
            inquiry.id = next(self._inquiry_ids)
            self._scheduler.tell(session, AttachResponse(inquiry=inquiry))
            return self._take(inquiry.id, seconds, context)

    def _take(self, key: Key, seconds: float, context: grpc.ServicerContext) -> Answer:
        with self._changed:
            self._answers.setdefault(key, 0 if key in self._unfetched else None)
            _after_call(context, lambda: self.answer(key, 0))
            self._changed.wait_for(lambda: self._answers.get(key) is not None, seconds)
            return self._answers.pop(key, None)

    def _take_back(self, key: bytes) -> None:
        with self._changed:
            if self._answers.pop(key, None):
                self._unfetched.append(key)

    def _give_up_inquiries(self, new_session: int) -> None:
        """The scheduler has forgotten them."""
        with self._changed:
            for key in self._answers:
                self.answer(key, 0)


def _send(transfer: Transfer, connection: socket.socket | None) -> Iterator[FetchResponse]:
    for pool, blocks in transfer.blocks.items():
        if connection and blocks:
            yield FetchResponse(pool=pool, blocks=len(blocks))
        for chunk in transfer.chunks(pool, len(blocks)):
            layers = transfer.read(pool, blocks[chunk.start : chunk.stop])
            if connection:
                connection.sendall(b"".join(layers))
            else:
                yield FetchResponse(pool=pool, layers=layers)


def _after_call(context: grpc.ServicerContext, callback: Callable[[], object]) -> None:
    if not context.add_callback(callback):  # type: ignore[arg-type]
        callback()

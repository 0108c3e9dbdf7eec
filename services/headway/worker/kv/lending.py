"""Hands out a worker's blocks to other workers: those under a lease, and cached prefixes."""

import secrets
import threading
from collections import deque
from collections.abc import Iterator, Sequence

import grpc

from headway.common.model.fingerprint import differences
from headway.v1.fingerprint_pb2 import Fingerprint
from headway.v1.transfer_pb2 import CopyRequest, CopyResponse, LocateRequest, LocateResponse
from headway.v1.transfer_pb2_grpc import TransferServicer
from headway.v1.worker_pb2 import AttachResponse, Inquiry, InquiryAnswer, Offer
from headway.worker.kv.transfers import Transfer, TransferClosedError, Transfers

CHUNK_BYTES = 1 << 20
MAX_COPIES = 64  # At once.
MAX_LOCATES = 64  # At once. They are counted apart, since they can wait for long.
MAX_ENDED = 4096
OFFER_SECONDS = 1.0  # A copy can overtake its offer, and a busy scheduler answers late.
WAIT_SECONDS = 120.0  # For a prefix that is being computed.


class Lending(TransferServicer):
    """Only the scheduler knows which block has which hash, so a peer's question is passed on."""

    def __init__(self, transfers: Transfers, fingerprint: Fingerprint) -> None:
        self._transfers = transfers
        self._fingerprint = fingerprint
        self._changed = threading.Condition()
        self._offers: dict[bytes, Transfer] = {}  # Those that nobody has come for yet.
        self._answers: dict[bytes, int | None] = {}  # By inquiry; None until it has one.
        self._ended = deque[bytes](maxlen=MAX_ENDED)  # Keys of leases that nobody came for.
        self._copies = threading.Semaphore(MAX_COPIES)
        self._locates = threading.Semaphore(MAX_LOCATES)

    def on_offer(self, session: int, offer: Offer) -> None:
        if (transfer := self._transfers.open(session, offer)) is None:
            return
        key = offer.key
        with self._changed:
            is_wanted = not offer.hashes or key in self._answers
            if is_wanted:
                self._offers[key] = transfer
                self._changed.notify_all()
        if is_wanted:
            self._transfers.when_closed(transfer, lambda: self._withdraw(key))
        else:
            self._transfers.close(transfer)

    def on_answer(self, answer: InquiryAnswer) -> None:
        self._answer(answer.key, answer.blocks)

    def Locate(self, request: LocateRequest, context: grpc.ServicerContext) -> LocateResponse:
        self._let_in(request.fingerprint, self._locates, context)
        key = self._inquire(request.hashes, wait=request.wait, lend=False)
        if not context.add_callback(lambda: self._answer(key, 0)):
            self._answer(key, 0)
        with self._changed:
            seconds = WAIT_SECONDS if request.wait else OFFER_SECONDS
            self._changed.wait_for(lambda: self._answers[key] is not None, seconds)
            return LocateResponse(blocks=self._answers.pop(key) or 0)

    def Copy(self, request: CopyRequest, context: grpc.ServicerContext) -> Iterator[CopyResponse]:
        self._let_in(request.fingerprint, self._copies, context)
        gone = "the prefix has been evicted" if request.hashes else "the lease has ended"
        offer = self._take_prefix(request.hashes) if request.hashes else self._take(request.key)
        if offer is None:
            context.abort(grpc.StatusCode.NOT_FOUND, gone)
        if not context.add_callback(lambda: self._transfers.close(offer)):
            self._transfers.close(offer)
        del offer.blocks["full"][: request.skipped_blocks]
        for kind, blocks in offer.blocks.items():
            count = max(1, CHUNK_BYTES // max(1, self._transfers.pools[kind].block_bytes))
            for start in range(0, len(blocks), count):
                try:
                    chunk = self._transfers.read(offer, kind, blocks[start : start + count])
                except TransferClosedError:
                    context.abort(grpc.StatusCode.NOT_FOUND, gone)
                yield CopyResponse(
                    layers=chunk.layers, windowed=kind == "windowed", recurrent=kind == "recurrent"
                )

    def give_up_inquiries(self, session: int) -> None:
        """The scheduler has forgotten them, with its session."""
        with self._changed:
            self._answers |= dict.fromkeys(self._answers, 0)
            self._changed.notify_all()

    def _let_in(
        self, fingerprint: Fingerprint, places: threading.Semaphore, context: grpc.ServicerContext
    ) -> None:
        if different := differences(self._fingerprint, fingerprint):
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, f"the ranks differ: {different}")
        if not places.acquire(blocking=False):
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "too many calls are under way")
        if not context.add_callback(places.release):
            places.release()

    def _inquire(self, hashes: Sequence[bytes], *, wait: bool, lend: bool) -> bytes:
        key = secrets.token_bytes(16)
        with self._changed:
            self._answers[key] = None
        if session := self._transfers.session:
            inquiry = Inquiry(session=session, key=key, hashes=hashes, wait=wait, lend=lend)
            self._transfers.tell_scheduler(session, AttachResponse(inquiry=inquiry))
        else:
            self._answer(key, 0)
        return key

    def _answer(self, key: bytes, blocks: int) -> None:
        with self._changed:
            if key in self._answers:
                self._answers[key] = blocks
                self._changed.notify_all()

    def _take_prefix(self, hashes: Sequence[bytes]) -> Transfer | None:
        key = self._inquire(hashes, wait=False, lend=True)
        with self._changed:
            self._changed.wait_for(
                lambda: key in self._offers or self._answers[key] is not None, OFFER_SECONDS
            )
            del self._answers[key]
            return self._offers.pop(key, None)

    def _take(self, key: bytes) -> Transfer | None:
        with self._changed:
            patience = 0 if key in self._ended else OFFER_SECONDS
            return self._changed.wait_for(lambda: self._offers.pop(key, None), patience)

    def _withdraw(self, key: bytes) -> None:
        with self._changed:
            if self._offers.pop(key, None) is not None:
                self._ended.append(key)
                self._changed.notify_all()

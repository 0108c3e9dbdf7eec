"""Finds a request's blocks and brings them in: from a lease, a peer's cache or the disk."""

import functools
import logging
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import grpc

from headway.common.network import rpc
from headway.v1.fingerprint_pb2 import Fingerprint
from headway.v1.transfer_pb2 import CopyRequest, LocateRequest
from headway.v1.transfer_pb2_grpc import TransferStub
from headway.v1.worker_pb2 import AttachResponse, Find, Found, Pull
from headway.worker.kv.disk import Disk
from headway.worker.kv.lending import OFFER_SECONDS, WAIT_SECONDS
from headway.worker.kv.transfers import Chunk, Kind, Transfer, Transfers

log = logging.getLogger(__name__)

MAX_PULLS = 4  # At once from peers, and as many from the disk. The others queue.
MAX_FINDS = 256  # At once. The others find nothing.
PULL_SECONDS = 120.0  # For a lease.
OVERTAKEN_SECONDS = 0.1  # A question can reach a peer before the request that it is about.


class Fetching:
    def __init__(
        self,
        transfers: Transfers,
        disk: Disk | None,
        fingerprint: Fingerprint,
        network: rpc.Network,
    ) -> None:
        self._transfers = transfers
        self._disk = disk
        self._fingerprint = fingerprint
        self._finding = ThreadPoolExecutor(MAX_FINDS)
        self._finds = threading.Semaphore(MAX_FINDS)
        self._from_peers = ThreadPoolExecutor(MAX_PULLS)
        self._from_disk = ThreadPoolExecutor(MAX_PULLS)  # A disk that hangs holds up no hand-off.
        self._network = network

    def on_find(self, session: int, find: Find) -> None:
        found = Found(session=session, id=find.id)
        if self._finds.acquire(blocking=False):
            self._finding.submit(self._find, find, found)
        else:
            self._transfers.tell_scheduler(session, AttachResponse(found=found))

    def on_pull(self, session: int, pull: Pull) -> None:
        if (transfer := self._transfers.open(session, pull)) is None:
            return
        if pull.limit_seconds:
            timer = threading.Timer(pull.limit_seconds, self._give_up, [transfer, pull])
            self._transfers.when_closed(transfer, timer.cancel)
            timer.start()
        if self._disk is not None and not pull.lease.address:
            self._from_disk.submit(self._pull, transfer, pull, self._disk.read)
        else:
            self._from_peers.submit(self._pull, transfer, pull, self._copy)

    def _peer(self, address: str) -> TransferStub:
        return TransferStub(self._network.kept_channel(address))

    def _find(self, find: Find, found: Found) -> None:
        """The disk goes first, since it keeps no other rank busy."""
        try:
            if self._disk is not None and find.disk:
                found.blocks = self._disk.find(find.hashes, find.skipped_blocks)
            hinted = find.hint.tokens // self._fingerprint.block_size
            if hinted > found.blocks and (blocks := self._ask_peer(find)) > found.blocks:
                found.blocks = blocks
                found.address = find.hint.address
        except grpc.RpcError as error:
            log.warning("could not ask %s for a prefix: %s", find.hint.address, error.details())
            found.peer_failed = True
        finally:
            self._finds.release()
            self._transfers.tell_scheduler(found.session, AttachResponse(found=found))

    def _ask_peer(self, find: Find) -> int:
        """It waits for no more than the hint names, or two ranks could wait for each other."""
        hint, size = find.hint, self._fingerprint.block_size
        hashes = find.hashes[: hint.tokens // size] if hint.computing else find.hashes
        request = LocateRequest(hashes=hashes, wait=hint.computing, fingerprint=self._fingerprint)
        seconds = (WAIT_SECONDS if hint.computing else 0) + OFFER_SECONDS
        locate = functools.partial(self._peer(hint.address).Locate, request, timeout=seconds)
        began = time.monotonic()
        blocks = locate().blocks
        has_waited = time.monotonic() - began > OFFER_SECONDS
        if hint.computing and not has_waited and 2 * blocks * size < hint.tokens:
            time.sleep(OVERTAKEN_SECONDS)
            blocks = locate().blocks
        return blocks

    def _pull(
        self, transfer: Transfer, pull: Pull, source: Callable[[Transfer, Pull], Iterator[Chunk]]
    ) -> None:
        try:
            if self._transfers.is_open(transfer):
                self._transfers.fill(transfer, source(transfer, pull))
        except (grpc.RpcError, ValueError) as error:
            if self._transfers.is_open(transfer):
                _log_failure(pull, error.details() if isinstance(error, grpc.RpcError) else error)
        finally:
            self._transfers.close(transfer)

    def _copy(self, transfer: Transfer, pull: Pull) -> Iterator[Chunk]:
        request = CopyRequest(
            key=pull.lease.key,
            hashes=pull.hashes,
            skipped_blocks=pull.skipped_blocks,
            fingerprint=self._fingerprint,
        )
        call = self._peer(pull.lease.address).Copy(request, timeout=PULL_SECONDS)
        self._transfers.when_closed(transfer, call.cancel)
        for part in call:
            kind: Kind = "recurrent" if part.recurrent else "windowed" if part.windowed else "full"
            yield Chunk(kind, list(part.layers))
        if pull.hashes and not transfer.report.whole:
            raise ValueError("part of the prefix has been evicted")

    def _give_up(self, transfer: Transfer, pull: Pull) -> None:
        if self._transfers.is_open(transfer):
            _log_failure(pull, f"it took over {pull.limit_seconds:.1f} s")
            self._transfers.close(transfer)


def _log_failure(pull: Pull, cause: object) -> None:
    log.warning("a KV transfer from %s failed: %s", pull.lease.address or "the disk", cause)

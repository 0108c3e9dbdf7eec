"""Finds a request's blocks and brings them in: from a lease, a peer's cache or the disk."""

import functools
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import BinaryIO

import grpc

from headway.common.network import rpc
from headway.v1.fingerprint_pb2 import Fingerprint
from headway.v1.transfer_pb2 import FetchRequest, Find, FindRequest, Found, Invitation
from headway.v1.transfer_pb2_grpc import TransferStub
from headway.v1.worker_pb2 import AttachResponse
from headway.worker.kv.disk import Disk
from headway.worker.kv.lending import ANSWER_SECONDS, WAIT_SECONDS
from headway.worker.kv.transfers import CHUNK_BYTES, Transfer, TransferClosedError
from headway.worker.scheduler_link import SchedulerLink
from headway.worker.sockets import Sockets, hang_up

log = logging.getLogger(__name__)

MAX_FETCHES = 4  # At once from peers, and as many from the disk. The others queue.
MAX_FINDS = 256  # At once. The others find nothing.
CALL_SECONDS = 120.0  # For a fetch from another worker, once its turn has come.
OVERTAKEN_SECONDS = 0.1  # A question can reach a peer before the request that it is about.
BLOCKED_SECONDS = 60.0  # After a socket could not be made, fetches go by gRPC for this long.


class Fetching:
    def __init__(
        self,
        scheduler: SchedulerLink,
        disk: Disk | None,
        fingerprint: Fingerprint,
        network: rpc.Network,
        sockets: Sockets | None,
    ) -> None:
        self._scheduler = scheduler
        self._disk = disk
        self._fingerprint = fingerprint
        self._finding = ThreadPoolExecutor(MAX_FINDS)
        self._finds = threading.Semaphore(MAX_FINDS)
        self._from_peers = ThreadPoolExecutor(MAX_FETCHES)
        self._from_disk = ThreadPoolExecutor(MAX_FETCHES)  # A disk that hangs holds up no hand-off.
        self._network = network
        self._sockets = sockets
        self._blocked: dict[str, float] = {}  # Until when, by address.

    def find(self, session: int, find: Find) -> None:
        if self._finds.acquire(blocking=False):
            self._finding.submit(self._find, session, find)
        else:
            self._scheduler.tell(session, AttachResponse(found=Found(id=find.id)))

    def fetch(self, transfer: Transfer) -> None:
        fetch = transfer.order.fetch
        if fetch.HasField("limit_seconds"):
            cause = f"it took over {fetch.limit_seconds:.1f} s"
            timer = threading.Timer(fetch.limit_seconds, _fail, [transfer, cause])
            transfer.when_closed(timer.cancel)
            timer.start()
        if fetch.source.disk and self._disk is not None:
            self._from_disk.submit(_fill, transfer, self._disk.read)
        else:
            self._from_peers.submit(_fill, transfer, self._receive)

    def _peer(self, address: str) -> TransferStub:
        return TransferStub(self._network.kept_channel(address))

    def _find(self, session: int, find: Find) -> None:
        """The disk goes first, since it keeps no other rank busy."""
        found = Found(id=find.id)
        try:
            if self._disk is not None and find.disk:
                found.blocks = self._disk.find(find.hashes, find.skipped_blocks)
                found.source.disk = True
            hinted = find.hint.tokens // self._fingerprint.block_size
            if hinted > found.blocks and (blocks := self._ask_peer(find)) > found.blocks:
                found.blocks = blocks
                found.source.peer = find.hint.address
        except grpc.RpcError as error:
            log.warning("could not ask %s for a prefix: %s", find.hint.address, error.details())
            found.peer_failed = True
        finally:
            self._finds.release()
            self._scheduler.tell(session, AttachResponse(found=found))

    def _ask_peer(self, find: Find) -> int:
        """It waits for no more than the hint names, or two ranks could wait for each other."""
        hint, size = find.hint, self._fingerprint.block_size
        hashes = find.hashes[: hint.tokens // size] if hint.computing else find.hashes
        request = FindRequest(hashes=hashes, wait=hint.computing, fingerprint=self._fingerprint)
        seconds = (WAIT_SECONDS if hint.computing else 0) + ANSWER_SECONDS
        ask = functools.partial(self._peer(hint.address).Find, request, timeout=seconds)
        began = time.monotonic()
        blocks = ask().blocks
        has_waited = time.monotonic() - began > ANSWER_SECONDS
        if hint.computing and not has_waited and 2 * blocks * size < hint.tokens:
            time.sleep(OVERTAKEN_SECONDS)
            blocks = ask().blocks
        return blocks

    def _receive(self, transfer: Transfer) -> None:
        """A socket costs two round trips, which one chunk would not make up for."""
        order, address = transfer.order, _address(transfer)
        is_open = self._sockets is not None and self._blocked.get(address, 0) < time.monotonic()
        request = FetchRequest(
            fingerprint=self._fingerprint,
            hashes=order.hashes,
            fetch=order.fetch,
            takes_socket=is_open and transfer.size > CHUNK_BYTES,
        )
        call = self._peer(address).Fetch(request, timeout=CALL_SECONDS)
        transfer.when_closed(call.cancel)
        with ExitStack() as stack:
            stream = None
            for chunk in call:
                if chunk.HasField("invitation"):
                    stream = self._follow(chunk.invitation, transfer, stack)
                elif stream is not None and chunk.blocks:
                    _read_blocks(stream, transfer, chunk.pool, chunk.blocks)
                else:
                    transfer.write(chunk.pool, [*chunk.layers])

    def _follow(
        self, invitation: Invitation, transfer: Transfer, stack: ExitStack
    ) -> BinaryIO | None:
        assert self._sockets is not None
        address = _address(transfer)
        try:
            connection = stack.enter_context(self._sockets.dial(address, invitation))
        except OSError as error:
            log.warning(
                "KV blocks from %s go by grpc, which is slower: "
                "its port %d (--exchange-port) cannot be reached: %s",
                *(address, invitation.port, error.strerror or error),
            )
            now = time.monotonic()
            blocked = {one: until for one, until in [*self._blocked.items()] if until > now}
            self._blocked = blocked | {address: now + BLOCKED_SECONDS}
            return None
        transfer.when_closed(lambda: hang_up(connection))
        return stack.enter_context(connection.makefile("rb"))


def _read_blocks(stream: BinaryIO, transfer: Transfer, pool: str, blocks: int) -> None:
    if blocks > len(transfer.blocks.get(pool, ())):
        raise ValueError("other blocks came than were asked for")
    for chunk in transfer.chunks(pool, blocks):
        sizes = [len(chunk) * size for size in transfer.pools[pool].layer_bytes]
        layers = [*map(stream.read, sizes)]
        if [*map(len, layers)] != sizes:
            raise ConnectionError("its socket closed early")
        transfer.write(pool, layers)


def _fill(transfer: Transfer, source: Callable[[Transfer], None]) -> None:
    try:
        if transfer.is_open:
            source(transfer)
        if not transfer.report.whole:
            _fail(transfer, "part of the prefix has been evicted")
    except grpc.RpcError as error:
        _fail(transfer, error.details())
    except (TransferClosedError, ValueError, OSError) as error:
        _fail(transfer, error)
    finally:
        transfer.close()


def _fail(transfer: Transfer, cause: object) -> None:
    if transfer.is_open:  # Otherwise it has ended for another cause.
        log.warning("a KV transfer from %s failed: %s", _address(transfer) or "the disk", cause)
        transfer.close()


def _address(transfer: Transfer) -> str:
    source = transfer.order.fetch.source
    return source.lease.address or source.peer

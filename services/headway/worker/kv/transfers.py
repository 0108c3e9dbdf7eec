"""The copies of KV blocks that are under way. They run on other threads than the forward pass."""

import threading
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

from prometheus_client import Histogram

from headway.v1.worker_pb2 import AttachResponse, Offer, Pull, TransferEnded
from headway.worker.scheduler_link import SchedulerLink


class Blocks(Protocol):
    """The blocks of one of a rank's KV pools, as bytes."""

    layers: int
    block_bytes: int  # In all layers together.

    @property
    def layer_bytes(self) -> Sequence[int]: ...

    def read(self, layer: int, blocks: Sequence[int]) -> bytes: ...

    def write(self, layer: int, blocks: Sequence[int], data: bytes) -> None: ...


class StateBlocks(Blocks, Protocol):
    def blocks_of(self, slot: int) -> Sequence[int]: ...


class Pools(Protocol):
    @property
    def full(self) -> Blocks: ...

    @property
    def windowed(self) -> Blocks: ...

    @property
    def recurrent(self) -> StateBlocks: ...


Kind = Literal["full", "windowed", "recurrent"]  # Of a pool.


class Chunk(NamedTuple):
    """Some consecutive blocks of one pool."""

    kind: Kind
    layers: list[bytes]


class TransferClosedError(Exception):
    """Its blocks may be another request's by now."""


@dataclass(eq=False)
class Transfer:
    report: TransferEnded
    blocks: dict[Kind, list[int]]  # A pull takes each off its list once it has arrived.
    started: float = field(default_factory=time.monotonic)
    on_close: list[Callable[[], object]] = field(default_factory=list)


class Transfers:
    """Blocks are touched only under the lock, and only for a transfer that is still open. So once
    one has been closed, which takes at most a chunk's time, its blocks are safe to use again."""

    def __init__(self, scheduler: SchedulerLink, seconds: Histogram) -> None:
        self._scheduler = scheduler
        self._seconds = seconds
        self._lock = threading.Lock()
        self.session = 0
        self._open: dict[int, Transfer] = {}
        scheduler.watchers.append(self._begin_session)

    def attach(self, kv: Pools) -> None:
        self._kv = kv
        self.pools: dict[Kind, Blocks] = {
            "full": kv.full,
            "windowed": kv.windowed,
            "recurrent": kv.recurrent,
        }

    def open(self, session: int, order: Offer | Pull) -> Transfer | None:
        """None if the session has ended."""
        has_state = order.HasField("state_slot")
        blocks: dict[Kind, list[int]] = {
            "full": [*order.block_ids],
            "windowed": [*order.window_block_ids],
            "recurrent": [*self._kv.recurrent.blocks_of(order.state_slot)] if has_state else [],
        }
        with self._lock:
            if not session or session != self.session:
                return None
            self._open[order.id] = Transfer(TransferEnded(session=session, id=order.id), blocks)
            return self._open[order.id]

    def abort(self, session: int, id: int) -> None:
        transfer = self._open.get(id)
        if transfer is not None and transfer.report.session == session:
            self.close(transfer)

    def is_open(self, transfer: Transfer) -> bool:
        return self._open.get(transfer.report.id) is transfer

    def when_closed(self, transfer: Transfer, callback: Callable[[], object]) -> None:
        with self._lock:
            if self.is_open(transfer):
                transfer.on_close.append(callback)
                return
        callback()

    def read(self, transfer: Transfer, kind: Kind, blocks: Sequence[int]) -> Chunk:
        pool = self.pools[kind]
        with self._lock:
            if not self.is_open(transfer):
                raise TransferClosedError
            return Chunk(kind, [pool.read(layer, blocks) for layer in range(pool.layers)])

    def fill(self, transfer: Transfer, chunks: Iterable[Chunk]) -> None:
        """Writes a pull's blocks in order, whatever their source. Raises ValueError for others."""
        for kind, layers in chunks:
            pool, missing = self.pools[kind], transfer.blocks[kind]
            size = sum(map(len, layers))
            count = size // pool.block_bytes if missing else 0
            if len(layers) != pool.layers or not 0 < count <= len(missing):
                raise ValueError("other blocks came than were asked for")
            with self._lock:
                if not self.is_open(transfer):
                    return
                for layer, data in enumerate(layers):
                    pool.write(layer, missing[:count], data)
                del missing[:count]
                transfer.report.received_bytes += size
                transfer.report.blocks += count if kind == "full" else 0
                transfer.report.whole = not any(transfer.blocks.values())

    def close(self, transfer: Transfer) -> None:
        with self._lock:
            if not self.is_open(transfer):
                return
            del self._open[transfer.report.id]
        transfer.report.seconds = time.monotonic() - transfer.started
        if transfer.report.whole:
            self._seconds.observe(transfer.report.seconds)
        for callback in transfer.on_close:
            callback()
        self.tell_scheduler(transfer.report.session, AttachResponse(transfer_ended=transfer.report))

    def tell_scheduler(self, session: int, message: AttachResponse) -> None:
        self._scheduler.tell(session, message)

    def _begin_session(self, session: int) -> None:
        with self._lock:
            self.session = session
            dropped = [*self._open.values()]
            self._open.clear()
        for transfer in dropped:
            for callback in transfer.on_close:
                callback()

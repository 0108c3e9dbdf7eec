"""One copy of KV blocks that is under way. It runs on another thread than the forward pass."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, TypeAlias

from headway.v1.transfer_pb2 import StartTransfer, TransferEnded

if TYPE_CHECKING:
    from headway.engine.emulated import EmptyCache
    from headway.engine.kv_cache import KvCache

Cache: TypeAlias = "KvCache | EmptyCache"

CHUNK_BYTES = 1 << 20


class TransferClosedError(Exception):
    """Its blocks may be another request's by now."""


class Transfer:
    """Blocks are touched only under the lock, and only while the transfer is open. So once it has
    been closed, which takes at most a chunk's time, its blocks are safe to use again."""

    def __init__(self, order: StartTransfer, kv: Cache, lock: threading.Lock) -> None:
        self.order = order
        self.pools = {"full": kv.full, "windowed": kv.windowed, "recurrent": kv.recurrent}
        run = order.blocks
        state = kv.recurrent.blocks_of(run.state_slot) if run.HasField("state_slot") else ()
        # A fetch takes each off its list once it has arrived.
        self.blocks = {"full": [*run.ids], "windowed": [*run.window_ids], "recurrent": [*state]}
        self.is_open = True
        self.report = TransferEnded(id=order.id)
        self._lock = lock
        self._started = time.monotonic()
        self._closed = Future[None]()

    def chunks(self, pool: str, blocks: int) -> Iterator[range]:
        """How so many of a pool's blocks go from one worker to another."""
        count = max(1, CHUNK_BYTES // max(1, self.pools[pool].block_bytes))
        return (range(blocks)[start : start + count] for start in range(0, blocks, count))

    @property
    def size(self) -> int:
        """The bytes of the blocks that it has yet to copy."""
        return sum(len(ids) * self.pools[pool].block_bytes for pool, ids in self.blocks.items())

    def read(self, pool: str, blocks: Sequence[int]) -> list[bytes]:
        """Gives those blocks of each layer."""
        cache = self.pools[pool]
        with self._lock:
            if not self.is_open:
                raise TransferClosedError
            return [cache.read(layer, blocks) for layer in range(cache.layers)]

    def write(self, pool: str, layers: Sequence[bytes]) -> None:
        """Fills a pool's next blocks, whatever their source. Raises ValueError for others."""
        size, missing = sum(map(len, layers)), self.blocks.get(pool, [])
        count = size // self.pools[pool].block_bytes if missing else 0
        if not 0 < count <= len(missing) or len(layers) != self.pools[pool].layers:
            raise ValueError("other blocks came than were asked for")
        with self._lock:
            if not self.is_open:
                raise TransferClosedError
            for layer, data in enumerate(layers):
                self.pools[pool].write(layer, missing[:count], data)
            del missing[:count]
            self.report.received_bytes += size
            if not any(self.blocks.values()):
                self.report.whole = True
            elif pool == "full":
                self.report.leading_blocks += count

    def when_closed(self, callback: Callable[[], object]) -> None:
        self._closed.add_done_callback(lambda _: callback())

    def close(self) -> None:
        with self._lock:
            if not self.is_open:
                return
            self.is_open = False
        self.report.seconds = time.monotonic() - self._started
        self._closed.set_result(None)

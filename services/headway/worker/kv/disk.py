"""Keeps prefixes in the store on disk, and finds and reads them there."""

import hashlib
import itertools
import logging
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from typing import NamedTuple

from headway.common.model.fingerprint import kv_digest
from headway.v1.worker_pb2 import AttachResponse, WorkerInfo
from headway.worker.kv.store import Entry, Store, StoreError
from headway.worker.kv.transfers import Transfer, TransferClosedError
from headway.worker.scheduler_link import SchedulerLink

log = logging.getLogger(__name__)

FIND_SECONDS = 0.5
FIND_THREADS = 2
MAX_SAVES = 2  # One that is open, and one that was aborted while the disk kept it waiting.
QUIET_SECONDS = 60.0  # A fault is logged once in so long.


class _Place(NamedTuple):
    key: bytes
    pool: str
    block: int


class Disk:
    """A block is stored under its hash. The window and the state after a prefix are its *tail*,
    which is stored in parts, under the hash of the prefix's last block.

    What comes later in a prefix counts as used earlier, and so is evicted first. Part 0 of a tail
    comes last of all, so it stands for the whole.
    """

    def __init__(self, store: Store, scheduler: SchedulerLink, info: WorkerInfo) -> None:
        self._store = store
        self._scheduler = scheduler
        self._owner = kv_digest(info.fingerprint)
        self._has_tails = info.capacity.window > 1 or info.capacity.state_slots > 0
        self._finding = ThreadPoolExecutor(FIND_THREADS)
        self._late: set[Future[int]] = set()  # Searches that have outlasted FIND_SECONDS.
        self._writing = ThreadPoolExecutor(1)
        self._saves = threading.Semaphore(MAX_SAVES)
        self._logged: dict[str, float] = {}  # When each fault last was.
        self._writing.submit(self._trim)

    def find(self, hashes: Sequence[bytes], skipped: int) -> int:
        """The most leading blocks from whose end a request could go on."""
        if self._late:
            return 0
        search = self._finding.submit(self._search, hashes, skipped)
        try:
            return search.result(FIND_SECONDS)
        except TimeoutError:
            self._late.add(search)
            search.add_done_callback(self._late.discard)
            self._report(f"a search took over {FIND_SECONDS:g} s")
            return 0

    def read(self, transfer: Transfer) -> None:
        """Fills its blocks, up to the first that is missing."""
        blocks, tail = self._places(transfer)
        places = blocks + tail
        try:
            with closing(self._store.read([place.key for place in places])) as values:
                for place, value in zip(places, values, strict=False):
                    ends = [0, *itertools.accumulate(transfer.pools[place.pool].layer_bytes)]
                    transfer.write(place.pool, [value[a:b] for a, b in itertools.pairwise(ends)])
        except StoreError as error:
            self._report(str(error))
            transfer.close()

    def save(self, transfer: Transfer) -> None:
        if self._saves.acquire(blocking=False):
            self._writing.submit(self._save, transfer)
        else:
            transfer.close()

    def _report(self, cause: str) -> None:
        now = time.monotonic()
        if cause not in self._logged or now - self._logged[cause] >= QUIET_SECONDS:
            self._logged[cause] = now
            log.warning("the store of prefixes at %s: %s", self._store.path, cause)
        self._scheduler.tell(self._scheduler.session, AttachResponse(store_failed=True))

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except StoreError as error:
            self._report(str(error))

    def _trim(self) -> None:
        with self._reporting():
            while self._store.trim():
                pass

    def _search(self, hashes: Sequence[bytes], skipped: int) -> int:
        with self._reporting():
            keys = [self._key(digest) for digest in hashes[skipped:]]
            present = self._store.present(keys)
            end = skipped + len([*itertools.takewhile(present.__contains__, keys)])
            if not self._has_tails:
                return end if end > skipped else 0
            tails = {self._key(hashes[index], 0): index + 1 for index in range(end)}
            return max((tails[key] for key in self._store.present([*tails])), default=0)
        return 0

    def _save(self, transfer: Transfer) -> None:
        try:
            with self._reporting(), suppress(TransferClosedError):
                blocks, tail = self._places(transfer)
                self._write(transfer, blocks + tail[::-1])
        finally:
            self._saves.release()
            transfer.close()

    def _write(self, transfer: Transfer, places: list[_Place]) -> None:
        now = time.time_ns()
        used = {place.key: now - index for index, place in enumerate(places)}
        present = self._store.present([*used])
        self._store.touch([(key, used[key]) for key in present])
        entries: list[Entry] = []
        missing = [place for place in places if place.key not in present]
        for place in missing:
            layers = transfer.read(place.pool, [place.block])
            entries.append(Entry(place.key, b"".join(layers), used[place.key]))
            is_full = sum(len(entry.value) for entry in entries) >= self._store.batch_bytes
            if is_full or place is missing[-1]:
                if not self._store.write(entries):
                    return
                entries = []

    def _places(self, transfer: Transfer) -> tuple[list[_Place], list[_Place]]:
        """Its blocks, which have the last of its hashes, and its tail."""
        hashes, full = transfer.order.hashes, transfer.blocks["full"]
        pairs = zip(hashes[len(hashes) - len(full) :], full, strict=True)
        places = [_Place(self._key(digest), "full", block) for digest, block in pairs]
        pools = "windowed", "recurrent"
        parts = [(pool, block) for pool in pools for block in transfer.blocks[pool]]
        tail = [_Place(self._key(hashes[-1], index), *part) for index, part in enumerate(parts)]
        return places, tail

    def _key(self, digest: bytes, part: int | None = None) -> bytes:
        suffix = b"" if part is None else part.to_bytes(4, "little")
        return hashlib.sha256(self._owner + digest + suffix).digest()

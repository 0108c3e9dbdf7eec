"""What each router has yet to hear of the prefix cache."""

from weakref import WeakKeyDictionary

from headway.common.steps.block_hash import short_name
from headway.scheduler.policy.cache.blocks import BlockPool
from headway.v1.scheduler_pb2 import CacheChanges


class CacheFeed:
    """A reader that is new, or more than a pool behind, gets the whole cache."""

    def __init__(self, pool: BlockPool) -> None:
        self._pool = pool
        self._unsent = WeakKeyDictionary[object, dict[bytes, bool]]()  # By reader, while it lives.

    def take(self, reader: object) -> CacheChanges | None:
        if self._pool.changes:
            self._hand_out()
        changes = self._unsent.get(reader)
        self._unsent[reader] = {}
        if changes is None:
            return CacheChanges(cleared=True, stored=map(short_name, self._pool.published))
        if not changes:
            return None
        return CacheChanges(
            stored=[short_name(digest) for digest, there in changes.items() if there],
            evicted=[short_name(digest) for digest, there in changes.items() if not there],
        )

    def _hand_out(self) -> None:
        for reader, unsent in list(self._unsent.items()):
            unsent |= self._pool.changes
            if len(unsent) > self._pool.size:
                del self._unsent[reader]
        self._pool.changes.clear()

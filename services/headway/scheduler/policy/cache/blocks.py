"""The books of one rank's KV blocks, and the prefix cache over them."""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence


class BlockPool:
    """A block is in use (it has holders), cached (it has none, but its hash is published) or free.

    Cached blocks give way, least recently used first, only when no block is free.
    """

    def __init__(self, size: int, *, watched: bool = True) -> None:
        """Only a pool that is `watched` notes its `changes`."""
        self.size = size
        self._watched = watched
        self._holders: dict[int, int] = {}
        self._free = list(range(size - 1, -1, -1))  # A stack, so that few pages are ever touched.
        self._cached: OrderedDict[int, None] = OrderedDict()
        self.published: dict[bytes, int] = {}  # Blocks, by their hashes.
        self._hash_of: dict[int, bytes] = {}
        self.changes: dict[bytes, bool] = {}  # Whether a hash came or went. The reader clears it.

    @property
    def in_use(self) -> int:
        return len(self._holders)

    @property
    def available(self) -> int:
        return self.size - len(self._holders)

    def lookup(self, hashes: Iterable[bytes]) -> list[int]:
        """The blocks of the longest published prefix."""
        blocks = []
        for digest in hashes:
            if (block := self.published.get(digest)) is None:
                break
            blocks.append(block)
        return blocks

    def take(self, shared: Sequence[int], fresh: int) -> list[int]:
        """Holds `shared` and `fresh` more blocks. See `would_fit`."""
        for block in shared:
            self._cached.pop(block, None)
            self._holders[block] = self._holders.get(block, 0) + 1
        return [*shared, *(self.take_one() for _ in range(fresh))]

    def would_fit(self, shared: Iterable[int], fresh: int, released: Iterable[int]) -> bool:
        """Whether `take` would have room after one hold on each of `released` had ended."""
        holds = Counter(released)
        freed = {block for block, count in holds.items() if count == self._holders[block]}
        unheld = sum(block in self._cached or block in freed for block in shared)
        return fresh + unheld <= self.available + len(freed)

    def take_one(self) -> int:
        if self._free:
            block = self._free.pop()
        else:
            block, _ = self._cached.popitem(last=False)
            digest = self._hash_of.pop(block)
            del self.published[digest]
            if self._watched:
                self.changes[digest] = False
        self._holders[block] = 1
        return block

    def release(self, blocks: list[int], *, evict_first: bool = False) -> None:
        # Last first: the end of a prefix is of no use without its start, so it is evicted earlier.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            del self._holders[block]
            if block in self._hash_of:
                self._cached[block] = None
                self._cached.move_to_end(block, last=not evict_first)
            else:
                self._free.append(block)

    def evict_first(self, digest: bytes) -> None:
        """If the block with this hash is cached, it is the next to give way."""
        block = self.published.get(digest)
        if block is not None and block in self._cached:
            self._cached.move_to_end(block, last=False)

    def publish(self, block: int, digest: bytes) -> None:
        """Offers a full block to later requests. Of two equal blocks, the first stays."""
        if digest not in self.published and block not in self._hash_of:
            self.published[digest] = block
            self._hash_of[block] = digest
            if self._watched:
                self.changes[digest] = True

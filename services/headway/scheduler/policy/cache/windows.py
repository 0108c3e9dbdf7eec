"""The blocks of the layers that see only a window of recent positions."""

from collections.abc import Iterable

from headway.scheduler.policy.cache.blocks import BlockPool
from headway.scheduler.policy.request import Request


class Windows:
    """They have a pool of their own. A request holds the blocks from where the window of its next
    token begins, and gets more only for the step that fills them.

    Positions are counted in tokens, and a block's index is its position // block_size.
    """

    def __init__(self, window: int, blocks: int, block_size: int) -> None:
        self.pool = BlockPool(blocks, watched=False)
        self._window = window
        self._block_size = block_size
        self._most_seen = -(-(window - 1) // block_size) + 1  # Blocks, by one token.

    def first_seen(self, position: int) -> int:
        """The index of the first block that the token at this position sees."""
        return max(0, position - self._window + 1) // self._block_size

    def longest_hit(self, hashes: list[bytes], cached: int) -> int:
        """The most blocks, up to `cached`, after which the next token finds its window here."""
        end = cached
        for index in reversed(range(cached)):
            if index < self.first_seen(end * self._block_size):
                break
            if hashes[index] not in self.pool.published:
                end = index
        return end

    def needed(self, request: Request, hit: int, fetch_end: int) -> tuple[int, list[int], int]:
        """To admit a request that has `hit` cached blocks, or that fetches up to `fetch_end`:
        the index of its first block, the cached blocks from there on, and how many more."""
        length = len(request.tokens)
        first = self.first_seen(fetch_end or hit * self._block_size)
        cached = [] if fetch_end else self.pool.lookup(request.hashes[first:hit])
        count = min(-(-length // self._block_size) - first, self._most_seen)
        return first, cached, count - len(cached)

    def room(self, request: Request) -> int:
        """How many more tokens its blocks can take."""
        end = request.passed_blocks + len(request.window_blocks)
        return end * self._block_size - request.computed

    def extend(self, request: Request, tokens: int) -> list[int]:
        """Gives it blocks for so many more tokens, while there are any. Returns the new ones."""
        wanted = -(-(tokens - self.room(request)) // self._block_size)
        blocks = [self.pool.take_one() for _ in range(min(wanted, self.pool.available))]
        request.window_blocks += blocks
        return blocks

    def publish(self, request: Request, filled: Iterable[int]) -> None:
        for index in filled:
            if index >= request.passed_blocks:  # A fetch leaves the earlier ones out.
                block = request.window_blocks[index - request.passed_blocks]
                self.pool.publish(block, request.hashes[index])

    def slide(self, request: Request) -> None:
        """Frees the blocks that no later token of the request will see."""
        passed = self.first_seen(request.computed) - request.passed_blocks
        for index, block in enumerate(request.window_blocks[:passed], request.passed_blocks):
            self.pool.release([block], evict_first=not self._is_worth_keeping(request, index))
        del request.window_blocks[:passed]
        request.passed_blocks += passed

    def _is_worth_keeping(self, request: Request, index: int) -> bool:
        """Later prompts are likely to part from this one where it ends, or where others do.
        Keeping every block would let one long prompt evict all others' windows."""
        ends = *request.forks, request.prompt_length // self._block_size
        return any(self.first_seen((end - 1) * self._block_size) <= index < end for end in ends)

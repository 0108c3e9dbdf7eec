"""Decides which prefixes are written to the store on disk, and when."""

from collections import deque

from headway.common.steps.block_hash import MIN_SHARED_TOKENS
from headway.scheduler.policy.cache.block_manager import BlockManager
from headway.scheduler.policy.cache.states import LOOSE_END
from headway.scheduler.policy.prefixes.transfers import Transfers
from headway.scheduler.policy.request import Request

MAX_UNSAVED = 256  # Prefixes that wait for the disk. The oldest give way.


class Saves:
    """One prefix is saved at a time. The others hold nothing while they wait, and whatever has been
    evicted of them by their turn is not saved."""

    def __init__(self, blocks: BlockManager, transfers: Transfers, *, enabled: bool) -> None:
        self._blocks = blocks
        self._transfers = transfers
        self._enabled = enabled
        # A request's own list of hashes, and how many of them.
        self._unsaved = deque[tuple[list[bytes], int]](maxlen=MAX_UNSAVED)
        self._latest = 0  # The id of its transfer.

    def add_prompt(self, request: Request) -> None:
        """A window or a state is saved where later prompts are likely to part from this one."""
        size, length = self._blocks.block_size, request.computed
        if self._blocks.keeps_every_position:
            self._add(request, length // size)
            return
        for blocks in sorted({*request.forks, (length - LOOSE_END) // size}):
            self._add(request, blocks)

    def add_output(self, request: Request) -> None:
        size = self._blocks.block_size
        if request.computed // size > request.prompt_length // size:
            self._add(request, request.computed // size)

    def start_next(self) -> None:
        while self._unsaved and self._latest not in self._transfers.pinned:
            if not self._blocks.can_hold:
                return
            hashes, blocks = self._unsaved.popleft()
            if hit := self._blocks.longest_hit(hashes[:blocks]):
                self._latest = self._transfers.save(hashes[:hit])

    def _add(self, request: Request, blocks: int) -> None:
        if self._enabled and blocks * self._blocks.block_size >= MIN_SHARED_TOKENS:
            self._unsaved.append((request.hashes, blocks))

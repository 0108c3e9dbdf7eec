"""Cached prefixes that are being read: by a peer, or for the store on disk."""

import itertools
from collections import deque
from typing import NamedTuple

from headway.common.steps.block_hash import MIN_SHARED_TOKENS
from headway.scheduler.policy.cache.block_manager import BlockManager
from headway.scheduler.policy.cache.states import LOOSE_END
from headway.scheduler.policy.prefixes.transfers import Transfers
from headway.scheduler.policy.request import Request
from headway.v1.worker_pb2 import Inquiry

FIRST_ID = 1 << 62  # Above every request's.
MAX_UNSAVED = 256  # Prefixes that wait for the disk. The oldest give way.


class _Prefix(NamedTuple):
    hashes: list[bytes]  # A request's own list.
    blocks: int


class Holds:
    """A hold keeps blocks from being evicted, but gives way to any request that needs them.

    One prefix is saved at a time. The others hold nothing while they wait, and whatever has been
    evicted of them by their turn is not saved.
    """

    def __init__(self, blocks: BlockManager, transfers: Transfers, *, saving: bool) -> None:
        self._blocks = blocks
        self._transfers = transfers
        self._saving = saving
        self._ids = itertools.count(FIRST_ID)
        self._open: dict[int, Request] = {}  # Those that have not been aborted.
        self._unsaved = deque[_Prefix](maxlen=MAX_UNSAVED)
        self._save_id = 0  # Of the latest save.

    def lend(self, inquiry: Inquiry) -> bool:
        """Offers the prefix, or its start if the peer can go on from there."""
        hashes = [*inquiry.hashes]
        hit = self._blocks.longest_hit(hashes)
        useful = hit > 0 if self._blocks.keeps_every_position else hit == len(hashes) > 0
        if not useful or not self._blocks.can_hold:
            return False
        self._transfers.lend(self._hold(hashes[:hit]), inquiry.key)
        return True

    def save_prompt(self, request: Request) -> None:
        """A window or a state is saved where later prompts are likely to part from this one."""
        size, length = self._blocks.block_size, request.computed
        if self._blocks.keeps_every_position:
            self._wish(request, length // size)
            return
        for blocks in sorted({*request.forks, (length - LOOSE_END) // size}):
            self._wish(request, blocks)

    def save_output(self, request: Request) -> None:
        size = self._blocks.block_size
        if request.computed // size > request.prompt_length // size:
            self._wish(request, request.computed // size)

    def save_next(self) -> None:
        while self._unsaved and self._save_id not in self._transfers.pinned:
            if not self._blocks.can_hold:
                return
            prefix = self._unsaved.popleft()
            if hit := self._blocks.longest_hit(prefix.hashes[: prefix.blocks]):
                holder = self._hold(prefix.hashes[:hit])
                self._save_id = holder.id
                self._transfers.save(holder)

    def ended(self, id: int) -> bool:
        """Returns whether this was a hold, and one that nobody was waiting to see the end of."""
        return self._open.pop(id, None) is not None

    def give_way_to(self, request: Request) -> bool:
        """Returns whether that makes room for it."""
        if not self._open or not self._blocks.would_admit(request, [*self._open.values()]):
            return False
        self.give_way()
        return True

    def give_way(self) -> None:
        for id in self._open:
            self._transfers.abort(id)
        self._open.clear()

    def _hold(self, hashes: list[bytes]) -> Request:
        holder = self._blocks.hold(next(self._ids), hashes)
        self._open[holder.id] = holder
        return holder

    def _wish(self, request: Request, blocks: int) -> None:
        if self._saving and blocks * self._blocks.block_size >= MIN_SHARED_TOKENS:
            self._unsaved.append(_Prefix(request.hashes, blocks))

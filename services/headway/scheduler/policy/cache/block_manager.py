"""Gives requests their KV blocks, from the prefix cache where it can, and takes them back."""

import math
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from headway.common.steps.block_hash import MIN_SHARED_TOKENS, extend_hashes
from headway.scheduler.policy.cache.blocks import BlockPool
from headway.scheduler.policy.cache.states import States
from headway.scheduler.policy.cache.windows import Windows
from headway.scheduler.policy.request import Holder, Request
from headway.v1.batch_pb2 import Batch, Capacity


class _Claim(NamedTuple):
    """What a waiting request needs of each pool: these cached blocks, and so many more."""

    cached: list[int]
    fresh: int
    common: int  # Blocks that `pool` has of its prefix, even if the other pools have not.
    fetch_end: int  # The position up to which a fetch brings the others; 0 if there is no fetch.
    passed: int = 0
    window_cached: Sequence[int] = ()
    window_fresh: int = 0


class BlockManager:
    """`pool` is for the layers that keep every position. A model may also have layers that keep
    `windows`, or recurrent `states`."""

    def __init__(self, capacity: Capacity, block_size: int, *, caching: bool) -> None:
        self.pool = BlockPool(capacity.kv_blocks)
        window, slots = capacity.window, capacity.state_slots
        self.windows = Windows(window, capacity.window_blocks, block_size) if window else None
        self.states = States(slots, block_size, caching=caching) if slots else None
        self.block_size = block_size
        self._caching = caching

    @property
    def keeps_every_position(self) -> bool:
        """Whether a request's blocks let it go on from any position that they reach."""
        return self.windows is None and self.states is None

    @property
    def can_hold(self) -> bool:
        return self.states is None or self.states.would_admit([])

    def reusable_hashes(self, request: Request) -> list[bytes]:
        """Of the leading blocks that it need not compute itself."""
        if not self._caching:
            return []
        extend_hashes(request.hashes, request.tokens, self.block_size, request.salt)
        return request.hashes[: request.skippable // self.block_size]

    def longest_hit(self, hashes: list[bytes]) -> int:
        """The most leading blocks after which every pool has what the next token needs."""
        return self._resumable(hashes, len(self.pool.lookup(hashes)))

    def tokens_to_compute(self, request: Request) -> int:
        """If it were admitted now."""
        claim = self._claim(request)
        return len(request.tokens) - (claim.fetch_end or len(claim.cached) * self.block_size)

    def is_overtaken(self, request: Request) -> bool:
        """Whether another has computed so much more of its prompt that it should start afresh."""
        following = request.hashes[request.computed // self.block_size :][:1]
        if request.chunk or not self.pool.lookup(following):
            return False
        return request.remaining - self.tokens_to_compute(request) >= MIN_SHARED_TOKENS

    def hold(self, id: int, hashes: list[bytes]) -> Holder:
        """Keeps a whole hit from being evicted, until the result is released. See `can_hold`."""
        holder = Holder(id=id, blocks=self.pool.take(self.pool.lookup(hashes), 0))
        if self.windows is not None:
            seen = hashes[self.windows.first_seen(len(hashes) * self.block_size) :]
            holder.window_blocks = self.windows.pool.take(self.windows.pool.lookup(seen), 0)
        if self.states is not None:
            self.states.hold(holder, hashes[-1])
        return holder

    def admit(self, request: Request) -> bool:
        """Takes blocks for all its tokens at once, so that half-done prefills never deadlock, and
        window blocks for one window. If there is no room for all that, it takes nothing."""
        claim = self._claim(request)
        if not self._fits(claim, []):
            return False
        request.blocks = self.pool.take(claim.cached, claim.fresh)
        request.computed = len(claim.cached) * self.block_size
        request.fetch_end = claim.fetch_end
        request.forks.add(claim.common)
        if self.windows is not None:
            request.window_blocks = self.windows.pool.take(claim.window_cached, claim.window_fresh)
            request.passed_blocks = claim.passed
        if self.states is not None:
            self.states.admit(request)
        return True

    def would_admit(self, request: Request, preempted: Collection[Holder]) -> bool:
        return self._fits(self._claim(request), preempted)

    def find_full(self, running: Iterable[Request]) -> list[Request]:
        """Those that need a block before they can compute another token."""
        if self.windows is None:
            return [one for one in running if len(one.tokens) > len(one.blocks) * self.block_size]
        return [one for one in running if self._lacks_block(one) or self._lacks_window_block(one)]

    def can_grow(self, full: list[Request]) -> bool:
        if sum(map(self._lacks_block, full)) > self.pool.available:
            return False
        windows = self.windows
        return windows is None or sum(map(self._lacks_window_block, full)) <= windows.pool.available

    def grow(self, request: Request, batch: Batch) -> None:
        """Makes room for one more token."""
        if self._lacks_block(request):
            self._add_block(request, batch)
        self.make_room(request, 1, batch)

    def make_room(self, request: Request, tokens: int, batch: Batch) -> int:
        """For a chunk of up to so many tokens; returns how many. The `batch` tells the worker."""
        if self.windows is None:
            return tokens
        for block in self.windows.extend(request, tokens):
            batch.new_blocks.add(sequence_id=request.id, block_id=block, windowed=True)
        return min(tokens, self.windows.room(request))

    def spare_drafts(self, decoding: int) -> float:
        """How many drafts there is room for beside so many requests. Each needs a state slot."""
        return math.inf if self.states is None else self.states.pool.available - decoding

    def make_draft_room(self, request: Request, tokens: int, batch: Batch) -> int:
        """For up to so many after its last one, with the blocks that are free; returns how many."""
        size, length = self.block_size, len(request.tokens)
        while len(request.blocks) * size < length + tokens and self.pool.available:
            self._add_block(request, batch)
        tokens = min(tokens, len(request.blocks) * size - length)
        return self.make_room(request, 1 + tokens, batch) - 1

    def advance(self, request: Request, start: int) -> None:
        """`request.computed` has gone on from `start`: offers the blocks that it has filled."""
        size = self.block_size
        if self._caching and start // size < request.computed // size:
            filled = range(start // size, request.computed // size)
            extend_hashes(request.hashes, request.tokens, size, request.salt)
            for index in filled:
                self.pool.publish(request.blocks[index], request.hashes[index])
            if self.windows is not None:
                self.windows.publish(request, filled)
        if self.windows is not None:
            self.windows.slide(request)
        if self.states is not None:
            self.states.advance(request)

    def release(self, holder: Holder) -> None:
        self.pool.release(holder.blocks)
        holder.blocks = []
        if self.windows is not None:
            self.windows.pool.release(holder.window_blocks)
            holder.window_blocks = []
        if self.states is not None:
            self.states.release(holder)

    def _add_block(self, request: Request, batch: Batch) -> None:
        request.blocks.append(self.pool.take_one())
        batch.new_blocks.add(sequence_id=request.id, block_id=request.blocks[-1])

    def _lacks_block(self, request: Request) -> bool:
        return len(request.tokens) > len(request.blocks) * self.block_size

    def _lacks_window_block(self, request: Request) -> bool:
        return self.windows is not None and not self.windows.room(request)

    def _claim(self, request: Request) -> _Claim:
        size, length = self.block_size, len(request.tokens)
        cached = self.pool.lookup(self.reusable_hashes(request))
        blocks, common = -(-length // size), len(cached)
        hit = self._resumable(request.hashes, common)
        has_more = request.source is not None and request.source_tokens > hit * size
        fetch_end = request.source_tokens if has_more else 0
        if fetch_end:  # The fetch brings the window and the state, so a token must be left to it.
            hit = min(common, (fetch_end - 1) // size)
        if self.windows is None:
            return _Claim(cached[:hit], blocks - hit, common, fetch_end)
        window = self.windows.needed(request, hit, fetch_end)
        return _Claim(cached[:hit], blocks - hit, common, fetch_end, *window)

    def _resumable(self, hashes: list[bytes], cached: int) -> int:
        """The most blocks, up to `cached`, after which the other pools have what a token needs."""
        others = [one for one in (self.windows, self.states) if one is not None]
        hit = cached
        while others and (shorter := min(one.longest_hit(hashes, hit) for one in others)) < hit:
            hit = shorter
        return hit

    def _fits(self, claim: _Claim, preempted: Collection[Holder]) -> bool:
        if self.states is not None and not self.states.would_admit(preempted):
            return False
        held = (block for request in preempted for block in request.blocks)
        if not self.pool.would_fit(claim.cached, claim.fresh, held):
            return False
        held = (block for request in preempted for block in request.window_blocks)
        return self.windows is None or self.windows.pool.would_fit(
            claim.window_cached, claim.window_fresh, held
        )

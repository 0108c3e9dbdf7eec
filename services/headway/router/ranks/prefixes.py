"""Which ranks have the start of a request's tokens, or soon will. No I/O or clock."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

from headway.common.steps.block_hash import MIN_SHARED_TOKENS, extend_hashes, short_name
from headway.router.ranks.view import RankView
from headway.v1.scheduler_pb2 import Submission
from headway.v1.transfer_pb2 import PrefixHint

MAX_MATCHED_BLOCKS = 1024  # Bounds the hashing that one request costs the router.
PATIENCE = 2  # A request waits for a rank that is behind by up to so many times what it gains.


class Promise(NamedTuple):
    """Blocks that a rank will compute, for a request that has yet to get its first token."""

    rank: RankView
    priority: int
    names: list[int]


class Promises:
    def __init__(self) -> None:
        self._by_name: dict[int, Promise] = {}  # The first promise of a block stands.

    def add(self, promise: Promise) -> None:
        for name in promise.names:
            self._by_name.setdefault(name, promise)

    def remove(self, promise: Promise) -> None:
        for name in promise.names:
            if self._by_name.get(name) is promise:
                del self._by_name[name]

    def longest(self, names: list[int]) -> tuple[Promise | None, int]:
        """The one that reaches furthest into these blocks, and how many that makes."""
        for count in range(len(names), 0, -1):
            if (promise := self._by_name.get(names[count - 1])) is not None:
                return promise, count
        return None, 0


class Reuse(NamedTuple):
    """What a request need not compute, at one rank."""

    own: int  # Tokens that the rank has, or is computing.
    tokens: int  # With those that it would copy.
    hint: PrefixHint | None = None  # Who has more.


class Matches:
    """One request against the caches of `ranks`, which all have the same fingerprint."""

    def __init__(
        self, submission: Submission, ranks: Sequence[RankView], promises: Promises
    ) -> None:
        self._size = ranks[0].block_size
        self._priority = submission.priority
        self._names = _block_names(submission, self._size)
        self._cached = {rank: self._size * _count_cached(self._names, rank) for rank in ranks}
        lenders = [rank for rank in ranks if rank.prefix_address]
        self._holder = max(lenders, key=lambda r: (self._cached[r], -r.requests), default=None)
        self._computing: RankView | None = None
        promise, blocks = promises.longest(self._names)
        if promise and promise.rank in lenders and promise.priority <= submission.priority:
            self._computing = promise.rank
        self._promised = blocks * self._size
        self._awaited = self._promised
        if blocks == MAX_MATCHED_BLOCKS:  # The rest may match too, and only the hinted is awaited.
            length = len(submission.prompt_token_ids) + len(submission.resumed.output_token_ids)
            self._awaited = (length - 1) // self._size * self._size

    def at(self, rank: RankView) -> Reuse:
        own = self._cached[rank]
        if rank is self._computing and self._promised - own >= MIN_SHARED_TOKENS:
            own = self._promised
        best = Reuse(own, own)
        if not rank.prefix_address or len(self._names) * self._size - own < MIN_SHARED_TOKENS:
            return best
        if (holder := self._holder) and self._cached[holder] - own >= MIN_SHARED_TOKENS:
            hint = PrefixHint(address=holder.prefix_address, tokens=self._cached[holder])
            best = Reuse(own, hint.tokens, hint)
        computing = self._computing
        if computing is None or self._promised - best.tokens < MIN_SHARED_TOKENS:
            return best
        if computing.queued - rank.queued > PATIENCE * (self._awaited - best.tokens):
            return best
        hint = PrefixHint(address=computing.prefix_address, tokens=self._awaited, computing=True)
        return Reuse(own, self._promised, hint)

    def promise(self, rank: RankView) -> Promise:
        return Promise(rank, self._priority, self._names[self.at(rank).tokens // self._size :])


def _count_cached(names: list[int], rank: RankView) -> int:
    """A prefix is evicted from its end, so its cached blocks come before the others."""
    return bisect_left(names, True, key=lambda name: name not in rank.cached)


def _block_names(submission: Submission, size: int) -> list[int]:
    scoring = submission.resumed.scored < len(submission.prompt_token_ids) - 1
    if scoring and submission.sampling.HasField("prompt_logprobs"):
        return []
    most = MAX_MATCHED_BLOCKS * size + 1
    prompt, output = submission.prompt_token_ids, submission.resumed.output_token_ids
    tokens = [*prompt[:most], *output[:most]][:most]
    hashes: list[bytes] = []
    extend_hashes(hashes, tokens[:-1], size, submission.cache_salt)
    return [short_name(digest) for digest in hashes]

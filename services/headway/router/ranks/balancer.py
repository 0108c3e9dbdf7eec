"""Which rank gets a request. No I/O or clock."""

import math
from collections.abc import Sequence
from itertools import chain
from typing import Generic, NamedTuple, TypeVar

from headway.router.ranks.prefixes import Matches, Promise, Promises, Reuse
from headway.router.ranks.view import RankView
from headway.v1.scheduler_pb2 import Submission
from headway.v1.transfer_pb2 import PrefixHint

# A rank's cost is counted in tokens that stand between a request and its next token.
REQUEST_TOKENS = 4  # A request that is there already adds a token to several more steps.
MISS_WEIGHT = 2  # A token that is not cached delays this request, and also those behind it.
PULL_WEIGHT = 1 / 16  # Of a token that is copied from a peer, until the rank has measured that.
OVERFLOW_WEIGHT = 4  # A token with no room in the KV pool waits for others to end.
# However much it has cached, a rank this far above the mean number of requests gets no more.
CROWDED_FACTOR, CROWDED_EXTRA = 1.25, 4

Rank = TypeVar("Rank", bound=RankView)


class Choice(NamedTuple, Generic[Rank]):
    rank: Rank
    tokens: int  # That it will have to compute.
    hint: PrefixHint | None = None
    promise: Promise | None = None


class Passed(NamedTuple):
    """What other tenants have waiting at a rank, and a new request would go before."""

    requests: float
    tokens: float


NONE_PASSED = Passed(0, 0)


class Balancer:
    """A group's step lasts as long as its fullest rank, so it balances tokens. Ties take turns."""

    def __init__(self, *, round_robin: bool = False) -> None:
        self._round_robin = round_robin
        self._turn = 0
        self._promises = Promises()

    def choose(
        self, ranks: Sequence[Rank], submission: Submission, lenders: Sequence[RankView] = ()
    ) -> Choice[Rank]:
        """`lenders` are ranks that cannot take the request, but may have its prefix. They may
        include `ranks`. Call `settle` when the request has its next token, or has left the rank."""
        length = len(submission.prompt_token_ids) + len(submission.resumed.output_token_ids)
        pulled = submission.routing.HasField("lease")
        known = list(dict.fromkeys(chain[RankView](ranks, lenders)))
        if len(known) == 1:
            return Choice(ranks[0], 1 if pulled else length)
        matches = self._match(submission, known)
        reuse = {rank: matches[rank.fingerprint].at(rank) for rank in ranks}
        if self._round_robin:
            chosen = min(ranks, key=lambda rank: (rank.is_full_for(submission), rank.last_turn))
        else:
            chosen = _cheapest(reuse, submission, length, pulled=pulled)
        self._turn += 1
        chosen.last_turn = self._turn
        if pulled:
            return Choice(chosen, 1)
        promise = matches[chosen.fingerprint].promise(chosen)
        self._promises.add(promise)
        reused = reuse[chosen].tokens if _copies(chosen) else reuse[chosen].own
        return Choice(chosen, length - reused, reuse[chosen].hint, promise)

    def settle(self, choice: Choice[Rank]) -> None:
        if choice.promise is not None:
            self._promises.remove(choice.promise)

    def _match(self, submission: Submission, ranks: list[RankView]) -> dict[bytes, Matches]:
        """By fingerprint."""
        alike: dict[bytes, list[RankView]] = {}
        for rank in ranks:
            alike.setdefault(rank.fingerprint, []).append(rank)
        return {key: Matches(submission, same, self._promises) for key, same in alike.items()}


def _cheapest(
    reuse: dict[Rank, Reuse], submission: Submission, length: int, *, pulled: bool
) -> Rank:
    steps = _step_tokens([*reuse])
    passed = {rank: _passed(rank, submission) for rank in reuse}
    mean = sum(rank.requests - passed[rank].requests for rank in reuse) / len(reuse)

    def cost(rank: Rank) -> tuple[bool, bool, float, int]:
        missing = length - reuse[rank].own
        copied = missing if pulled else reuse[rank].tokens - reuse[rank].own
        requests = rank.requests - passed[rank].requests
        backlog = rank.backlog - passed[rank].tokens
        tokens = (
            steps[rank.epoch]
            + rank.queued
            - passed[rank].tokens
            + REQUEST_TOKENS * requests
            + MISS_WEIGHT * (missing - copied)
            + _copy_weight(rank, pulled=pulled) * copied
            + OVERFLOW_WEIGHT * max(0, backlog + missing - rank.free_tokens)
        )
        crowded = requests > CROWDED_FACTOR * mean + CROWDED_EXTRA
        return rank.is_full_for(submission), crowded, tokens, rank.last_turn

    return min(reuse, key=cost)


def _passed(rank: RankView, submission: Submission) -> Passed:
    """Each waiting request is taken to have an equal part of the queued tokens."""
    waiting = rank.waiting.total
    if waiting == rank.waiting.held_by(submission.tenant):
        return NONE_PASSED
    requests = waiting - rank.waiting.ahead_of(submission)
    return Passed(requests, rank.queued * requests / waiting)


def _copies(rank: RankView) -> bool:
    """A rank that copies more slowly than it computes will compute."""
    return rank.fetch_cost < 1


def _copy_weight(rank: RankView, *, pulled: bool) -> float:
    if pulled and math.isinf(rank.fetch_cost):  # It fetches no prefix, but copies a hand-off.
        return PULL_WEIGHT
    return (rank.fetch_cost or PULL_WEIGHT) if _copies(rank) else MISS_WEIGHT


def _step_tokens(ranks: Sequence[RankView]) -> dict[int, int]:
    """For each group, by epoch: the tokens of its fullest rank in the coming step."""
    fullest: dict[int, int] = {}
    for rank in ranks:
        if rank.step_tokens > fullest.get(rank.epoch, -1):
            fullest[rank.epoch] = rank.step_tokens
    return fullest

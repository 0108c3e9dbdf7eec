"""The order of one tenant's prompts."""

import heapq
import math
from bisect import insort
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, takewhile

from headway.scheduler.policy.request import Request


@dataclass(slots=True)
class Party:
    service: int  # In prompt tokens.
    line: list[Request] = field(default_factory=list)  # By key.

    def key(self, request: Request) -> tuple[bool, int, int, int]:
        return not request.has_begun, request.priority, self.service + request.work, request.id

    def keyed(self) -> Iterator[tuple[tuple[int, ...], Request]]:
        return ((self.key(request), request) for request in self.line.copy())


class Tenant:
    """A request is *pending* while it needs a *turn*: a chunk of its prompt, or its admission."""

    def __init__(self) -> None:
        self.weight = 1.0
        self.service = 0.0  # Prompt tokens, for its weight.
        self.called_at = self.turn_at = -math.inf
        self.waiting: dict[int, Request] = {}
        self.pending: list[Request] = []  # The longest wait first.
        self.parties: dict[str, Party] = {}  # Those that have a pending request.
        self._clock = 0  # The service with which a party begins, so that none banks credit.
        self._favours_overdue = self._will_favour_overdue = True
        self._oldest: list[Request] = []  # The overdue one whose turn it is, if any.

    def push(self, request: Request, work: int) -> None:
        request.work = work
        party = self.parties.setdefault(request.party, Party(self._clock))
        insort(party.line, request, key=party.key)
        insort(self.pending, request, key=lambda one: (one.since, one.id))

    def discard(self, request: Request) -> None:
        if request.work:
            request.work = 0
            self.pending.remove(request)
            self.parties[request.party].line.remove(request)
            if not self.parties[request.party].line:
                del self.parties[request.party]

    def note_service(self) -> None:
        self._will_favour_overdue = not self._favours_overdue

    def end_turn(self, request: Request, tokens: int, now: float) -> None:
        party = self.parties[request.party]
        self._clock = max(self._clock, party.service)
        party.service += tokens
        self.turn_at = now if request in self._oldest or not self._oldest else self.turn_at
        request.since = now
        self.discard(request)

    def begin_batch(self, due: float) -> None:
        """Those that have waited since `due` are *overdue*. They go first in every second batch
        that serves the tenant, and the oldest of them for as long as it lacks room."""
        candidates = self._oldest + (self.pending[:1] if self._will_favour_overdue else [])
        self._oldest = [one for one in candidates if one.work and one.since <= due][:1]
        self._favours_overdue = self._will_favour_overdue and bool(self._oldest)

    def in_order(self, due: float) -> Iterator[Request]:
        """Requests may be admitted meanwhile."""
        by_wait = self.pending.copy() if self._favours_overdue else []
        overdue = takewhile(lambda one: one.since <= due, by_wait)
        by_key = heapq.merge(*(party.keyed() for party in self.parties.values()))
        seen = set()
        first = [one for one in self._oldest if self._favours_overdue or one.id in self.waiting]
        for request in chain(first, overdue, (one for _, one in by_key)):
            if request.work and request not in seen:
                seen.add(request)
                yield request

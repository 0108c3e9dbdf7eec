"""Whose prefill goes next: priority first, then the shortest, with ageing.

All three are counted in tokens and added up into one place, lowest first. Age is the work that the
rank has done since a request came, so it needs no clock and suits any device; and since everyone
ages alike, places never change and a heap can hold them.
"""

import heapq
from collections.abc import Iterable

from headway.scheduler.policy.request import Jump, Place, Request

LONGEST = 16_384  # Longer prefills rank as equally long. One level of priority outweighs this.
AGEING = 0.25  # A request gains one token of precedence for every four that the rank computes.


def precedence(priority: int, tokens_computed: int) -> float:
    """A request's place before its length counts. `tokens_computed` is the rank's, at arrival."""
    return priority * (LONGEST + 1) + tokens_computed * AGEING


def place(request: Request, remaining: int) -> Place:
    return request.precedence + min(remaining, LONGEST), request.id


class _Ranking:
    """Request ids, each with a key, lowest first."""

    def __init__(self) -> None:
        self.entries: dict[int, tuple[float, int]] = {}
        self._heap: list[tuple[float, int]] = []  # It may still hold entries that were discarded.

    def push(self, key: float, request_id: int) -> None:
        self.entries[request_id] = (key, request_id)
        heapq.heappush(self._heap, self.entries[request_id])

    def first(self) -> tuple[float, int] | None:
        while self._heap and self.entries.get(self._heap[0][1]) is not self._heap[0]:
            heapq.heappop(self._heap)
        return self._heap[0] if self._heap else None

    def leading(self, count: int) -> list[int]:
        found: list[tuple[float, int]] = []
        while len(found) < count and self.first() is not None:
            found.append(heapq.heappop(self._heap))
        for entry in found:
            heapq.heappush(self._heap, entry)
        return [request_id for _, request_id in found]

    def discard(self, request_id: int) -> None:
        self.entries.pop(request_id, None)
        if len(self._heap) > 2 * len(self.entries) + 64:
            self._heap = list(self.entries.values())
            heapq.heapify(self._heap)


class WaitingQueue:
    def __init__(self) -> None:
        self.requests: dict[int, Request] = {}
        self.tokens = 0  # To compute, in all.
        self.remaining: dict[int, int] = {}  # Of each request, when it joined the queue.
        self.joins = 0  # How often a request has joined.
        self._by_place = _Ranking()
        self._by_length = _Ranking()  # Without those that have been preempted.

    def __len__(self) -> int:
        return len(self.requests)

    def push(self, request: Request, remaining: int) -> None:
        self.requests[request.id] = request
        self.remaining[request.id] = remaining
        self.tokens += remaining
        self.joins += 1
        request.joined = self.joins
        self._by_place.push(*place(request, remaining))
        if not request.preempted:
            self._by_length.push(len(request.tokens), request.id)

    def first(self) -> Request | None:
        """The request in the lowest place."""
        first = self._by_place.first()
        return None if first is None else self.requests[first[1]]

    def place_of(self, request: Request) -> Place:
        return self._by_place.entries[request.id]

    def candidates(self, count: int) -> list[Request]:
        """Those that may fit when the first does not, in order: so many from the lowest places,
        and so many of the shortest, however many others stand before them."""
        ids = {*self._by_place.leading(count), *self._by_length.leading(count)}
        return sorted((self.requests[request_id] for request_id in ids), key=self.place_of)

    def passers(self, request: Request, admitted: Iterable[Request]) -> list[Request]:
        """Those of `admitted` that jumped ahead of a waiting request."""
        return [one for one in admitted if one.jump and self._was_passed(request, one.jump)]

    def discard(self, request_id: int) -> None:
        self.requests.pop(request_id, None)
        self.tokens -= self.remaining.pop(request_id, 0)
        self._by_place.discard(request_id)
        self._by_length.discard(request_id)

    def _was_passed(self, request: Request, jump: Jump) -> bool:
        if request.joined > jump.joins:
            return False
        stood_before = jump.place is not None and self.place_of(request) < jump.place
        return stood_before or request.id in jump.ids

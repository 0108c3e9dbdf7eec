"""Whose prefill goes next: priority first, then the shortest, with ageing.

All three are counted in tokens and added up into one place, lowest first. Age is the work that the
rank has done since a request came, so it needs no clock and suits any device; and since everyone
ages alike, places never change and a heap can hold them.
"""

import heapq

from headway.scheduler.request import Request

LONGEST = 16_384  # Longer prefills rank as equally long. One level of priority outweighs this.
AGEING = 0.25  # A request gains one token of precedence for every four that the rank computes.


def standing(priority: int, tokens_computed: int) -> float:
    """A request's place before its length counts. `tokens_computed` is the rank's, at arrival."""
    return priority * (LONGEST + 1) + tokens_computed * AGEING


def place(request: Request, remaining: int) -> tuple[float, int]:
    return request.standing + min(remaining, LONGEST), request.id


class WaitingQueue:
    def __init__(self) -> None:
        self.requests: dict[int, Request] = {}
        self.tokens = 0  # To compute, in all.
        self._remaining: dict[int, int] = {}
        self._heap: list[tuple[float, int]] = []  # It may still hold the places of cancelled ones.

    def __len__(self) -> int:
        return len(self.requests)

    def push(self, request: Request, remaining: int) -> None:
        self.requests[request.id], self._remaining[request.id] = request, remaining
        self.tokens += remaining
        heapq.heappush(self._heap, place(request, remaining))

    def first(self) -> tuple[float, int] | None:
        """The lowest place."""
        while self._heap and self._heap[0][1] not in self.requests:
            heapq.heappop(self._heap)
        return self._heap[0] if self._heap else None

    def pop_first(self) -> None:
        """Removes the request that `first` has just named."""
        self.discard(heapq.heappop(self._heap)[1])

    def discard(self, request_id: int) -> None:
        self.requests.pop(request_id, None)
        self.tokens -= self._remaining.pop(request_id, 0)
        if len(self._heap) > 2 * len(self.requests) + 64:
            self._heap = [entry for entry in self._heap if entry[1] in self.requests]
            heapq.heapify(self._heap)

"""Whose prefill goes next: priority first, then the shortest, with ageing.

All three are counted in tokens and added up into one place, lowest first. Age is the work that the
rank has done since a request came, so it needs no clock and suits any device; and since everyone
ages alike, places never change and a sorted list can hold them.
"""

from bisect import bisect_left, insort
from collections.abc import Iterable

from headway.scheduler.policy.request import Jump, Place, Request

LONGEST = 16_384  # Longer prefills rank as equally long. One level of priority outweighs this.
AGEING = 0.25  # A request gains one token of precedence for every four that the rank computes.


def precedence(priority: int, tokens_computed: int) -> float:
    """A request's place before its length counts. `tokens_computed` is the rank's, at arrival."""
    return priority * (LONGEST + 1) + tokens_computed * AGEING


def place(request: Request, remaining: int) -> Place:
    return request.precedence + min(remaining, LONGEST), request.id


class WaitingQueue:
    def __init__(self) -> None:
        self.requests: dict[int, Request] = {}
        self.tokens = 0  # To compute, in all.
        self.remaining: dict[int, int] = {}  # Of each request, when it joined the queue.
        self.joins = 0  # How often a request has joined.
        self._by_place: list[Place] = []
        self._by_length: list[Place] = []  # Without those that have been preempted.

    def __len__(self) -> int:
        return len(self.requests)

    def push(self, request: Request, remaining: int) -> None:
        self.requests[request.id] = request
        self.remaining[request.id] = remaining
        self.tokens += remaining
        self.joins += 1
        request.joined = self.joins
        insort(self._by_place, self.place_of(request))
        if not request.preempted:
            insort(self._by_length, (len(request.tokens), request.id))

    def first(self) -> Request | None:
        """The request in the lowest place."""
        return self.requests[self._by_place[0][1]] if self._by_place else None

    def place_of(self, request: Request) -> Place:
        return place(request, self.remaining[request.id])

    def candidates(self, count: int) -> list[Request]:
        """Those that may fit when the first does not, in order: so many from the lowest places,
        and so many of the shortest, however many others stand before them."""
        ids = {request_id for _, request_id in self._by_place[:count] + self._by_length[:count]}
        return sorted((self.requests[request_id] for request_id in ids), key=self.place_of)

    def passers(self, request: Request, admitted: Iterable[Request]) -> list[Request]:
        """Those of `admitted` that jumped ahead of a waiting request."""
        return [one for one in admitted if one.jump and self._was_passed(request, one.jump)]

    def discard(self, request_id: int) -> None:
        if (request := self.requests.pop(request_id, None)) is None:
            return
        del self._by_place[bisect_left(self._by_place, self.place_of(request))]
        if not request.preempted:
            del self._by_length[bisect_left(self._by_length, (len(request.tokens), request_id))]
        self.tokens -= self.remaining.pop(request_id)

    def _was_passed(self, request: Request, jump: Jump) -> bool:
        if request.joined > jump.joins:
            return False
        stood_before = jump.place is not None and self.place_of(request) < jump.place
        return stood_before or request.id in jump.ids

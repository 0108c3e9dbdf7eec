"""Virtual time."""

import heapq
import itertools
from collections.abc import Callable
from typing import TypeVarTuple

Arguments = TypeVarTuple("Arguments")


class Clock:
    """Events that are due together run in the order they were set, so messages keep theirs."""

    def __init__(self) -> None:
        self.now = 0.0
        self._order = itertools.count()
        self._events: list[tuple[float, int, Callable[..., object], tuple[object, ...]]] = []

    def after(
        self, seconds: float, event: Callable[[*Arguments], object], *arguments: *Arguments
    ) -> None:
        heapq.heappush(self._events, (self.now + seconds, next(self._order), event, arguments))

    def run(self) -> None:
        """Until nothing is left to happen."""
        while self._events:
            self.now, _, event, arguments = heapq.heappop(self._events)
            event(*arguments)

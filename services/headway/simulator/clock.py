"""Virtual time."""

import heapq
from collections.abc import Callable
from typing import TypeVarTuple

Arguments = TypeVarTuple("Arguments")


class Clock:
    """Events that are due together run in the order they were set, so messages keep theirs."""

    def __init__(self) -> None:
        self.now = 0.0
        self._times: list[float] = []  # A heap. Ranks in lockstep have most of theirs in common.
        self._events: dict[float, list[tuple[Callable[..., object], tuple[object, ...]]]] = {}

    def after(
        self, seconds: float, event: Callable[[*Arguments], object], *arguments: *Arguments
    ) -> None:
        time = self.now + seconds
        if time not in self._events:
            self._events[time] = []
            heapq.heappush(self._times, time)
        self._events[time].append((event, arguments))

    def run(self, until: Callable[[], bool] = lambda: False) -> None:
        """It also stops when nothing is left to happen."""
        while self._times and not until():
            self.now = heapq.heappop(self._times)
            for event, arguments in self._events.pop(self.now):
                event(*arguments)

"""The experts that a rank's tokens have chosen lately, which the group balances by."""

import time
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from headway.worker.group.placement.balance import ENOUGH_TOKENS


class RecentLoad:
    """Every `seconds` of traffic it calls `review`. It then forgets half of what it has seen, if
    enough is left."""

    def __init__(self, seconds: float, review: Callable[[], None]) -> None:
        self._seconds = seconds
        self._review = review
        self._due = time.monotonic() + seconds
        self.steps = 0
        self._totals: NDArray[np.int64] = np.zeros((1, 1), np.int64)
        self._forgotten = self._totals

    def tokens(self) -> list[list[int]]:
        recent = self._totals - self._forgotten
        return recent.tolist() if recent.any() else []

    def note_step(self, totals: NDArray[np.int64]) -> None:
        """`totals` is [layers, experts], since the worker started."""
        self._totals = totals
        self.steps += 1
        if (now := time.monotonic()) >= self._due:
            self._due = now + self._seconds
            self._review()
            if (totals - self._forgotten).mean() >= 2 * ENOUGH_TOKENS:
                self._forgotten = (self._forgotten + totals) // 2
                self.steps //= 2

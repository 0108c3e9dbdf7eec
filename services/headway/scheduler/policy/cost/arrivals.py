"""Estimates how fast requests reach a group, and how long their prompts are."""

import math
from collections import deque
from collections.abc import Sequence
from itertools import groupby
from statistics import fmean, median_high
from typing import NamedTuple

REMEMBERED = 256  # Arrivals.
RECENT = 32  # A surge shows within so many arrivals,
RECENT_TRUST = 0.8  # but so few can also come close together by chance.
LEAST_SECONDS = 0.05  # A rate is never taken over less.


class Traffic(NamedTuple):
    per_second: float
    mean_tokens: float
    median_tokens: int
    shares: dict[int, float]  # Of the prompts, by the typical length of each class of lengths.


class Arrivals:
    def __init__(self) -> None:
        self._times = deque[float](maxlen=REMEMBERED)
        self._lengths = deque[int](maxlen=REMEMBERED)
        self._known_until = 0.0

    def add(self, arrivals: int, lengths: Sequence[int], start: float, end: float) -> None:
        """They came between `start` and `end`. `lengths` may cover only some of them."""
        for later in reversed(range(min(arrivals, REMEMBERED))):
            self._times.append(end - (end - start) * later / arrivals)
        self._lengths.extend(lengths)
        self._known_until = end

    def traffic(self) -> Traffic | None:
        """None until a prompt has arrived."""
        if not self._lengths or not self._times:
            return None
        per_second = max(self._rate(REMEMBERED), RECENT_TRUST * self._rate(RECENT))
        lengths = sorted(self._lengths)
        classes = [list(alike) for _, alike in groupby(lengths, _length_class)]
        shares = {median_high(alike): len(alike) / len(lengths) for alike in classes}
        return Traffic(per_second, fmean(lengths), median_high(lengths), shares)

    def _rate(self, window: int) -> float:
        count = min(window, len(self._times))
        return (count - 1) / max(self._known_until - self._times[-count], LEAST_SECONDS)


def _length_class(tokens: int) -> int:
    """Two classes for each doubling."""
    return math.ceil(2 * math.log2(max(tokens, 1)))

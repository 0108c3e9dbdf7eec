"""Learns how long a group's steps take: a fixed cost, and a cost for each token."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

NEWEST_WEIGHT = 0.25
# A size of step is forgotten after this many steps of SMALL tokens or more without one. Otherwise
# one stalled step could make its size look so slow that it is never tried again.
REMEMBERED = 128
SMALL = 32


class Costs(NamedTuple):
    fixed: float  # Seconds for any step.
    per_token: float
    # Whether a step pays for all its tokens, as when ranks share a host's cores. If not, it pays
    # for those of its largest batch, as when each rank has a device of its own.
    shared: bool

    def seconds(self, tokens: float) -> float:
        return self.fixed + self.per_token * tokens


@dataclass
class _Typical:
    """A running mean of the steps of about one size."""

    largest: float
    total: float
    seconds: float
    last_seen: int = 0


class StepTimes:
    """It keeps steps apart by size, so that a long run of small ones does not erase the others."""

    def __init__(self) -> None:
        self._typical: dict[tuple[int, int], _Typical] = {}
        self._large_steps = 0
        self.most_tokens = 0  # In any one batch so far.

    def observe(self, token_counts: Sequence[int], seconds: float) -> None:
        largest, total = max(token_counts, default=0), sum(token_counts)
        if not total or seconds <= 0:
            return
        self.most_tokens = max(self.most_tokens, largest)
        size = largest.bit_length(), total.bit_length()
        typical = self._typical.setdefault(size, _Typical(largest, total, seconds))
        typical.largest += NEWEST_WEIGHT * (largest - typical.largest)
        typical.total += NEWEST_WEIGHT * (total - typical.total)
        typical.seconds += NEWEST_WEIGHT * (seconds - typical.seconds)
        if total >= SMALL:
            self._large_steps += 1
        typical.last_seen = self._large_steps

    def fit(self) -> Costs | None:
        """None until there has been a step."""
        if not self._typical:
            return None
        oldest = self._large_steps - REMEMBERED
        self._typical = {size: s for size, s in self._typical.items() if s.last_seen >= oldest}
        steps = list(self._typical.values())
        seconds = [step.seconds for step in steps]
        apart, apart_error = _line([step.largest for step in steps], seconds, shared=False)
        shared, shared_error = _line([step.total for step in steps], seconds, shared=True)
        return shared if shared_error < apart_error else apart


def _line(tokens: list[float], seconds: list[float], *, shared: bool) -> tuple[Costs, float]:
    """The least-squares line, and its squared error."""
    mean_tokens, mean_seconds = sum(tokens) / len(tokens), sum(seconds) / len(seconds)
    pairs = list(zip(tokens, seconds, strict=True))
    spread = sum((x - mean_tokens) ** 2 for x in tokens)
    rise = sum((x - mean_tokens) * (y - mean_seconds) for x, y in pairs)
    slope = rise / spread if spread else 0.0
    fixed = mean_seconds - slope * mean_tokens
    if slope <= 0 or fixed <= 0:  # Too few sizes, or noise. Until it passes, halve the cost.
        fixed = mean_seconds / 2
        slope = fixed / mean_tokens
    return Costs(fixed, slope, shared), sum((fixed + slope * x - y) ** 2 for x, y in pairs)

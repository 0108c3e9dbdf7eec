"""Learns what each of several amounts costs, from the times that they took together."""

import math
from collections.abc import Sequence
from operator import mul

NEWEST_WEIGHT = 0.25  # In the running mean of one size.
REMEMBERED = 64  # Sizes.
FADING, FADED = 0.85, 0.15  # A size counts less for each that was seen after it, down to a floor.
REFIT_SECONDS = 0.5  # Observed since the last fit, unless an observation is of a new size.
LEAST_COUNTED = REFIT_SECONDS / 32
RIDGE = 1e-6  # Amounts that have always gone together share their cost equally.


class Fit:
    """Least squares of the relative error, with no negative cost, so a stall counts for little. It
    keeps observations apart by size, so a long run of small ones does not erase the others."""

    def __init__(self) -> None:
        self._typical: dict[tuple[int, ...], list[float]] = {}  # Amounts, then seconds.
        self._costs: list[float] = []
        self._unfitted = 0.0

    def observe(self, amounts: Sequence[float], seconds: float) -> None:
        size = tuple(math.frexp(amount)[1] for amount in amounts)
        seen = [*amounts, seconds]
        self._unfitted += max(seconds, LEAST_COUNTED) if size in self._typical else math.inf
        typical = zip(self._typical.pop(size, seen), seen, strict=True)
        self._typical[size] = [old + NEWEST_WEIGHT * (new - old) for old, new in typical]
        if len(self._typical) > REMEMBERED:
            del self._typical[next(iter(self._typical))]

    def costs(self) -> list[float]:
        """In seconds, for each amount. Empty until something has been observed."""
        if self._unfitted >= REFIT_SECONDS:
            self._unfitted = 0.0
            *amounts, seconds = zip(*reversed(self._typical.values()), strict=True)
            wanted = [max(FADING**age, FADED) for age in range(len(seconds))]
            weights = [weight / time for weight, time in zip(wanted, seconds, strict=True)]
            self._costs = _least_squares([[*map(mul, one, weights)] for one in amounts], wanted)
        return self._costs


def _least_squares(columns: list[list[float]], wanted: list[float]) -> list[float]:
    """Leaves out the column with the most negative part, until none has one."""
    products = [[sum(map(mul, one, other)) for other in (*columns, wanted)] for one in columns]
    used = [at for at, row in enumerate(products) if row[at]]
    while True:
        rows = {at: [*products[at]] for at in used}
        for at, pivot in rows.items():  # Gauss-Jordan elimination.
            pivot[at] += RIDGE * products[at][at]
            for row in rows.values():
                if row is not pivot:
                    factor = row[at] / pivot[at]
                    row[:] = [own - factor * other for own, other in zip(row, pivot, strict=True)]
        costs = [rows[at][-1] / rows[at][at] if at in rows else 0.0 for at in range(len(columns))]
        if min(costs) >= 0:
            return costs
        used.remove(min(used, key=lambda at: costs[at] * math.sqrt(products[at][at])))

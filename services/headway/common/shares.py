"""Divides a limited room, such as a queue's places, among tenants by weight. No I/O or clock.

A tenant's *share* is its weight's part of the room, among the tenants that hold some or ask for
some. Anybody may take what is free. In a full room, only a tenant under its share gets in, at the
cost of one that is over its own. Shares are rounded up, so that every tenant has a place, and two
never take the same one from each other in turn.
"""

import math
from collections.abc import Iterable
from typing import Protocol

OVER_SHARE = "this tenant had more than its share"  # All that one who loses a place is told.

Holding = tuple[str, int, float]  # A tenant, its amount and its weight.


class Claimant(Protocol):
    @property
    def tenant(self) -> str: ...

    @property
    def weight(self) -> float:
        """0 counts as 1."""


class Shares:
    def __init__(self, holdings: Iterable[Holding] = ()) -> None:
        self.total = 0
        self._held: dict[str, tuple[int, float]] = {}  # Only tenants that hold something.
        for holding in holdings:
            self.add(*holding)

    def holdings(self) -> list[Holding]:
        return [(tenant, amount, weight) for tenant, (amount, weight) in self._held.items()]

    def held_by(self, tenant: str) -> int:
        return self._held[tenant][0] if tenant in self._held else 0

    def add(self, tenant: str, amount: int, weight: float) -> None:
        """A negative amount is given back. The latest weight counts."""
        self.total += amount
        if held := self.held_by(tenant) + amount:
            self._held[tenant] = held, weight or 1
        else:
            self._held.pop(tenant, None)

    def owed(self, limit: int, claimant: Claimant) -> int:
        """How far the claimant's tenant is under its share."""
        share = self._shares(limit, claimant)[claimant.tenant]
        return max(0, share - self.held_by(claimant.tenant))

    def over(self, limit: int, claimant: Claimant) -> list[str]:
        """The tenants that are over their shares beside it; the furthest over first."""
        shares = self._shares(limit, claimant)
        excess = {tenant: amount / shares[tenant] for tenant, (amount, _) in self._held.items()}
        over = [tenant for tenant in excess if excess[tenant] > 1]
        return sorted(over, key=excess.__getitem__, reverse=True)

    def ahead_of(self, claimant: Claimant) -> float:
        """How much would be served before one more of the claimant's, if turns go by weight."""
        turns = (self.held_by(claimant.tenant) + 1) / (claimant.weight or 1)
        return sum(min(amount, turns * weight) for amount, weight in self._held.values())

    def _shares(self, limit: int, claimant: Claimant) -> dict[str, int]:
        weights = {tenant: weight for tenant, (_, weight) in self._held.items()}
        weights[claimant.tenant] = claimant.weight or 1
        whole = sum(weights.values())
        return {tenant: math.ceil(limit * (weight / whole)) for tenant, weight in weights.items()}

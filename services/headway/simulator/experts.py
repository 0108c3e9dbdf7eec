"""The simulated experts: how often each is chosen, and what a placement of them costs."""

from dataclasses import dataclass, replace

from headway.common.steps.cost import StepCost
from headway.engine.step import Placement
from headway.simulator.settings import Simulating
from headway.worker.group.placement.balance import ENOUGH_TOKENS
from headway.worker.group.placement.holdings import Holdings
from headway.worker.group.placement.plan import imbalance


class SimulatedExperts:
    """One layer stands for all. Unless a run has skew or a loss, it needs none."""

    def __init__(self, simulating: Simulating, ranks: int) -> None:
        self._simulating = simulating
        self._ranks = ranks
        self._layers = int(bool(simulating.expert_skew) or simulating.lose_at is not None)
        weights = [(1 + e) ** -simulating.expert_skew for e in range(simulating.experts)]
        total = sum(weights)
        self.shares = [weight / total for weight in weights]  # Of all choices.

    def first_holdings(self, rank: int) -> Holdings:
        experts = self._simulating.experts
        share = range(rank * experts // self._ranks, (rank + 1) * experts // self._ranks)
        return Holdings(self._layers, experts, share, capacity=experts)

    def cost(self, placement: Placement) -> StepCost:
        """The experts' work takes as long as that of the rank with the most."""
        simulating = self._simulating
        if not placement.layers:
            return simulating
        most_read = imbalance(placement, [[1.0] * simulating.experts]) / len(placement.members)
        return replace(
            simulating,
            shared_token_us=simulating.shared_token_us * imbalance(placement, [self.shares]),
            experts_ms=simulating.experts_ms * most_read * self._ranks,
        )


@dataclass
class SimulatedLoad:
    """One rank's recent tokens, which choose experts exactly as often as expected."""

    shares: list[float]
    steps: int = 0
    choices: float = 0.0

    def tokens(self) -> list[list[int]]:
        return [[round(self.choices * share) for share in self.shares]]

    def forget_half(self) -> None:
        if self.choices / len(self.shares) >= 2 * ENOUGH_TOKENS:
            self.steps //= 2
            self.choices /= 2

"""A model of how long a step takes, for `headway simulate` and `--device emulated`."""

from collections.abc import Sequence
from dataclasses import dataclass

from headway.common.options import option


@dataclass(frozen=True)
class StepCost:
    step_ms: float = option(60.0, "Emulated cost of any step.", min=0.001, max=1e6)
    token_us: float = option(
        80.0, "Emulated cost of each token of a step's fullest rank.", min=0, max=1e7
    )
    shared_token_us: float = option(
        0.0, "Emulated cost of each token of a step's mean rank.", min=0, max=1e7
    )
    experts_ms: float = option(
        0.0, "Emulated cost of reading every expert. A step pays for those it uses.", min=0, max=1e6
    )
    expert_share: float = option(
        0.25, "For --experts-ms: the share of the experts that one token uses.", min=0.001, max=1
    )

    def seconds(self, token_counts: Sequence[int]) -> float:
        """`token_counts` has one entry for each rank of the group."""
        total = sum(token_counts)
        experts_used = 1 - (1 - self.expert_share) ** total  # If tokens choose at random.
        tokens_us = self.token_us * max(token_counts)
        tokens_us += self.shared_token_us * total / len(token_counts)
        return (self.step_ms + self.experts_ms * experts_used) / 1e3 + tokens_us / 1e6

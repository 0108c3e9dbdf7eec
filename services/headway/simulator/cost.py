"""How much traffic makes a given load."""

from bisect import bisect_right

from headway.common.steps.limits import BUDGET_CEILING
from headway.scheduler.policy.cost.budget import FLOOR
from headway.scheduler.settings import Scheduling
from headway.simulator.settings import Simulating

# The settings that make up the cost model.
COSTS = (
    *("step_ms", "token_us", "shared_token_us", "experts_ms", "expert_share"),
    *("transfer_us", "message_ms"),
)


def capacity(simulating: Simulating, scheduling: Scheduling) -> float:
    """Prompt tokens a second, if every step were full on every rank that takes prompts."""
    ranks = simulating.shape[0][1]

    def seconds(tokens: int) -> float:
        return simulating.seconds([tokens] * ranks)

    longest = (scheduling.target_step_ms or scheduling.max_step_ms) / 1e3
    in_time = bisect_right(range(1, BUDGET_CEILING + 1), longest, key=seconds)
    budget = scheduling.max_step_tokens or max(FLOOR, in_time)
    return simulating.groups * ranks * budget / seconds(budget)

"""The cost model, by which a scheduler chooses its chunks, slices, drafts and fetches."""

import math

from headway.common.steps.cost import StepCost, context, experts_read
from headway.scheduler.policy.cost.fit import Fit
from headway.v1.batch_pb2 import Capacity, Demand, ForwardComplete, Work

UNTIMED = [0.1, 5e-3, 0.0, 1e-6, 0.0]  # A slow rank's costs, until a step has been timed.
LEAST_TOKEN_SECONDS = 1e-6  # Noise can hide what a token costs, and sizes are divided by that.
SURPRISE, SURPRISE_SECONDS = 2, 0.02  # A step takes so many times its prediction, and so much more.
NEWEST_GAP_WEIGHT = 0.125
GAP_GROWTH, USUAL_GAP_SECONDS = 4, 0.005  # A far longer gap was a cancelled prompt, or an outage.


class CostModel:
    """Every rank of a group sees the same steps, so all learn about the same costs."""

    def __init__(self, expert_share: float) -> None:
        self._expert_share = expert_share
        self._fit = Fit()
        self.gap = 0.0  # Seconds between two steps, as a running mean. Even a slice pays it all.
        self.most_tokens = self.most_context = 0.0  # In the work of any timed step.
        self.latest = ForwardComplete(ranks=1)
        self.peers = Demand()  # In that step.
        self.is_surprised = False  # By how long a group's latest forward pass took.

    def observe(self, result: ForwardComplete, own: Demand) -> None:
        """`own` is this rank's part of the result's `group_demand`."""
        work, group = result.work, result.group_demand
        if result.seconds:  # Otherwise there was no forward pass.
            expected = self.cost().seconds(work) if result.ranks > 1 else math.inf
            self.is_surprised = result.seconds > SURPRISE * expected + SURPRISE_SECONDS
            # Until ranks have run side by side, they are not taken to slow one another.
            beside = max(0.0, round(work.mean_tokens - work.most_tokens / result.ranks, 6))
            amounts = work.layers, work.most_tokens, beside, work.context, work.experts
            seconds = max(result.seconds - work.handing_seconds, result.seconds / 2)
            self._fit.observe(amounts, seconds)
            self.most_tokens = max(self.most_tokens, work.most_tokens)
            self.most_context = max(self.most_context, work.context)
            if self.latest.group_demand.prefill_tokens:  # Otherwise the group may have been idle.
                gap = min(result.gap_seconds, max(GAP_GROWTH * self.gap, USUAL_GAP_SECONDS))
                self.gap += NEWEST_GAP_WEIGHT * (gap - self.gap)
        self.latest = result
        self.peers = Demand(
            decoding=max(0, group.decoding - own.decoding),
            prefill_tokens=max(0, group.prefill_tokens - own.prefill_tokens),
            continuing_ranks=max(0, group.continuing_ranks - own.continuing_ranks),
            prefilling_ranks=max(0, group.prefilling_ranks - own.prefilling_ranks),
        )

    def cost(self) -> StepCost:
        step, alone, beside, position, experts = self._fit.costs() or UNTIMED
        alone = max(alone, LEAST_TOKEN_SECONDS)
        mean = min(beside, alone * self.latest.ranks)
        most = max(0.0, alone - mean / self.latest.ranks)
        return StepCost(1e3 * step, 1e6 * most, 1e6 * mean, 1e9 * position, 1e3 * experts)

    @property
    def are_ranks_apart(self) -> bool:
        """Whether their prompts take far longer one after another than side by side."""
        cost = self.cost()
        return cost.token_us * (self.latest.ranks - 1) > cost.shared_token_us

    def own_seconds(self, start: int, tokens: int, model: Capacity) -> float:
        """The part of so many tokens' time that more ranks would divide, if they took the rows.
        Steps that were all shared do not show that part, but it is at least its arithmetic's."""
        if not self.most_tokens:
            return 0.0
        cost = self.cost()
        whole_us = cost.token_us + cost.shared_token_us / self.latest.ranks
        token_us = max(cost.token_us, whole_us * model.own_share)
        position_us = max(cost.context_ns / 1e3, whole_us * model.position_share)
        return (token_us * tokens + position_us * context(start, tokens)) / 1e6

    def work(self, tokens: int, context: int = 0, peers_tokens: int = 0) -> Work:
        """Of a step in which this rank's tokens, and its peers', go through all the layers."""
        total = tokens + peers_tokens
        return Work(
            layers=min(total, 1),
            most_tokens=max(tokens, total / self.latest.ranks),
            mean_tokens=total / self.latest.ranks,
            context=context,
            experts=experts_read(total, self._expert_share),
        )

"""How many tokens a batch may hold."""

import math
from typing import NamedTuple

from headway.common.steps.limits import BUDGET_CEILING
from headway.scheduler.policy.cost.arrivals import Arrivals
from headway.scheduler.policy.cost.step_times import Costs, StepTimes
from headway.scheduler.policy.cost.ttft_model import best_chunk
from headway.scheduler.settings import Scheduling
from headway.v1.batch_pb2 import Demand, ForwardComplete

FLOOR = 32  # Prefill tokens that a batch may have, however slow steps are.
START = 64  # Before any step has been timed.
GROWTH = 8  # A budget is at most this many times the largest batch that has been timed.
NEWEST_GAP_WEIGHT = 0.125
PLAN_SECONDS = 0.25  # How long a plan is kept. Making one takes about a millisecond.


class Plan(NamedTuple):
    costs: Costs  # The fixed cost includes the gap between steps, and the requests that decode.
    chunk: int  # Prompt tokens in a full batch, or in a full step if the ranks share their cores.
    most: int  # Prompt tokens that a step has time for.
    expires: float


def make_budget(settings: Scheduling) -> "TimedBudget | FirstTokenBudget":
    if settings.target_step_ms:
        return TimedBudget(settings.target_step_ms / 1000)
    return FirstTokenBudget(settings.max_step_ms / 1000)


class Peers:
    """What the latest step told of the other ranks' prompts."""

    def __init__(self) -> None:
        self.tokens = 0  # That they have yet to compute.
        self.sharers = 1  # This rank, and those that are likely to have a prompt in the next step.

    def observe(self, result: ForwardComplete, own: Demand) -> None:
        """`own` is this rank's part of the result's `group_demand`."""
        group = result.group_demand
        self.tokens = max(0, group.prefill_tokens - own.prefill_tokens)
        self.sharers = 1 + max(0, group.prefilling_ranks - own.prefilling_ranks)

    def forget_if_idle(self, own_tokens: int) -> None:
        """With no prompt left anywhere, the next step may be far off, and this one no guide."""
        if not own_tokens and not self.tokens:
            self.sharers = 1


class TimedBudget:
    """Makes a full step take about `target_seconds`.

    It estimates how many tokens the whole group gets through in the target time. Scaling a step's
    tokens by target / duration never overshoots while cost per token falls with size, and settles
    where the duration meets the target, whatever a step's fixed cost is.
    """

    def __init__(self, target_seconds: float) -> None:
        self._target = target_seconds
        self._group_tokens = float(START)
        self._peers = Peers()

    def tokens(self, decoding: int, prefill_tokens: int, now: float) -> int:
        self._peers.forget_if_idle(prefill_tokens)
        share = round(self._group_tokens / self._peers.sharers)
        return max(min(share, BUDGET_CEILING), decoding + FLOOR)

    def observe(self, result: ForwardComplete, own: Demand) -> None:
        total, seconds = sum(result.group_token_counts), result.seconds
        self._peers.observe(result, own)
        if total <= 0 or seconds <= 0:
            return
        reach = min(total * self._target / seconds, BUDGET_CEILING * len(result.group_token_counts))
        # A small, quick step is mostly fixed cost: it can raise the estimate, but not lower it.
        if reach > self._group_tokens or 2 * total >= self._group_tokens or seconds > self._target:
            self._group_tokens += (reach - self._group_tokens) / 2


class FirstTokenBudget:
    """Sizes steps for the lowest mean time to first token.

    Every rank of a group sees the same steps and the same arrivals, so all choose the same size.
    That matters, since a step lasts as long as its largest batch.
    """

    def __init__(self, longest_seconds: float) -> None:
        self._longest = longest_seconds
        self._times = StepTimes()
        self._arrivals = Arrivals()
        self._plan: Plan | None = None
        self._latest_batch = math.inf  # When it was formed,
        self._previous_batch = math.inf  # and the one before. Its arrivals came in between.
        self._ranks = 1
        self._decoding = 0  # Requests, in the whole group.
        self._peers = Peers()
        self._gap = 0.0  # Seconds between two steps, as a running mean.
        self._work_left = False  # After the latest step. If so, the next gap holds no idle time.

    def tokens(self, decoding: int, prefill_tokens: int, now: float) -> int:
        self._previous_batch = min(self._latest_batch, now)
        self._latest_batch = now
        self._peers.forget_if_idle(prefill_tokens)
        # A step that only decodes has no use for a new plan, which would lengthen the gap.
        if prefill_tokens and (self._plan is None or now >= self._plan.expires):
            self._plan = self._make_plan(now)
        chunk = START if self._plan is None else self._chunk(self._plan, prefill_tokens)
        return max(min(decoding + chunk, BUDGET_CEILING), decoding + FLOOR)

    def observe(self, result: ForwardComplete, own: Demand) -> None:
        group = result.group_demand
        if max(result.group_token_counts, default=0) > self._times.most_tokens:
            self._plan = None  # It was made with less knowledge of large steps.
        self._times.observe(result.group_token_counts, result.seconds)
        if self._work_left:
            self._gap += NEWEST_GAP_WEIGHT * (result.gap_seconds - self._gap)
        self._work_left = group.prefill_tokens > 0
        self._arrivals.add(
            group.arrivals, group.arrival_tokens, self._previous_batch, self._latest_batch
        )
        self._ranks = max(1, len(result.group_token_counts))
        self._decoding = group.decoding
        self._peers.observe(result, own)

    def _make_plan(self, now: float) -> Plan | None:
        costs = self._times.fit()
        traffic = self._arrivals.traffic()
        if costs is None or traffic is None:
            return None
        servers = 1 if costs.shared else self._ranks
        costs = costs._replace(fixed=self._gap + costs.seconds(self._decoding / servers))
        in_time = (self._longest - costs.fixed) / costs.per_token
        batches = self._ranks if costs.shared else 1  # That divide a chunk among them.
        most = max(FLOOR, round(min(in_time, batches * self._largest_batch())))
        chunk = best_chunk(traffic, costs, servers, FLOOR, most)
        return Plan(costs, chunk, most, now + PLAN_SECONDS)

    def _chunk(self, plan: Plan, own_tokens: int) -> int:
        """The plan is for steady traffic. A burst is cleared sooner by several chunks a step."""
        costs = plan.costs
        waiting = own_tokens + self._peers.tokens
        if not costs.shared:
            waiting = max(own_tokens, waiting // self._ranks)
        # The waiting prompts end soonest, on average, with steps of this many tokens.
        for_burst = math.sqrt(waiting * costs.fixed / costs.per_token)
        tokens = min(plan.chunk * max(1, int(for_burst / plan.chunk)), plan.most)
        sharers = self._peers.sharers if costs.shared else 1
        return min(tokens // sharers, self._largest_batch())

    def _largest_batch(self) -> int:
        return min(GROWTH * max(START, self._times.most_tokens), BUDGET_CEILING)

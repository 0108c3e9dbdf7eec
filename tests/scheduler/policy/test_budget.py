import math
import random
from dataclasses import replace
from itertools import cycle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from headway.common.steps.cost import StepCost
from headway.common.steps.limits import BUDGET_CEILING
from headway.scheduler.policy.cost.budget import FLOOR, Budget
from headway.scheduler.policy.cost.model import CostModel
from headway.scheduler.settings import Scheduling
from headway.v1.batch_pb2 import Capacity, Demand
from tests.figures.mixes import DEFAULTS, Mix, outcome
from tests.support.costs import shapes, step

LONG_PROMPT = 100_000
OWN_DEVICES = StepCost(step_ms=60, token_us=100)
SHARED_CORES = StepCost(step_ms=60, token_us=0, shared_token_us=200)  # Of two ranks.
EXPERTS = StepCost(step_ms=4, token_us=700, experts_ms=20)
SHORT_SECONDS = 0.024 + FLOOR * 700e-6


class Rank:
    """The first of a group, with its budget and its clock."""

    def __init__(self, cost=OWN_DEVICES, ranks=16, position_share=0, **settings):
        self.cost, self.ranks, self.now = cost, ranks, 0.0
        self.model = CostModel(cost.expert_share)
        capacity = Capacity(layers=24, position_share=position_share)
        self.budget = Budget(Scheduling(**settings), self.model, capacity)

    def run(self, counts, start=0, **group):
        counts = counts + [0] * (self.ranks - len(counts))
        own = Demand(prefilling_ranks=int(counts[0] > 1))
        self.model.observe(step(self.cost, counts, start, **group), own)
        self.budget.traffic.add(self.model.latest, self.now)

    def taught(self, per_second=0.01, lengths=(LONG_PROMPT,), **group):
        """It has seen steps of many shapes, and these arrivals."""
        for _, length, shape in zip(range(300), cycle(lengths), cycle(shapes(self.ranks))):
            self.run(*shape, arrivals=1, arrival_tokens=[length], **group)
            self.plan()
            self.now += 1 / per_second
        self.run([2], **group)
        self.now += 1
        return self

    def chunk(self):
        plan = self.plan()
        return plan.fitting(0, plan.tokens, plan.seconds)

    def plan(self, waiting=LONG_PROMPT, **own):
        return self.budget.plan(Demand(prefill_tokens=waiting, **own), 0, self.now)


@pytest.mark.parametrize("ranks", [1, 4])
@pytest.mark.parametrize(("step_ms", "token_us"), [(50, 2000), (10, 200), (600, 1000)])
def test_a_timed_budget_settles_where_the_groups_step_meets_the_target(ranks, step_ms, token_us):
    rank = Rank(StepCost(step_ms, 0, token_us * ranks), ranks, target_step_ms=1000)
    for _ in range(40):
        counts = [rank.chunk()] * ranks
        rank.run(counts, prefill_tokens=LONG_PROMPT)
    assert rank.model.latest.seconds == pytest.approx(1, rel=0.05)

    for _ in range(100):  # Decoding teaches it nothing wrong, and leaves it the whole step.
        rank.run([1] * ranks)
    for _ in range(2):
        rank.run([rank.chunk()])
    assert rank.chunk() == pytest.approx(sum(counts), rel=0.05)


@pytest.mark.parametrize("settings", [{"target_step_ms": 1000}, {}])
def test_a_budget_has_a_floor_and_a_ceiling(settings):
    slow, fast = (Rank(cost, **settings).taught() for cost in (StepCost(1e5), StepCost(10, 0.01)))
    assert slow.plan(decoding=200).tokens == FLOOR
    assert fast.plan(decoding=200).tokens == BUDGET_CEILING - 200


def test_a_pinned_budget_outranks_the_times():
    plan = Rank(max_step_tokens=500, target_step_ms=1).taught().plan(decoding=20)
    assert (plan.tokens, plan.seconds) == (480, math.inf)


def tokens(per_second, lengths, waiting=4000):
    return Rank().taught(per_second, lengths).plan(waiting).tokens


def test_a_long_prompt_is_split_only_if_others_would_wait_behind_it():
    assert tokens(0.01, [1000, 1000, 1000, 4000]) >= 4000
    assert 1000 <= tokens(30, [1000, 1000, 1000, 4000], waiting=1000) < 1100


def test_even_a_rare_long_prompt_is_split_when_many_would_wait():
    assert tokens(100, [200] * 99 + [8000], waiting=1000) < 1000


def test_equal_prompts_are_not_cut_for_a_little_more_capacity():
    assert tokens(95, [1000], waiting=1000) == 1000


def test_the_rate_of_a_large_group_is_not_judged_by_its_last_second():
    rank, rng, rates = Rank(), random.Random(0), []
    for rank.now in (at / 8 for at in range(200)):
        rank.run([1000], arrivals=sum(rng.random() < 0.05 for _ in range(1000)))
        rates.append(rank.budget.traffic.per_second)
    assert rates[50:] == pytest.approx([400] * 150, rel=0.04)


def test_a_surge_shows_in_its_first_step():
    rank = Rank().taught(0.1, [1000])
    rank.run([1000], arrivals=1)
    rank.now += 0.1
    rank.run([1000], arrivals=200)
    assert 1500 < rank.budget.traffic.per_second <= 2000


def test_idle_time_after_a_cancelled_prompt_is_not_taken_for_the_gap_between_steps():
    rank = Rank(EXPERTS, 1).taught(gap=0.001, prefill_tokens=1)
    before = rank.plan()
    rank.run([100], gap=60, prefill_tokens=1)
    assert rank.plan().tokens == pytest.approx(before.tokens, rel=0.01)


def test_steps_grow_when_the_group_needs_the_capacity():
    assert tokens(120, [1000, 1000, 1000, 4000]) > 2000


@pytest.mark.parametrize("ranks", [8, 32])
def test_batches_grow_under_a_backlog_when_many_ranks_seem_to_share_their_cores(ranks):
    """A few steps can give that impression of any group, and full ones never correct it."""
    rank = Rank(StepCost(60, 0, 100 * ranks), ranks, max_step_ms=60_000)
    rank.run([64])
    for rank.now in range(20):
        counts = [rank.plan().tokens] * ranks
        rank.run(counts, arrivals=200, arrival_tokens=[4000], prefill_tokens=ranks * LONG_PROMPT)
    assert counts[0] > 2000


def test_a_burst_is_cleared_by_several_chunks_a_step():
    steady = tokens(30, [100], waiting=1)
    assert tokens(30, [100], 10_000) == pytest.approx(2450, abs=steady)  # sqrt(10,000 * 600)


def test_one_ranks_backlog_does_not_lengthen_the_steps_of_a_busy_group():
    rank = Rank().taught(100, [100])
    steady = rank.plan(waiting=1).tokens
    rank.run([steady] * 16, prefill_tokens=10_000)
    assert rank.plan(waiting=10_000).tokens < 1000
    rank.run([steady] * 16, prefill_tokens=16 * 10_000)
    assert rank.plan(waiting=1).tokens > 2000


@pytest.mark.parametrize(("gap", "most"), [(0, 1400), (0.04, 1000)])
def test_no_step_is_planned_to_exceed_the_bound_on_the_token_gap(gap, most):
    rank = Rank(max_step_ms=200).taught(gap=gap, prefill_tokens=1)
    assert rank.plan().tokens == pytest.approx(most, abs=1)
    assert rank.plan(decoding=10).tokens == pytest.approx(most - 10, abs=1)


@pytest.mark.parametrize("settings", [{"max_step_ms": 260}, {"target_step_ms": 260}])
@pytest.mark.parametrize(
    ("prefilling", "tokens_left", "share"), [(1, 500, 2000), (2, 500, 1000), (2, 0, 2000)]
)
def test_on_shared_cores_only_a_peer_with_a_prompt_shares_the_step(
    settings, prefilling, tokens_left, share
):
    rank = Rank(SHARED_CORES, 2, **settings).taught()
    rank.run([1000, 30], prefilling_ranks=prefilling, prefill_tokens=tokens_left * LONG_PROMPT)
    assert rank.plan().tokens == pytest.approx(share, abs=2)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("mix", "best", "poor"),
    [
        (Mix(8, 0.3, "unequal", 8, "cheap"), 384, 2100),
        (Mix(4, 0.6, "equal", 8, "costly"), 2100, 1100),
    ],
)
def test_in_simulation_the_default_is_close_to_the_best_pinned_budget(mix, best, poor):
    default, best, poor = (
        outcome(mix, scheduling=replace(DEFAULTS, max_step_tokens=pinned)).mean
        for pinned in (None, best, poor)
    )
    assert default < 1.05 * best < poor


def test_a_slice_takes_less_time_than_a_short_prompt():
    plan = Rank(EXPERTS, 1).taught().plan()
    assert plan.slice_seconds == pytest.approx(0.7 * SHORT_SECONDS, rel=0.01)
    assert plan.chunk_seconds + plan.reading == pytest.approx(24 * plan.slice_seconds, rel=0.01)


@pytest.mark.parametrize(
    ("settings", "seconds"),
    [
        ({"slice_ms": 0}, math.inf),
        ({"slice_ms": 7}, 0.007),
        ({"target_step_ms": 300}, math.inf),
        ({"max_step_ms": 25}, 0.025),
        ({"max_step_ms": 25, "slice_ms": 500}, 0.025),
    ],
)
def test_flags_set_the_time_of_a_slice(settings, seconds):
    assert Rank(EXPERTS, 1, **settings).taught().plan().slice_seconds == seconds


def test_slices_are_longer_when_each_further_step_costs_much_or_delays_many():
    def seconds(decoding=0, lengths=(32,), **group):
        rank = Rank(EXPERTS, 1).taught(1, lengths, prefill_tokens=1, **group)
        return rank.plan(decoding=decoding).slice_seconds

    assert seconds(gap=0.01) == pytest.approx(0.08, rel=0.01)
    assert seconds(gap=0.01, prompts=3) == pytest.approx(0.24, rel=0.01)
    assert seconds(gap=0.01, lengths=[4000]) == pytest.approx(0.6, rel=0.01)
    assert seconds(1) < SHORT_SECONDS < seconds(4) < seconds(16) < seconds(FLOOR) == math.inf


@pytest.mark.parametrize(
    ("per_second", "lengths", "slices"),
    [(1, [32] * 9 + [4000], True), (1, [4000], False), (50, [32], False)],
)
def test_a_group_of_devices_slices_only_if_its_ranks_would_seldom_wait_for_one_another(
    per_second, lengths, slices
):
    def is_sliced(cost):
        return Rank(cost, 2).taught(per_second, lengths, prefill_tokens=1).plan().slice_seconds < 1

    assert is_sliced(EXPERTS) == slices
    assert is_sliced(replace(EXPERTS, token_us=0, shared_token_us=1400))


def test_a_new_group_of_devices_does_not_slice_before_it_could_have_seen_a_crowd():
    rank = Rank(EXPERTS, 2)
    for shape in shapes(2):
        rank.run(*shape)
    rank.run([64], arrivals=1, arrival_tokens=[4000])
    assert rank.plan().slice_seconds == math.inf
    rank.now += 0.2
    rank.run([500])
    assert rank.plan().slice_seconds < 1


def test_a_large_group_whose_ranks_share_most_of_a_tokens_cost_does_not_slice_when_busy():
    """What is not shared would be paid for one rank after another."""
    rank = Rank(StepCost(60, 20, 200), 32).taught(100, [4000], prefill_tokens=1)
    assert rank.plan().slice_seconds == math.inf


def test_a_quiet_tenant_anywhere_in_the_group_keeps_steps_short():
    rank = Rank().taught(200, [1000])
    assert rank.plan().slice_seconds == math.inf
    assert rank.plan(contested_ranks=1).slice_seconds == pytest.approx(0.06 * 1.6, rel=0.01)
    rank.run([1000], contested_ranks=1, prompts=500)
    assert rank.plan(decoding=1).slice_seconds == pytest.approx(0.06 * 0.6, rel=0.01)


def test_a_context_that_has_not_been_timed_costs_at_least_its_arithmetic():
    rank = Rank(StepCost(10, 1000), 1, position_share=1e-4, slice_ms=0)
    for tokens in (1, 8, 30, 100):
        rank.run([tokens])
    assert rank.plan().cost(100_000, 100) == pytest.approx(1.1, rel=0.01)
    rank.run([100], start=1_000_000)
    assert rank.plan().cost(100_000, 100) < 0.12


STEPS = st.tuples(
    st.lists(st.integers(0, 10_000), min_size=3, max_size=3),
    st.builds(StepCost, *[st.just(0.0) | st.floats(1e-3, 1e6)] * 5),
    st.integers(0, 10**6),
    st.lists(st.integers(1, 10**6), max_size=5),
    st.tuples(st.integers(0, 256), st.integers(1, 10**7)),
)


@given(st.lists(STEPS, max_size=30))
def test_any_history_gives_a_plan_within_its_limits(steps):
    rank = Rank(ranks=3)
    for counts, rank.cost, arrivals, lengths, (decoding, waiting) in steps:
        plan = rank.plan(waiting, decoding=decoding)
        assert min(plan.tokens, plan.chunk_tokens) >= FLOOR
        assert max(plan.tokens, plan.chunk_tokens) + decoding <= BUDGET_CEILING
        assert plan.slice_seconds > 0 and 0 < plan.cost(0, 1) < math.inf
        rank.run(counts, arrivals=arrivals, arrival_tokens=lengths)
        rank.now += rank.model.latest.seconds

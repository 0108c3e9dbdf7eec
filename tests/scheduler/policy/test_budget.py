from itertools import cycle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from headway.common.steps.limits import BUDGET_CEILING
from headway.scheduler.policy.cost.arrivals import Arrivals
from headway.scheduler.policy.cost.budget import FLOOR, make_budget
from headway.scheduler.policy.cost.step_times import StepTimes
from headway.scheduler.settings import Scheduling
from headway.v1.batch_pb2 import Demand, ForwardComplete
from tests.figures.budget import Mix, outcome
from tests.support.fake_worker import request, scheduler

TIMED = Scheduling(target_step_ms=1000)
LONG_PROMPT = 100_000


def observe(budget, counts, seconds, gap=0.0, **demand):
    """A step in which this rank, the first, computed a prompt."""
    group = Demand(**{"prefilling_ranks": sum(count > 1 for count in counts)} | demand)
    result = ForwardComplete(
        group_token_counts=counts, seconds=seconds, gap_seconds=gap, group_demand=group
    )
    budget.observe(result, Demand(prefilling_ranks=int(counts[0] > 1)))


@pytest.mark.parametrize("ranks", [1, 4])
@pytest.mark.parametrize(("fixed", "each"), [(0.05, 0.002), (0.01, 0.0002), (0.6, 0.001)])
def test_a_timed_budget_settles_where_the_groups_step_meets_the_target(ranks, fixed, each):
    budgets = [make_budget(TIMED) for _ in range(ranks)]
    for _ in range(40):
        counts = [one.tokens(0, LONG_PROMPT, 0) for one in budgets]
        seconds = fixed + each * sum(counts)
        assert seconds < 1.05
        for one in budgets:
            observe(one, counts, seconds)
    assert seconds > 0.95

    for _ in range(100):  # Decoding teaches it nothing wrong, and leaves it the whole step.
        observe(budgets[0], [1] * ranks, fixed + each * ranks)
    assert budgets[0].tokens(0, LONG_PROMPT, 0) == pytest.approx(sum(counts), rel=0.05)


@pytest.mark.parametrize("settings", [TIMED, Scheduling()])
def test_a_budget_has_a_floor_and_a_ceiling(settings):
    slow, fast = make_budget(settings), make_budget(settings)
    for tokens in [50, 2000] * 15:
        for budget, seconds in ((slow, 100 + tokens), (fast, 0.01 + 1e-8 * tokens)):
            budget.tokens(0, LONG_PROMPT, 0)
            observe(budget, [tokens], seconds, arrivals=1, arrival_tokens=[100_000])
    assert slow.tokens(200, 100_000, 1) == 200 + FLOOR
    assert fast.tokens(0, LONG_PROMPT, 1) == BUDGET_CEILING


def test_a_pinned_budget_outranks_the_target():
    core = scheduler(Scheduling(max_step_tokens=500, target_step_ms=1), 1000, 4)
    core.add(request(1, [1] * 2000))
    for step in (1, 2):
        assert core.form_batch(step, 0.0).token_counts == [500]
        core.complete(ForwardComplete(seconds=100, group_token_counts=[500]))


def own_devices(counts):
    return 0.06 + 1e-4 * max(counts)


def shared_cores(counts):
    return 0.06 + 1e-4 * sum(counts)


def taught(per_second, lengths, seconds_of=own_devices, ranks=16, **settings):
    """A default budget that has seen steps of many shapes and these arrivals, and its clock."""
    budget, now = make_budget(Scheduling(**settings)), 0.0
    shapes = cycle(([100, 0], [100, 100], [1000, 0], [1000, 1000], [4000, 0]))
    for length, shape in zip(lengths * (300 // len(lengths)), shapes, strict=False):
        budget.tokens(0, 0, now)
        counts = shape + [0] * (ranks - 2)
        observe(budget, counts, seconds_of(counts), arrivals=1, arrival_tokens=[length])
        now += 1 / per_second
    return budget, now


def chunk(per_second, lengths, waiting=4000, **more):
    budget, now = taught(per_second, lengths, **more)
    return budget.tokens(0, waiting, now)


def test_a_long_prompt_is_split_only_if_others_would_wait_behind_it():
    assert chunk(0.01, [1000, 1000, 1000, 4000]) >= 4000
    assert 1000 <= chunk(30, [1000, 1000, 1000, 4000]) < 1100


def test_even_a_rare_long_prompt_is_split_when_many_would_wait():
    assert chunk(100, [200] * 99 + [8000], waiting=1000) < 1000


def test_steps_grow_when_the_group_needs_the_capacity():
    assert chunk(120, [1000, 1000, 1000, 4000]) > 2000


@pytest.mark.parametrize("ranks", [8, 32])
def test_batches_grow_under_a_backlog_when_many_ranks_seem_to_share_their_cores(ranks):
    """A few steps can give that impression of any group, and full ones never correct it."""
    budget = make_budget(Scheduling(max_step_ms=60_000))
    for counts in ([64] + [0] * (ranks - 1), [64] * ranks):
        observe(budget, counts, shared_cores(counts))
    for now in range(20):
        counts = [budget.tokens(0, LONG_PROMPT, now)] * ranks
        backlog = {"arrivals": 200, "arrival_tokens": [4000], "prefill_tokens": ranks * 100_000}
        observe(budget, counts, shared_cores(counts), **backlog)
    assert counts[0] > 2000


def test_a_burst_is_cleared_by_several_chunks_a_step():
    steady = chunk(30, [100], waiting=100)
    assert chunk(30, [100], waiting=10_000) == pytest.approx(2450, abs=steady)  # sqrt(10,000 * 600)


def test_no_step_is_planned_to_exceed_the_bound_on_the_token_gap():
    budget, now = taught(0.01, [100_000], max_step_ms=200)
    observe(budget, [1000] + [0] * 15, 0.16, decoding=160)
    assert budget.tokens(10, 100_000, now) == pytest.approx(1400, abs=1)


@pytest.mark.parametrize(("tokens_left", "chunk"), [(1, 1000), (0, 1400)])
def test_the_gap_between_steps_is_part_of_their_cost_unless_it_may_be_idle_time(tokens_left, chunk):
    budget, now = taught(0.01, [100_000], max_step_ms=200)
    for _ in range(80):
        observe(budget, [1000] + [0] * 15, 0.16, gap=0.04, prefill_tokens=tokens_left)
    assert budget.tokens(0, LONG_PROMPT, now) == pytest.approx(chunk, abs=1)


def test_on_shared_cores_only_a_peer_with_a_prompt_shares_the_step():
    budget, now = taught(0.01, [100_000], shared_cores, ranks=2, max_step_ms=260)
    observe(budget, [1000, 30], 0.163, prefilling_ranks=1)
    assert budget.tokens(0, LONG_PROMPT, now) == pytest.approx(2000, abs=1)
    observe(budget, [1000, 30], 0.163, prefilling_ranks=2)
    assert budget.tokens(0, LONG_PROMPT, now) == pytest.approx(1000, abs=1)


@pytest.mark.parametrize("settings", [{"max_step_ms": 260}, {"target_step_ms": 260}])
@pytest.mark.parametrize(("tokens_left", "sharers"), [(0, 1), (500, 2)])
def test_a_peer_keeps_no_share_once_the_group_has_run_out_of_prompts(
    settings, tokens_left, sharers
):
    budget, now = taught(0.01, [100_000], shared_cores, ranks=2, **settings)
    observe(budget, [0, 1000], 0.16, prefill_tokens=tokens_left)
    half = budget.tokens(0, LONG_PROMPT, now)
    budget.tokens(0, 0, now)
    assert budget.tokens(0, LONG_PROMPT, now) == pytest.approx(2 * half / sharers, abs=2)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("mix", "best", "poor"),
    [
        (Mix(8, 0.3, "unequal", 8, "cheap"), 384, 2100),
        (Mix(4, 0.6, "equal", 8, "costly"), 2100, 1100),
    ],
)
def test_in_simulation_the_default_is_close_to_the_best_pinned_budget(mix, best, poor):
    assert outcome(mix, None).ttft < 1.05 * outcome(mix, best).ttft < outcome(mix, poor).ttft


def test_one_stalled_step_is_forgotten():
    times = StepTimes()
    times.observe([500], 30)
    for tokens in [40, 80] * 100:
        times.observe([tokens], 0.05 + 1e-3 * tokens)
    assert times.fit()[:2] == pytest.approx((0.05, 1e-3))


def test_a_long_run_of_small_steps_does_not_erase_the_cost_of_a_token():
    times = StepTimes()
    for tokens in [500, 2000] + [1, 2] * 1000:
        times.observe([tokens], 0.05 + 1e-3 * tokens)
    assert times.fit()[:2] == pytest.approx((0.05, 1e-3))


def test_a_surge_after_a_quiet_night_soon_shows():
    arrivals = Arrivals()
    for now in [*range(0, 40_000, 100), *(40_000 + at / 10 for at in range(32))]:
        arrivals.add(1, [5], now, now)
    assert arrivals.traffic().per_second == pytest.approx(10, rel=0.25)


STEPS = st.tuples(
    st.lists(st.integers(0, 10_000), min_size=3, max_size=3),
    st.just(0.0) | st.floats(1e-6, 1e4),
    st.integers(0, 10**6),
    st.lists(st.integers(1, 10**6), max_size=5),
    st.tuples(st.integers(0, 256), st.integers(0, 10**7)),
)


@given(st.lists(STEPS, max_size=30))
def test_any_history_gives_a_budget_within_its_limits(steps):
    budget, now = make_budget(Scheduling()), 0.0
    for counts, seconds, arrivals, lengths, work in steps:
        assert work[0] + FLOOR <= budget.tokens(*work, now) <= BUDGET_CEILING
        observe(budget, counts, seconds, arrivals=arrivals, arrival_tokens=lengths)
        now += seconds

from dataclasses import astuple, replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from headway.common.steps.cost import StepCost
from headway.scheduler.policy.cost.fit import Fit
from headway.scheduler.policy.cost.traffic import Traffic
from headway.v1.batch_pb2 import Demand
from tests.support.costs import step, taught_model

COST = StepCost(step_ms=5, token_us=300, shared_token_us=700, context_ns=90, experts_ms=20)


def test_the_model_finds_the_costs_that_a_simulated_group_is_given():
    assert astuple(taught_model(COST, ranks=4).cost()) == pytest.approx(astuple(COST), rel=0.01)


def test_a_token_is_never_taken_to_be_free():
    assert taught_model(StepCost(step_ms=60, token_us=0)).cost().token_us == pytest.approx(1)


def test_the_model_follows_a_rank_that_has_become_slower():
    model, slower = taught_model(COST), replace(COST, token_us=1300)
    for tokens in [1, 40, 300, 1000] * 20:
        model.observe(result := step(slower, [tokens]), Demand())
    assert model.cost().seconds(result.work) == pytest.approx(result.seconds, rel=0.15)


@pytest.mark.parametrize(("tokens_left", "gap"), [(1, 0.04), (0, 0)])
def test_the_gap_between_steps_counts_unless_it_may_be_idle_time(tokens_left, gap):
    model = taught_model(COST)
    for _ in range(80):
        model.observe(step(COST, [100], gap=0.04, prefill_tokens=tokens_left), Demand())
    assert model.gap == pytest.approx(gap, abs=1e-4)


def line(observations):
    fit = Fit()
    for tokens, stall in observations:
        fit.observe((1, tokens), 0.05 + 1e-3 * tokens + stall)
    return fit.costs()


def test_a_stalled_step_counts_for_little():
    assert line([(40, 0), (200, 0), (500, 30)]) == pytest.approx((0.05, 1e-3), rel=0.1)


def test_a_long_run_of_small_steps_does_not_erase_the_cost_of_a_token():
    noisy = [(1, 0.002), (2, 0)] * 1000
    assert line([(500, 0), (2000, 0), *noisy]) == pytest.approx((0.05, 1e-3), rel=0.02)


AMOUNT = st.just(0) | st.floats(1e-3, 1e10)


@given(st.lists(st.tuples(st.tuples(AMOUNT, AMOUNT, AMOUNT), st.floats(1e-6, 1e4)), min_size=1))
def test_no_cost_is_negative_or_infinite(observations):
    fit = Fit()
    for amounts, seconds in observations:
        fit.observe(amounts, seconds)
    assert all(0 <= cost < 1e12 for cost in fit.costs())


def test_a_surge_after_a_quiet_night_soon_shows():
    traffic = Traffic()
    for now in [*range(0, 40_000, 100), *(40_000 + at / 10 for at in range(32))]:
        traffic.add(step(COST, [5], arrivals=1, arrival_tokens=[5]), now)
    assert traffic.per_second == pytest.approx(10, rel=0.25)


@pytest.mark.parametrize(("slowed", "is_surprised"), [(1.5, False), (4, True)])
def test_a_step_that_takes_far_longer_than_predicted_is_a_surprise(slowed, is_surprised):
    cost = StepCost()
    model, result = taught_model(cost, ranks=2), step(cost, [500, 0])
    result.seconds *= slowed
    model.observe(result, Demand())
    assert model.is_surprised == is_surprised

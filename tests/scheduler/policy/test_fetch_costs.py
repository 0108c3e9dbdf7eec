from headway.common.steps.cost import StepCost
from headway.scheduler.policy.cost.fetch_costs import TRUSTED_SECONDS, FetchCosts
from headway.scheduler.settings import Scheduling
from tests.support.costs import taught_model


def measured(fetches, mode="auto", context_ns=0, **settings):
    """Of a rank that computes a token in 1 ms. A fetch is (source, tokens, seconds)."""
    model = taught_model(StepCost(step_ms=50, token_us=1000, context_ns=context_ns))
    costs = FetchCosts(Scheduling(prefix_fetch=mode, **settings), model)
    for fetch in fetches:
        costs.observe_fetch(*fetch, 0.0)
    return costs


def test_a_source_with_a_large_fixed_cost_pays_only_for_long_prefixes():
    costs = measured([("peer", 160, 0.516), ("peer", 1600, 0.66)])
    assert [costs.pays("peer", 0, tokens, 1.0) for tokens in (160, 1600)] == [False, True]
    assert costs.pays("disk", 0, 160, 1.0)
    assert 0.09 < costs.peer_ratio < 0.11


def test_a_slow_source_is_tried_again_after_a_while_or_when_the_flag_says_so():
    slow = [("disk", 1600, 9.0)]
    assert not measured(slow).pays("disk", 0, 1600, TRUSTED_SECONDS - 1)
    assert measured(slow).pays("disk", 0, 1600, TRUSTED_SECONDS)
    assert measured(slow, "always").pays("disk", 0, 1600, 0.0)
    assert not measured([], "never").pays("disk", 0, 1600, 0.0)


def test_a_fetch_that_is_too_slow_for_a_prompts_start_pays_further_on():
    costs = measured([("disk", 100, 0.2), ("disk", 1000, 2.0)], context_ns=100)
    assert not costs.pays("disk", 0, 1000, 1.0)
    assert costs.pays("disk", 50_000, 51_000, 1.0)


def test_a_pinned_budget_adds_its_further_steps_to_the_time_of_computing():
    seconds = measured([], max_step_tokens=10).computing_seconds(0, 100)
    assert round(seconds, 2) == 0.61


def test_a_fetch_that_brought_nothing_tells_no_rate():
    assert measured([("peer", 0, 9.0)]).pays("peer", 0, 64, 1.0)


def test_a_fetch_may_take_as_long_as_computing_within_bounds():
    limits = [round(measured([]).limit_seconds(0, tokens)) for tokens in (100, 30_000, 10**6)]
    assert limits == [2, 30, 120]

from headway.scheduler.policy.cost.fetch_costs import TRUSTED_SECONDS, FetchCosts
from headway.v1.batch_pb2 import ForwardComplete


def measured(fetches, mode="auto"):
    """Of a rank that computes a token in 1 ms. A fetch is (source, tokens, seconds)."""
    costs = FetchCosts(mode)
    for tokens in (10, 1000):
        costs.observe_step(
            ForwardComplete(group_token_counts=[tokens], seconds=0.05 + tokens / 1e3)
        )
    for fetch in fetches:
        costs.observe_fetch(*fetch, 0.0)
    return costs


def test_a_source_with_a_large_fixed_cost_pays_only_for_long_prefixes():
    costs = measured([("peer", 160, 0.516), ("peer", 1600, 0.66)])
    assert [costs.pays("peer", tokens, 1.0) for tokens in (160, 1600)] == [False, True]
    assert costs.pays("disk", 160, 1.0)
    assert 0.09 < costs.peer_ratio < 0.11


def test_a_slow_source_is_tried_again_after_a_while_or_when_the_flag_says_so():
    slow = [("disk", 1600, 9.0)]
    assert not measured(slow).pays("disk", 1600, TRUSTED_SECONDS - 1)
    assert measured(slow).pays("disk", 1600, TRUSTED_SECONDS)
    assert measured(slow, "always").pays("disk", 1600, 0.0)
    assert not measured([], "never").pays("disk", 1600, 0.0)


def test_a_fetch_that_brought_nothing_tells_no_rate():
    assert measured([("peer", 0, 9.0)]).pays("peer", 64, 1.0)


def test_a_fetch_may_take_as_long_as_computing_within_bounds():
    limits = [round(measured([]).limit_seconds(tokens)) for tokens in (100, 30_000, 10**6)]
    assert limits == [2, 30, 120]

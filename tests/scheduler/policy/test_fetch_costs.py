from headway.scheduler.policy.cost.fetch_costs import TRUSTED_SECONDS, FetchCosts
from headway.v1.batch_pb2 import ForwardComplete
from headway.v1.worker_pb2 import Pull, TransferEnded


def measured(fetches, *, always=False):
    """Of a rank that computes a token in 1 ms. A fetch is (address, tokens, seconds)."""
    costs = FetchCosts(16, always=always)
    for tokens in (10, 1000):
        costs.observe_step(
            ForwardComplete(group_token_counts=[tokens], seconds=0.05 + tokens / 1e3)
        )
    for address, tokens, seconds in fetches:
        ended = TransferEnded(blocks=tokens // 16, seconds=seconds)
        costs.observe_fetch(Pull(lease={"address": address}), ended, 0.0)
    return costs


def test_a_source_with_a_large_fixed_cost_pays_only_for_long_prefixes():
    costs = measured([("a", 160, 0.516), ("b", 1600, 0.66)])
    assert [costs.pays("peer", tokens, 1.0) for tokens in (160, 1600)] == [False, True]
    assert costs.pays("disk", 160, 1.0)
    assert 0.09 < costs.peer_ratio < 0.11


def test_a_slow_source_is_tried_again_after_a_while_or_when_the_flag_says_so():
    slow = [("", 1600, 9.0)]
    assert not measured(slow).pays("disk", 1600, TRUSTED_SECONDS - 1)
    assert measured(slow).pays("disk", 1600, TRUSTED_SECONDS)
    assert measured(slow, always=True).pays("disk", 1600, 0.0)


def test_a_fetch_may_take_as_long_as_computing_within_bounds():
    limits = [round(measured([]).limit_seconds(tokens)) for tokens in (100, 30_000, 10**6)]
    assert limits == [2, 30, 120]

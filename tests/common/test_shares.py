"""A room that tenants share by weight."""

from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from headway.common.shares import Shares

WEIGHTS = st.lists(st.sampled_from([0.001, 0.5, 1, 2, 3, 1e6]), min_size=1, max_size=5)


def ask(shares, limit, claimant):
    """Whether it gets a place."""
    if shares.total >= limit:
        if not shares.owed(limit, claimant):
            return False
        for tenant in shares.over(limit, claimant)[:1]:
            shares.add(tenant, -1, tenant[1])
    shares.add(claimant.tenant, 1, claimant.weight)
    return True


@given(st.integers(1, 40), WEIGHTS, st.randoms(use_true_random=False))
def test_floods_settle_at_their_shares_whoever_came_first(limit, weights, rng):
    shares = Shares()
    claimants = [SimpleNamespace(tenant=one, weight=one[1]) for one in enumerate(weights)]
    assert [ask(shares, limit, claimants[0]) for _ in range(limit + 1)].count(True) == limit
    for claimant in rng.sample(claimants * limit, len(claimants) * limit):
        is_under = shares.held_by(claimant.tenant) + 1 <= limit * claimant.weight / sum(weights)
        assert ask(shares, limit, claimant) or not is_under
        assert shares.total < limit + len(weights)
    for claimant in claimants:
        held = shares.held_by(claimant.tenant)
        assert held >= 1 and held >= limit * claimant.weight / sum(weights) - 1e-6
        assert not ask(shares, limit, claimant)  # Nobody takes back what it has lost.


def test_the_tenant_that_is_furthest_over_its_share_gives_way_first():
    shares = Shares([("light", 30, 1), ("heavy", 65, 3), ("modest", 5, 0)])
    newcomer = SimpleNamespace(tenant="new", weight=5)
    assert shares.owed(100, newcomer) == 50
    assert shares.over(100, newcomer) == ["light", "heavy"]
    shares.add("modest", -5, 0)
    assert shares.holdings() == [("light", 30, 1), ("heavy", 65, 3)]

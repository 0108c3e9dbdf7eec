from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from headway.common.steps.block_hash import extend_hashes, short_name
from headway.router.ranks.balancer import REQUEST_TOKENS, Balancer
from headway.router.ranks.view import RankView
from headway.v1.scheduler_pb2 import RankStatus, ServeResponse, Submission

SYSTEM = list(range(2000))


def rank(
    cached=(), salt="", epoch=1, max_queue=1000, kv_blocks=10**6, address="", weights="", **load
):
    fingerprint = {"block_size": 4, "model_weights": weights}
    worker = {"address": address, "capacity": {"kv_blocks": kv_blocks}, "fingerprint": fingerprint}
    info = {"max_queue": max_queue, "lends_prefixes": True, "worker": worker}
    load.setdefault("tenants", {"": {"requests": load.get("requests_waiting", 0)}})
    status = RankStatus(info=info, membership={"epoch": epoch}, load=load)
    hashes, view = [], RankView()
    extend_hashes(hashes, list(cached), 4, salt)
    cache = {"stored": map(short_name, hashes)}
    view.update(ServeResponse(status=status, cache=cache))
    return view


def send(ranks, *prompts, balancer=None, **fields):
    """The index of the rank that each prompt goes to, with no news from the ranks meanwhile."""
    balancer, chosen = balancer or Balancer(), []
    for id, prompt in enumerate(prompts, 1):
        choice = balancer.choose(ranks, Submission(prompt_token_ids=prompt, **fields))
        choice.rank.sent(id, choice.tokens)
        chosen.append(ranks.index(choice.rank))
    return chosen


@given(st.integers(2, 8), st.lists(st.integers(1, 500), min_size=1, max_size=60))
def test_a_burst_spreads_its_tokens_evenly(size, lengths):
    ranks = [rank() for _ in range(size)]
    send(ranks, *([0] * length for length in lengths))
    loads = [view.backlog + REQUEST_TOKENS * view.requests for view in ranks]
    assert max(loads) - min(loads) <= max(lengths) + REQUEST_TOKENS


def test_what_a_rank_has_reported_is_not_counted_twice():
    view = rank()
    send([view], [0] * 10, [0] * 20)
    view.update(
        ServeResponse(
            status={"load": {"backlog_tokens": 10, "requests_waiting": 1}}, last_submission=1
        )
    )
    assert (view.backlog, view.requests) == (30, 2)


def test_the_longest_cached_prefix_wins_unless_it_cannot_be_used():
    def ranks():
        return [rank(), rank(SYSTEM[:40]), rank(SYSTEM[:80]), rank(SYSTEM, salt="theirs")]

    assert send(ranks(), SYSTEM) == [2]
    assert send(ranks(), SYSTEM, cache_salt="theirs") == [3]
    assert send(ranks(), SYSTEM, sampling={"prompt_logprobs": 0}) == [0]
    assert send(ranks(), SYSTEM, SYSTEM, balancer=Balancer(round_robin=True)) == [0, 1]


def test_load_outweighs_the_cache():
    ranks = [rank(SYSTEM), rank(), rank(), rank()]
    shares = Counter(send(ranks, *([*SYSTEM, index] for index in range(64))))
    assert len(shares) == 4
    assert max(shares.values()) <= 25
    assert send([rank(SYSTEM[:40], backlog_tokens=500), rank()], SYSTEM[:50]) == [1]


def test_a_full_pool_a_full_queue_and_a_slow_group_are_avoided():
    busy = {"backlog_tokens": 50}
    assert send([rank(kv_blocks=100, kv_blocks_in_use=99), rank(**busy)], [0] * 100) == [1]
    assert send([rank(max_queue=1, requests_waiting=1), rank(**busy)], [0]) == [1]
    assert send([rank(), rank(backlog_tokens=900), rank(epoch=2, **busy)], [0]) == [2]


def test_the_step_in_flight_sets_groups_apart_but_not_the_ranks_of_one():
    def stepping(in_flight, waiting=0, epoch=1):
        tokens = {"committed_tokens": in_flight, "backlog_tokens": in_flight + waiting}
        return rank(**tokens, step_token_budget=1000, epoch=epoch)

    assert send([stepping(100, waiting=50), stepping(900)], [0]) == [1]
    assert send([stepping(4, waiting=400), stepping(2, waiting=100)], [0]) == [1]
    assert send([stepping(100, waiting=50), stepping(900, epoch=2)], [0]) == [0]


def lenders(*caches, **status):
    return [rank(cache, address=f"rank-{at}", **status) for at, cache in enumerate(caches)]


def hint(balancer, ranks, prompt, among=None, **fields):
    choice = balancer.choose(ranks, Submission(prompt_token_ids=prompt, **fields), among or ranks)
    return choice.hint and (choice.hint.address, choice.hint.tokens, choice.hint.computing)


def test_a_popular_prefix_spreads_as_far_as_fetching_it_is_cheap():
    def busiest(fetch_cost):
        ranks = lenders(SYSTEM, (), (), (), fetch_cost=fetch_cost)
        return max(Counter(send(ranks, *([*SYSTEM, *[n] * 20] for n in range(8)))).values())

    assert busiest(0.01) <= 3
    assert busiest(1.5) >= 6


def test_a_hint_names_the_longest_prefix_at_a_rank_with_the_same_fingerprint():
    idle, short, long = lenders((), SYSTEM[:400], SYSTEM[:800])
    other = rank(SYSTEM, address="other", weights="other")
    among = [idle, short, long, other]
    assert hint(Balancer(), [idle], SYSTEM, among) == ("rank-2", 800, False)
    assert hint(Balancer(), [long], SYSTEM, among) is None
    assert hint(Balancer(), [idle], SYSTEM, among, cache_salt="mine") is None
    assert hint(Balancer(), [idle], SYSTEM[:60], among) is None


def test_a_prefix_that_is_being_computed_is_hinted_at_until_its_request_is_settled():
    balancer, ranks = Balancer(), lenders((), ())
    first = balancer.choose(ranks[:1], Submission(prompt_token_ids=[*SYSTEM, 1]), ranks)
    assert first.hint is None
    assert hint(balancer, ranks[1:], [*SYSTEM, 2], ranks) == ("rank-0", 2000, True)
    assert hint(balancer, ranks[1:], [*SYSTEM, 2], ranks, priority=-1) is None
    ranks[0].sent(1, 5000)  # It would keep the other waiting for too long.
    assert hint(balancer, ranks[1:], [*SYSTEM, 2], ranks) is None
    ranks[1].sent(1, 5000)
    balancer.settle(first)
    assert hint(balancer, ranks[1:], [*SYSTEM, 2], ranks) is None


def test_a_tenant_is_not_kept_from_its_prefix_by_a_flood_that_it_would_pass():
    def chosen(tenant):
        flood = {"requests_waiting": 1000, "tenants": {"flood": {"requests": 1000}}}
        flooded = rank(cached=SYSTEM, backlog_tokens=100_000, kv_blocks=1000, **flood)
        return send([rank(), flooded], [*SYSTEM, 1], tenant=tenant)

    assert (chosen("flood"), chosen("quiet")) == ([0], [1])

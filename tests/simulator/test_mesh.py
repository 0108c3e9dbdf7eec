"""Cases that can be worked out by hand, and what must hold for any run."""

from dataclasses import replace
from itertools import pairwise
from statistics import fmean

import pytest

from headway.bench.samples import Run
from headway.bench.settings import Traffic
from headway.bench.workload import Request, plan
from headway.common.errors import HeadwayError
from headway.common.steps.cost import measure
from headway.scheduler.settings import Scheduling
from headway.simulator.lockstep import BundledLockstep
from headway.simulator.mesh import SimulatedMesh, run
from headway.simulator.rank import SimulatedRank
from headway.simulator.settings import Simulating
from headway.simulator.traffic import capacity, offering, replayed
from headway.v1.exchange_pb2 import StepHeader
from headway.worker.group.lockstep import Lockstep
from tests.figures.mixes import DEFAULTS, PROMPTS

PINNED = Scheduling(max_step_tokens=1000)


def times(requests, scheduling=PINNED, **settings):
    """When each token came, in ms, if a step takes 100 ms and 1 ms a token."""
    simulating = Simulating(**{"step_ms": 100, "token_us": 1000, "message_ms": 0} | settings)
    planned = [
        Request(at / 1000, (index + 1,) * prompt, output)
        for index, (at, prompt, output) in enumerate(requests)
    ]
    samples = run(planned, simulating, scheduling)
    return [[round(1000 * at, 6) for at, _ in sample.chunks] for sample in samples]


def test_a_step_has_four_costs():
    cost = Simulating(step_ms=1, token_us=10, shared_token_us=100, experts_ms=64, expert_share=0.5)
    assert cost.seconds(
        measure({0: StepHeader(tokens=3), 1: StepHeader(tokens=1)}, 1, cost.expert_share)
    ) == pytest.approx((1 + 0.03 + 0.2 + 60) / 1000)


def test_a_long_prompt_is_chunked_and_then_decodes():
    assert times([(0, 1500, 3)], ranks=1) == [[1700, 1801, 1902]]


LOSS = {"ranks": 2, "experts": 8, "expert_load_ms": 1000, "lose_at": 0.25}


def test_after_a_loss_the_survivor_loads_the_experts_and_runs_the_broken_step_again():
    """Four experts take 4 s. The lost stream's prompt and two tokens are then computed anew."""
    kept, replayed = times([(0, 10, 4), (0, 10, 4)], **LOSS)
    assert kept == [110, 211, 4351, 4464]
    assert replayed == [110, 211, 4464, 4565]


def test_with_spare_copies_a_loss_costs_only_the_broken_step():
    kept, _ = times([(0, 10, 3), (0, 10, 3)], redundant_experts=8, **LOSS)
    assert kept == [110, 211, 351]


def test_a_rank_that_has_returned_takes_requests_again():
    late = [(9000, 500, 1), (9000, 500, 1)]
    assert times(late, **LOSS) == [[9600], [10_200]]
    assert times(late, return_at=6, **LOSS) == [[9600], [9600]]


def test_skew_lengthens_steps_until_the_experts_are_rebalanced():
    requests = [(10_000 * at, 1000, 1) for at in range(20)]
    costs = {"ranks": 4, "experts": 64, "token_us": 0, "shared_token_us": 4000}

    def last_step(**skew):
        return times(requests, **costs, **skew)[-1][0] - requests[-1][0] - 100

    assert last_step() == 1000
    assert last_step(expert_skew=0.8, rebalance_seconds=0) > 2000
    assert 1000 < last_step(expert_skew=0.8) < 1100


def test_a_step_lasts_as_long_as_its_fullest_rank_but_groups_are_independent():
    requests = [(0, 500, 1), (0, 20, 1)]
    assert times(requests, ranks=2) == [[600], [600]]
    assert times(requests, ranks=1, groups=2) == [[600], [120]]


def test_a_latecomer_boards_the_next_step_unless_dispatch_is_eager():
    requests = [(0, 100, 1), (10, 20, 1), (20, 30, 1)]
    assert times(requests, ranks=1) == [[200], [350], [350]]
    assert times(requests, replace(PINNED, dispatch="eager"), ranks=1) == [[200], [320], [450]]


def test_every_hop_takes_a_message():
    """Client, router, scheduler, worker and back. A peer adds header, wake, batch and header."""
    assert times([(0, 100, 1)], ranks=1, message_ms=1) == [[206]]
    assert times([(0, 100, 1)], ranks=3, message_ms=1) == [[210]]


def test_a_decode_rank_pulls_the_prompt_or_computes_it_once_the_lease_has_ended():
    shape = {"prefill_ranks": 1, "decode_ranks": 1, "transfer_us": 500}
    assert times([(0, 160, 3)], **shape) == [[260, 260 + 80 + 101, 260 + 80 + 202]]
    brief = replace(PINNED, lease_seconds=0.01)
    assert times([(0, 160, 2)], brief, **shape) == [[260, 260 + 80 + 261]]


def test_the_router_hears_of_a_cached_prefix():
    unshared = replace(PINNED, prefix_fetch="never")
    prompt = tuple(range(1, 66))
    requests = [Request(0, prompt, 1), Request(0, prompt, 1, follows=0, pause=2)]
    first, second = run(requests, Simulating(), unshared)
    assert (second.cached_tokens, second.planned) == (64, pytest.approx(first.ended + 2))
    assert run(requests, Simulating(routing="round-robin"), unshared)[1].cached_tokens == 0


@pytest.mark.parametrize("dispatch", ["forward-complete", "eager"])
@pytest.mark.parametrize(
    "shape", [{"ranks": 3}, {"ranks": 2, "groups": 2}, {"prefill_ranks": 2, "decode_ranks": 2}]
)
def test_every_request_ends_once_and_every_block_returns(shape, dispatch):
    traffic = Traffic("chat", requests=120, output_tokens="1,2,40", think_seconds=0.1, turns=3)
    requests, ends = plan(traffic, 60), []
    settings = Simulating(kv_blocks=30, **shape), Scheduling(max_queue=6, dispatch=dispatch)
    mesh = SimulatedMesh(*settings)
    samples = mesh.serve(requests, lambda: ends.append(1))
    assert len(ends) == len(samples) == 120
    assert all(s.output_tokens == (0 if s.error else s.max_tokens) for s in samples)
    errors = " ".join({sample.error or "served" for sample in samples})
    assert all(word in errors for word in ("served", "--max-queue", "--kv-blocks"))
    assert not any(rank.scheduler.pool.in_use for rank in mesh.ranks.values())
    assert samples == run(requests, *settings)


def test_the_ranks_of_a_large_group_step_together():
    mesh = SimulatedMesh(Simulating(ranks=64), PINNED)
    mesh.serve([Request(0, (1, 2), 3)], lambda: None)
    counters = [rank.counters for rank in mesh.ranks.values()]
    assert {each.steps for each in counters} == {3}
    assert sum(each.empty_steps for each in counters) == 63 * 3


def test_load_is_a_share_of_full_steps():
    assert capacity(Simulating(), Scheduling()) == pytest.approx(8 * 8192 / 0.71536)
    slow = Simulating(prefill_ranks=2, decode_ranks=5, groups=3, token_us=10_000, step_ms=55)
    assert capacity(slow, Scheduling()) == pytest.approx(6 * 94 / 0.995)
    rate, requests = offering(Traffic(workload="burst", prompt_tokens="50"), 400)
    assert (rate, requests[-1].arrival) == (8, 2)


def test_load_counts_the_attention_of_the_traffics_own_prompts():
    """A token of a prompt of 199 attends to 100 positions on average, and that takes 1 ms."""
    simulating = Simulating(ranks=1, step_ms=1000, token_us=0, context_ns=10_000)
    assert capacity(simulating, PINNED, [199] * 3) == pytest.approx(500)


@pytest.mark.parametrize("loss", [{}, {"lose_at": 1, "return_at": 2, "redundant_experts": 256}])
def test_headers_that_travel_together_give_the_times_of_single_ones(loss, monkeypatch):
    requests = plan(Traffic(requests=40, prompt_tokens="32,3000", output_tokens="1,9"), 10)
    settings = Simulating(ranks=4, message_ms=3, **loss), Scheduling()
    bundled = run(requests, *settings)
    monkeypatch.setattr(BundledLockstep, "_tell_peers", Lockstep._tell_peers)
    assert run(requests, *settings) == bundled


def test_a_status_that_is_left_out_would_have_changed_no_choice(monkeypatch):
    traffic = Traffic("chat", requests=120, output_tokens="1,2,40", think_seconds=0.1, turns=3)
    requests, settings = (
        plan(traffic, 40),
        (Simulating(ranks=3, kv_blocks=60), Scheduling(max_queue=3)),
    )
    sparing = run(requests, *settings)
    forgetful = property(lambda rank: None, lambda rank, state: None)
    monkeypatch.setattr(SimulatedRank, "_told", forgetful, raising=False)
    assert run(requests, *settings) == sparing


def test_a_replayed_chat_shares_the_prefixes_that_it_had():
    settings = Simulating(ranks=2), Scheduling()
    samples = run(plan(Traffic(workload="chat", output_tokens="4"), 1), *settings)
    assert run(replayed(Run("", 1, samples)), *settings) == samples


def test_outputs_are_limited():
    with pytest.raises(HeadwayError, match="10,000,000 tokens"):
        run([Request(0, (1,), 10**6)] * 11, Simulating(), PINNED)


@pytest.mark.thorough
def test_the_defaults_beat_either_baseline():
    """Twelve seconds of arrivals at 70% load, of which the first 5 and the last 3 do not count."""
    traffic = Traffic(requests=622, prompt_tokens=PROMPTS["unequal"], output_tokens="1", seed=0)
    _, requests = offering(traffic, 0.7 * capacity(Simulating(), DEFAULTS))

    def mean_ttft(routing, dispatch):
        samples = run(requests, Simulating(routing=routing), replace(DEFAULTS, dispatch=dispatch))
        return fmean(one.ttft for one in samples if 5 <= one.planned <= requests[-1].arrival - 3)

    baseline, routed, dispatched, both = (
        mean_ttft(routing, dispatch)
        for dispatch in ("eager", "forward-complete")
        for routing in ("round-robin", "balanced")
    )
    assert both < 0.6 * baseline
    assert both < 0.95 * dispatched < routed


def first_tokens(requests, **settings):
    """The cached tokens and the TTFT in ms of each (arrival in s, prompt)."""
    costs = {"step_ms": 100, "token_us": 1000, "message_ms": 0, "transfer_us": 50, "disk_us": 100}
    planned = [Request(at, tuple(prompt), 1) for at, prompt in requests]
    samples = run(planned, Simulating(**costs | settings), PINNED)
    return [(s.cached_tokens, round(1000 * (s.chunks[0][0] - s.sent), 6)) for s in samples]


def test_a_prefix_is_copied_from_the_rank_that_has_it_or_is_computing_it():
    shape = {"ranks": 1, "groups": 2, "routing": "round-robin"}
    prompts = [[1] * 800 + [tail] * 10 for tail in (2, 3)]
    assert first_tokens(zip((0, 5), prompts, strict=True), **shape) == [(0, 910), (800, 150)]
    assert first_tokens(zip((0, 0), prompts, strict=True), **shape) == [(0, 910), (800, 1060)]


def test_an_evicted_prefix_is_read_from_the_disk_while_that_has_room():
    requests = [(10 * turn, [token] * 800 + [9] * 10) for turn, token in enumerate((1, 2, 1))]
    assert first_tokens(requests, ranks=1, kv_blocks=51, disk_blocks=100)[-1] == (800, 190)
    assert first_tokens(requests, ranks=1, kv_blocks=51, disk_blocks=50)[-1] == (0, 910)


@pytest.mark.parametrize("groups", [2, 3])
def test_a_prefix_longer_than_the_router_matches_is_computed_once(groups, monkeypatch):
    """On two ranks, the last two requests are each told to wait for the other's rank."""
    monkeypatch.setattr("headway.router.ranks.prefixes.MAX_MATCHED_BLOCKS", 20)
    system, document = [1] * 160, [2] * 640
    prompts = [[*system, 3], [*system, *document, 4], [*system, *document, 5]]
    shape = {"ranks": 1, "groups": groups, "routing": "round-robin"}
    results = first_tokens([(0, prompt) for prompt in prompts], **shape)
    assert [cached for cached, _ in results] == [0, 160, 800]


def test_an_idle_rank_does_not_wait_for_one_that_has_no_room_to_compute_the_prefix():
    """The first rank's blocks are taken for 20 s. Its second request comes before the other's."""
    prefix = (1,) * 400
    requests = [Request(0, (2,) * 400, 200), Request(0, (3,), 1)]
    requests += [Request(1, (*prefix, 4), 1), Request(1, (*prefix, 5), 1)]
    shape = {"ranks": 1, "groups": 2, "routing": "round-robin", "kv_blocks": 40}
    *_, blocked, other = run(requests, Simulating(step_ms=100, **shape), PINNED)
    assert other.ended < 2 and blocked.ended > 20


def test_a_prefix_draws_its_requests_if_no_rank_would_fetch_it():
    prefix = (1,) * 1600
    requests = [Request(0, (*prefix, 2), 1)]
    requests += [Request(5, prefix + (tail,) * 100, 1) for tail in range(3, 7)]
    simulating = Simulating(ranks=1, groups=4)
    samples = run(requests, simulating, replace(PINNED, prefix_fetch="never"))
    assert [sample.cached_tokens for sample in samples] == [0, *[1600] * 4]


def test_idle_ranks_take_rows_of_a_prompt_unless_the_link_is_too_slow():
    def second_ttft(**link):
        flags = {"ranks": 4, "layers": 1, "link_us": 0, "kv_bytes": 1000, "row_bytes": 500} | link
        # The first prompts teach each scheduler what a token costs.
        first = [(2000 * index, tokens, 1) for index, tokens in enumerate([50, 900] * 4)]
        return times([*first, (20_000, 640, 1)], **flags)[-1][0] - 20_000

    assert second_ttft() == second_ttft(link_gbits=0.001) == 100 + 640
    assert second_ttft(link_gbits=8) == pytest.approx(100 + 160 + 480 * 2000 / 1e6)


def test_an_idle_ranks_header_adds_no_round_trip_to_a_streams_steps():
    def gaps(ranks):
        [stream] = times([(0, 10, 4)], ranks=ranks, message_ms=1)
        return {round(b - a, 6) for a, b in pairwise(stream)}

    assert gaps(1) == {101 + 2}  # To the scheduler, and back.
    assert gaps(3) == {101 + 3}  # And the headers, which cross.


def test_a_lone_prompts_chunks_grow_with_its_helpers():
    """Otherwise sending them its keys and values for each chunk would cost all that they save."""
    costs = {"ranks": 8, "layers": 24, "step_ms": 50, "token_us": 400, "context_ns": 600}
    alone, shared = (
        times([(0, 16_000, 1)], Scheduling(), **costs, **link)[0][0]
        for link in ({}, {"link_gbits": 10})
    )
    assert alone / shared > 2.5

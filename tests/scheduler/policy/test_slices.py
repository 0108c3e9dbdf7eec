"""Long prompts beside others, on a virtual clock."""

from itertools import pairwise

import pytest

from headway.bench.workload import Request
from headway.common.steps.cost import StepCost
from headway.scheduler.settings import Scheduling
from headway.simulator.mesh import run
from headway.simulator.settings import Simulating
from headway.v1.batch_pb2 import Demand, Slice
from tests.support.costs import shapes, step
from tests.support.fake_worker import (
    FakeWorker,
    check_pools,
    expected_output,
    request,
    scheduler,
    windows,
)

# Like the default model on two cores.
CPU = {"step_ms": 4, "token_us": 700, "experts_ms": 20, "context_ns": 300, "layers": 24}
SHARED_CORES = CPU | {"token_us": 0, "shared_token_us": 1400}
START = 100  # Seconds. By then, the ranks have learnt what their steps cost.
LESSONS = (0, 32), (9, 300), (18, 1500), (30, 40), (30, 40), (30, 40)  # Arrivals and lengths.


def serve(requests, costs=CPU, ranks=1, **settings):
    """Each is (arrival, prompt, outputs). A prompt may be given as its length."""
    lessons = enumerate(LESSONS, 1)
    planned = [Request(at, (token,) * length, 3) for token, (at, length) in lessons]
    for token, (at, prompt, outputs) in enumerate(requests, 10):
        tokens = (token,) * prompt if isinstance(prompt, int) else prompt
        planned.append(Request(START + at, tokens, outputs))
    simulating = Simulating(ranks=ranks, kv_blocks=16_384, **costs)
    return run(planned, simulating, Scheduling(**settings))[len(LESSONS) :]


def longest_gap(sample):
    return max(after - before for (before, _), (after, _) in pairwise(sample.chunks))


@pytest.mark.parametrize(("ranks", "costs"), [(1, CPU), (2, SHARED_CORES), (2, CPU), (4, CPU)])
@pytest.mark.parametrize("length", [3000, 16_000])
def test_short_prompts_and_a_stream_hardly_wait_for_a_long_prompt(ranks, costs, length):
    shorts = [(0.1 + 0.37 * at, 32, 1) for at in range(6)]
    [idle] = serve(shorts[:1], costs, ranks)
    stream, _, *others = serve([(-0.5, 32, 2000), (0, length, 1), *shorts], costs, ranks)
    assert max(other.ttft for other in others) < 2 * idle.ttft
    assert longest_gap(stream) < 1.5 * idle.ttft
    stream, _, first, *_ = serve(
        [(-0.5, 32, 2000), (0, length, 1), *shorts], costs, ranks, slice_ms=0
    )
    assert min(first.ttft, longest_gap(stream)) > 10 * idle.ttft


@pytest.mark.parametrize("length", [256, 3000, 16_000])
def test_slices_cost_a_lone_prompt_little(length):
    [sliced], [whole] = (serve([(0, length, 1)], slice_ms=ms) for ms in (None, 0))
    assert whole.ttft < sliced.ttft < 1.03 * whole.ttft


def test_a_short_prompt_gets_in_between_the_slices_of_an_overdue_one():
    shorts = [(10 + 0.31 * at, 32, 1) for at in range(20)]
    [idle] = serve(shorts[:1])
    _, _, *others = serve([(0, 16_000, 1), (0, 16_001, 1), *shorts])
    assert max(other.ttft for other in others) < 5 * idle.ttft


def test_a_stream_goes_on_beside_a_chunk_that_fills_a_pinned_budget():
    long, stream = serve([(0, 2048, 1), (0.1, 32, 50)], max_step_tokens=2048)
    assert longest_gap(stream) < 0.1 * long.ttft


def test_a_prompt_of_middling_length_passes_a_chunk_and_is_sliced_too():
    [idle] = serve([(0, 300, 1)])
    stream, _, middling = serve([(-0.5, 32, 2000), (0, 16_000, 1), (0.1, 300, 1)])
    assert middling.ttft < 1.6 * idle.ttft
    assert longest_gap(stream) < 0.5 * idle.ttft


def test_ranks_with_a_device_each_line_their_slices_up():
    """Otherwise each step would run one rank's layers and then another's."""
    [alone] = serve([(0, 6000, 1)], ranks=4, slice_ms=50)
    together = serve([(0.13 * at, 6000, 1) for at in range(4)], ranks=4, slice_ms=50)
    assert max(sample.ttft for sample in together) < 1.35 * alone.ttft


def test_a_chunk_keeps_to_the_longest_step_when_slices_cease_to_pay():
    dense = {"step_ms": 60, "token_us": 700}
    stream, _ = serve([(0.5, 32, 200), (0, 3000, 1)], dense, max_step_ms=300)
    assert 0.2 < longest_gap(stream) < 0.301


@pytest.mark.thorough
@pytest.mark.parametrize("settings", [{}, {"slice_ms": 0}, {"target_step_ms": 1000}])
def test_no_context_is_so_long_that_a_stream_stalls_past_the_bound(settings):
    tiny = {"step_ms": 1, "token_us": 10, "context_ns": 20, "layers": 2}
    prompt = (7,) * 100_000
    requests = [(-0.1, 32, 5000), (0, prompt, 1), (199.9, 32, 2000), (200, prompt + (8,) * 4000, 1)]
    first, long, second, cached = serve(requests, tiny, **settings)
    assert long.ttft > 100 and cached.cached_tokens == 100_000 and cached.ttft > 8
    assert max(longest_gap(first), longest_gap(second)) < 1.01


class Rank:
    """Each prompt is long, and goes through one of three layers in a step."""

    def __init__(self, blocks=99, budget=40, **capacity):
        settings = Scheduling(slice_ms=0.001, max_step_tokens=budget)
        self.core = scheduler(settings, blocks, 4, **capacity)
        self.worker = FakeWorker(4, capacity.get("window", 0), "state_slots" in capacity)
        self.steps, self.outputs = 0, {}

    def begin(self):
        self.steps += 1
        self.batch = self.core.form_batch(self.steps, 0.0)
        return self.batch

    def end(self, put_off=False, **result):
        outcome = self.worker.run(self.batch, put_off=put_off)
        outcome.MergeFrom(type(outcome)(**result))
        for one in self.core.complete(outcome):
            self.outputs.setdefault(one.request.id, []).append(one.outcome.token_id)
        check_pools(self.core)

    def step(self, **result):
        if self.begin() is not None:
            self.end(**result)
        return self.batch

    def finish(self):
        while self.step() is not None:
            assert self.steps < 999
        assert self.core.pool.in_use == 0


def test_a_chunk_takes_effect_when_its_last_layer_ends():
    rank = Rank()
    rank.core.add(one := request(1, [1] * 30))
    for layer in range(3):
        assert (one.computed, len(rank.core.pool.published)) == (0, 0)
        assert rank.step().slice.first_layer == layer
    assert (one.computed, len(rank.core.pool.published)) == (30, 7)


@pytest.mark.parametrize("in_flight", [False, True])
def test_a_cancelled_request_leaves_its_chunk_and_the_others_go_on(in_flight):
    rank = Rank()
    rank.core.add(request(1, [1] * 10, 2))
    rank.core.add(request(2, [2] * 12, 2))
    assert rank.begin().slice.sequences == 2
    if in_flight:
        rank.core.cancel(1)
        assert rank.core.pool.in_use == 6
    rank.end()
    rank.core.cancel(1)
    assert rank.core.pool.in_use == 3
    batch = rank.step()
    assert (batch.released, batch.sequence_ids, batch.slice.first_layer) == ([1], [2], 1)
    rank.finish()
    assert rank.outputs == {2: expected_output([2] * 12, 2)}


def test_a_chunk_ends_although_a_peer_with_less_memory_has_joined():
    rank = Rank()
    rank.core.add(request(1, [1] * 60))
    rank.step()
    rank.core.limit_steps(10)
    assert [sum(rank.step().token_counts) for _ in range(3)] == [40, 40, 10]


def test_a_chunk_of_one_step_is_filled_with_the_start_of_another_prompt():
    core = scheduler(Scheduling(), 999, 4)
    for counts, start in shapes(4):
        core.model.observe(step(StepCost(60, 100), counts, start), Demand())
    core.add(stream := request(0, [0], 9, tenant="quiet"))
    core.complete(FakeWorker(4).run(core.form_batch(1, 0.0)))
    core.model.observe(step(StepCost(60, 100), [1] * 4), Demand())
    for id in (1, 2, 3):
        core.add(request(id, [id] * 250, tenant="flood"))
    batch = core.form_batch(2, 0.0)
    assert stream.drawn and batch.token_counts == [1, 250, pytest.approx(110, abs=2)]


def test_a_slice_that_was_put_off_does_not_yield_again():
    rank = Rank()
    rank.core.add(request(1, [1] * 30))
    assert [rank.step(put_off=True).slice.first_layer for _ in range(6)] == [0, 0, 1, 1, 2, 2]
    assert rank.outputs


def test_a_rank_that_waits_for_its_peers_chunk_goes_on_if_that_has_gone():
    rank = Rank()
    rank.core.add(request(1, [1] * 2, 9))
    lead = Slice(tokens=4, first_layer=2, end_layer=3, stride=1)
    for _ in range(3):
        rank.step(leading_slice=lead, group_demand=Demand(prefilling_ranks=2))
    rank.core.cancel(1)
    rank.core.add(request(2, [2] * 30))
    waiting = rank.step()
    assert not waiting.sequence_ids and waiting.demand.prefill_tokens == 30
    assert rank.step().sequence_ids == [2]


@pytest.mark.parametrize("capacity", [windows(8, 9, 4), {"state_slots": 6}])
def test_a_chunk_leaves_the_streams_their_windows_and_states(capacity):
    rank = Rank(budget=200, **capacity)
    rank.core.add(request(1, [1] * 3, 40))
    for id in range(2, 6):
        rank.core.add(long := request(id, [id] * 61))
        long.forks |= {2, 5, 9}
    rank.finish()
    assert rank.outputs[1] == expected_output([1] * 3, 40)
    assert not rank.core._counters.preemptions

"""Placement alone, with every rank loading at once what each plan gives it."""

import random
from dataclasses import dataclass, field

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headway.v1.exchange_pb2 import Experts, LayerExperts, Proposal
from headway.worker.group.placement.holdings import FREE, Holdings
from headway.worker.group.placement.plan import make_plan


@dataclass
class Group:
    size: int
    experts: int
    capacity: int
    spares: int = 0
    tokens: list = field(default_factory=list)
    steps: int = 1
    loads: int = 0
    ranks: dict = field(default_factory=dict)

    def __post_init__(self):
        for rank in range(self.size):
            self.start(rank)

    def start(self, rank):
        share = range(rank * self.experts // self.size, (rank + 1) * self.experts // self.size)
        self.ranks[rank] = Holdings(1, self.experts, share, self.capacity)

    def plan(self):
        proposals = [
            Proposal(
                rank=rank,
                experts=Experts(
                    capacity=self.capacity,
                    steps=self.steps,
                    layers=[LayerExperts(held=own.slots[0], wanted=sorted(own.wanted[0]))],
                ),
            )
            for rank, own in sorted(self.ranks.items())
        ]
        proposals[0].experts.layers[0].tokens.extend(self.tokens)
        return make_plan(proposals, self.experts, self.spares)

    def follow(self, plan):
        """Returns whether anything changed."""
        for rank, own in self.ranks.items():
            own.changed = False
            own.wanted = plan.wanted[rank]
            own.resume(plan.placement.experts_of(rank) if plan.placement else own.wanted)
            own.tidy()
            own.tidy()
            while job := own.take_job():
                own.end_job(job)
                self.loads += job.expert != FREE
        return any(own.changed for own in self.ranks.values())

    def settle(self):
        for _ in range(200):
            if not self.follow(plan := self.plan()):
                return plan
        raise AssertionError("experts never stopped moving")

    def imbalance(self):
        """In tokens: the busiest rank's over the mean."""
        [layer] = self.plan().placement.layers
        load = dict.fromkeys(self.ranks, 0)
        for count, copies in zip(self.tokens, layer, strict=True):
            for rank, _ in copies:
                load[rank] += count / len(copies)
        return max(load.values()) * len(load) / sum(load.values())


def counts(plan):
    return sorted(len(layers[0]) for layers in plan.wanted.values())


@settings(max_examples=150)
@given(st.integers(2, 8), st.integers(8, 40), st.integers(0, 50), st.integers(0, 40), st.randoms())
def test_every_expert_has_an_owner_whenever_there_is_room(size, experts, spares, room, rng):
    group = Group(size, experts, min(experts, -(-(experts + spares) // size) + room), spares)
    for _ in range(5):
        rank = rng.randrange(size)
        if rank not in group.ranks:
            group.start(rank)
        elif len(group.ranks) > 1:
            del group.ranks[rank]
        group.tokens = [int(10 ** rng.uniform(0, 5)) for _ in range(experts)]
        plan = group.settle()
        fits = len(group.ranks) * group.capacity >= experts
        assert (plan.placement is not None, not plan.obstacle) == (fits, fits)
        if fits:
            for expert, copies in enumerate(plan.placement.layers[0]):
                assert copies and len(dict(copies)) == len(copies)
                assert all(group.ranks[rank].slots[0][slot] == expert for rank, slot in copies)
            assert sum(counts(plan)) <= experts + spares


def test_survivors_share_the_loading_evenly_and_load_nothing_else():
    group = Group(4, 32, 32)
    del group.ranks[1]
    plan = group.plan()
    assert plan.placement is None and counts(plan) == [10, 11, 11]
    assert group.settle().placement.members == (0, 2, 3) and group.loads == 8


def test_a_rank_that_returns_takes_its_share_back_with_no_loading():
    group = Group(3, 32, 32)
    del group.ranks[1]
    group.settle()
    group.loads = 0
    group.start(1)
    assert counts(group.settle()) == [10, 11, 11] and group.loads == 0


@pytest.mark.parametrize("free_slots", [0, 1])
@pytest.mark.parametrize("size", [2, 3, 4, 8])
def test_with_a_spare_copy_of_each_expert_no_loss_needs_loading(size, free_slots):
    for lost in range(size):
        group = Group(size, 32, min(32, -(-64 // size) + free_slots), spares=32)
        assert sum(counts(group.settle())) == 64
        del group.ranks[lost]
        assert group.plan().placement is not None


def test_an_unused_expert_stays_for_a_whole_period_after_its_last_use():
    own, both, first = Holdings(1, 2, [0, 1], capacity=2), [{0, 1}], [{0}]
    own.wanted = first
    own.resume(first)
    own.tidy()
    own.resume(both)
    own.resume(first)
    own.tidy()
    assert own.held == 2
    own.tidy()
    assert own.held == 1


def test_spare_copies_give_way_to_the_experts_of_a_lost_rank():
    group = Group(3, 32, 16, spares=16)
    group.settle()
    del group.ranks[0]
    assert counts(group.settle()) == [16, 16]


def skewed(experts, power, mean=6000):
    weights = [(1 + expert) ** -power for expert in range(experts)]
    return [round(mean * experts * weight / sum(weights)) for weight in weights]


@pytest.mark.parametrize(
    ("size", "experts", "power", "spares"),
    [(2, 32, 1, 0), (3, 32, 1, 0), (8, 128, 0.7, 0), (8, 32, 1.2, 6), (32, 256, 1, 32)],
)
def test_skewed_load_is_evened_out(size, experts, power, spares):
    group = Group(size, experts, 2 * experts // size, spares, tokens=skewed(experts, power))
    assert group.imbalance() > 1.5
    group.settle()
    assert group.imbalance() < 1.1


def test_nothing_moves_for_noise_or_for_little_traffic():
    rng = random.Random(0)
    for tokens in (skewed(32, 1, mean=6), [rng.randint(950, 1050) for _ in range(32)]):
        group = Group(4, 32, 32, tokens=tokens)
        group.settle()
        assert group.loads == 0


def test_in_small_steps_the_experts_that_a_rank_reads_count_for_more_than_their_tokens():
    """Four experts are chosen by all 16 tokens of every step, and the rest by two."""
    tokens = [16_000] * 4 + [2000] * 28
    sizes = []
    for steps in (1, 1000):
        group = Group(3, 32, 32, tokens=tokens, steps=steps)
        sizes.append(counts(group.settle()))
    assert sizes[0][0] < 8 <= sizes[1][0]

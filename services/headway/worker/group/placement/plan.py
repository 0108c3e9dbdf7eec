"""What follows from a round's proposals. Every member works it out, and gets the same."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from dataclasses import dataclass, field
from typing import TypeVar

from headway.engine.step import Placement
from headway.v1.exchange_pb2 import Proposal
from headway.worker.group.placement.balance import balance, expert_costs
from headway.worker.group.placement.holdings import FREE
from headway.worker.group.placement.layer import Holder, cover, replicate

Pause = Callable[[], None]
T = TypeVar("T")


def imbalance(
    placement: Placement, tokens: Sequence[Sequence[float]], pause: Pause = lambda: None
) -> float:
    """The tokens of each layer's busiest rank, over the mean. `tokens` is [layers][experts]."""
    busiest = 0.0
    for counts, layer in _paced(zip(tokens, placement.layers, strict=True), pause):
        load = dict.fromkeys(placement.members, 0.0)
        for count, copies in zip(counts, layer, strict=True):
            for rank, _ in copies:
                load[rank] += count / len(copies)
        busiest += max(load.values())
    return busiest * len(placement.members) / sum(map(sum, tokens)) if busiest else 1.0


@dataclass(frozen=True, kw_only=True)
class Plan:
    ranks: tuple[int, ...]  # Those that it is for.
    placement: Placement | None  # None while nobody holds some expert.
    wanted: dict[int, list[set[int]]]  # By rank, and then by layer.
    obstacle: str = ""  # Why the missing experts cannot be loaded, if they cannot.
    imbalance: float = 1.0  # Of the placement, under the recent load.
    drains_group: bool = False
    is_drained: bool = False  # Whether every rank has answered that.
    released: Set[int] = field(default_factory=frozenset)  # Ranks that the others can spare now.


def make_plan(
    proposals: Sequence[Proposal], experts: int, spares: int, pause: Pause = lambda: None
) -> Plan:
    """The proposals are in order of rank, and from ranks that all see each other. It calls `pause`
    after at most one layer's work."""
    ranks = tuple(one.rank for one in proposals)
    leavers = {one.rank for one in proposals if one.stance.leaving}
    drained = {one.rank for one in proposals if one.stance.drained}
    stayers = [one for one in proposals if not one.stance.leaving]
    wanted = {
        one.rank: [set(layer.held) - {FREE} for layer in one.experts.layers]
        for one in _paced(proposals, pause)
    }
    layers = range(len(proposals[0].experts.layers))
    tokens = [_group_tokens(proposals, layer, experts) for layer in _paced(layers, pause)]
    steps = max(one.experts.steps for one in proposals)
    costs = [expert_costs(counts, steps) for counts in _paced(tokens, pause)]
    assigned = _assign(stayers, costs, experts, spares, pause)
    needs_leavers = assigned is None
    if needs_leavers:
        assigned = _assign(proposals, costs, experts, spares, pause)
    if assigned is None:
        obstacle = _obstacle(proposals, experts)
        return Plan(ranks=ranks, placement=None, wanted=wanted, obstacle=obstacle, released=leavers)
    wanted |= assigned
    drains_group = needs_leavers or any(one.stance.drains_group for one in proposals)
    placement = _place(proposals, wanted, experts, pause)
    released: Set[int] = frozenset()
    is_drained = drains_group and drained == set(ranks)
    if is_drained:
        released = leavers
    elif not drains_group and leavers & drained:
        rest = [one for one in proposals if one.rank not in leavers & drained]
        without_them = _place(rest, wanted, experts, pause)
        if without_them and _place(stayers, wanted, experts, pause):
            placement = without_them
            released = leavers & drained
    return Plan(
        ranks=ranks,
        placement=placement,
        wanted=wanted,
        imbalance=imbalance(placement, tokens, pause) if placement else 1.0,
        drains_group=drains_group,
        is_drained=is_drained,
        released=released,
    )


def _paced(items: Iterable[T], pause: Pause) -> Iterator[T]:
    for item in items:
        pause()
        yield item


def _group_tokens(proposals: Sequence[Proposal], layer: int, experts: int) -> list[int]:
    counts = [one.experts.layers[layer].tokens for one in proposals]
    return [*map(sum, zip([0] * experts, *filter(None, counts), strict=True))]


def _assign(
    keepers: Sequence[Proposal],
    costs: Sequence[Sequence[float]],
    experts: int,
    spares: int,
    pause: Pause,
) -> dict[int, list[set[int]]] | None:
    """The experts that each keeper is to serve, or None if the keepers cannot hold them all."""
    layers = [_holders(keepers, index) for index in _paced(range(len(costs)), pause)]
    held = (set[int]().union(*(one.held for one in layer)) for layer in _paced(layers, pause))
    if any(len(some) < experts for some in held):
        if not all(cover(layer, experts) for layer in _paced(layers, pause)):
            return None
    else:
        for layer, own_costs in _paced(zip(layers, costs, strict=True), pause):
            replicate(layer, own_costs, spares)
            balance(layer, own_costs)
    return {one.rank: [layer[at].wanted for layer in layers] for at, one in enumerate(keepers)}


def _holders(keepers: Sequence[Proposal], layer: int) -> list[Holder]:
    return [
        Holder(
            rank=one.rank,
            held=frozenset(one.experts.layers[layer].held) - {FREE},
            wanted=set(one.experts.layers[layer].wanted),
            capacity=one.experts.capacity,
            can_load=not one.stance.refusal,
        )
        for one in keepers
    ]


def _place(
    members: Sequence[Proposal], wanted: dict[int, list[set[int]]], experts: int, pause: Pause
) -> Placement | None:
    """An expert is served by the ranks that want it and hold it. Until one does, any other copy
    stands in. A rank that is leaving serves only what no other can."""
    layers = []
    for index in _paced(range(len(next(iter(wanted.values())))), pause):
        chosen: dict[int, list[tuple[int, int]]] = defaultdict(list)
        stand_ins: dict[int, tuple[int, int]] = {}
        for one in sorted(members, key=lambda one: one.stance.leaving):
            for slot, expert in enumerate(one.experts.layers[index].held):
                stand_ins.setdefault(expert, (one.rank, slot))
                if expert in wanted[one.rank][index] and not one.stance.leaving:
                    chosen[expert].append((one.rank, slot))
        if len(stand_ins.keys() - {FREE}) < experts:
            return None
        layers.append(tuple(tuple(chosen[e] or [stand_ins[e]]) for e in range(experts)))
    return Placement(tuple(one.rank for one in members), tuple(layers))


def _obstacle(proposals: Sequence[Proposal], experts: int) -> str:
    for one in proposals:
        if one.stance.refusal:
            return f"rank {one.rank} cannot load them: {one.stance.refusal}"
    room = sum(one.experts.capacity for one in proposals)
    return (
        f"ranks {[one.rank for one in proposals]} have memory for only {room} of the {experts} "
        "experts of a layer (--memory-mib, --kv-blocks)"
    )

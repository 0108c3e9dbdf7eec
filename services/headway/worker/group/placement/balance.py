"""Moves the experts of one layer from its busiest ranks, when that is worth the loading.

Costs are in units of one token's pass through one expert.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence

from headway.worker.group.placement.layer import Holder

READ_COST = 12  # Reading an expert's weights, which a step pays however few tokens chose it.
LOAD_COST = 128  # Loading an expert from the checkpoint.
PRIOR_COST = 256  # Of every expert before any traffic. It fades until there is enough:
ENOUGH_TOKENS = 2048  # For each expert, on average.
START_ABOVE, STOP_BELOW = 1.05, 1.02  # The busiest rank's cost, over the mean.
TAKERS = 4  # How many of the idlest ranks are tried for each move.

# Each part is an expert, its giver and its taker. A swap has two.
Move = list[tuple[int, Holder, Holder]]


def expert_costs(tokens: Sequence[int], steps: int) -> list[float]:
    """`tokens` chose each expert in these steps. Few tokens fall in different steps, and many
    in all of them, which gives the number of reads."""
    prior = PRIOR_COST * max(0, 1 - sum(tokens) / len(tokens) / ENOUGH_TOKENS)
    return [
        prior + count + (READ_COST * steps * count / (steps + count) if count else 0)
        for count in tokens
    ]


def balance(holders: Sequence[Holder], costs: Sequence[float]) -> None:
    """Tries a series of moves, and keeps them as far as the one after which the net gain is best.
    A layer takes as long as its busiest rank, so a single move may gain nothing."""
    copies = Counter(expert for holder in holders for expert in holder.wanted)
    shares = [cost / copies[expert] for expert, cost in enumerate(costs)]
    load = {holder.rank: sum(shares[e] for e in sorted(holder.wanted)) for holder in holders}
    mean = sum(costs) / len(holders)
    if max(load.values()) <= START_ABOVE * mean:
        return
    moves: list[Move] = []
    loads = 0
    best_total, best_count = max(load.values()), 0
    while max(load.values()) > STOP_BELOW * mean and len(moves) < len(costs):
        if (move := _best_move(holders, shares, load)) is None:
            break
        for expert, source, target in move:
            source.wanted.remove(expert)
            target.wanted.add(expert)
            load[source.rank] -= shares[expert]
            load[target.rank] += shares[expert]
            loads += expert not in target.held
        moves.append(move)
        if (total := max(load.values()) + LOAD_COST * loads) < best_total:
            best_total, best_count = total, len(moves)
    for move in reversed(moves[best_count:]):
        for expert, source, target in move:
            target.wanted.remove(expert)
            source.wanted.add(expert)


def _best_move(
    holders: Sequence[Holder], shares: Sequence[float], load: dict[int, float]
) -> Move | None:
    """The move that lowers the busiest rank's cost most, net of its loading."""
    *others, giver = sorted(holders, key=lambda holder: load[holder.rank])
    best, best_gain = None, 0.0
    for taker in others[:TAKERS]:
        gap = load[giver.rank] - load[taker.rank]
        returnable = sorted((shares[e], e) for e in taker.wanted if giver.can_take(e))
        for given in sorted(e for e in giver.wanted if taker.can_take(e)):
            ideal = bisect_left(returnable, (shares[given] - gap / 2, 0))
            for back, returned in [(0.0, None), *returnable[max(0, ideal - 1) : ideal + 1]]:
                moved = shares[given] - back
                loads = (given not in taker.held) + (
                    returned is not None and returned not in giver.held
                )
                gain = min(moved, gap - moved) - LOAD_COST * loads
                if gain > best_gain:
                    swap = [] if returned is None else [(returned, taker, giver)]
                    best, best_gain = [(given, giver, taker), *swap], gain
    return best

"""Predicts a group's mean time to first token for a given chunk: the prompt tokens of a full batch.

Small chunks pay a step's fixed cost more often, and leave the group less capacity. Large ones hold
up every other request, which must wait for the step to end. The prediction lies between two cases:
a request that is alone in the group, and one that meets only full steps.
"""

import math

from headway.scheduler.policy.cost.arrivals import Traffic
from headway.scheduler.policy.cost.step_times import Costs

SIZES_A_DOUBLING = 4
NEARLY = 1.02  # Of chunks that are this close to the best, the largest has the most throughput.
MOST_LOAD = 0.98  # A queue's formula has no meaning at a load of 1 or more.


def best_chunk(traffic: Traffic, costs: Costs, servers: int, least: int, most: int) -> int:
    """`servers` is the number of chunks that one step computes at the cost of one."""
    sizes = math.ceil(SIZES_A_DOUBLING * math.log2(most / least))
    chunks = {round(least * 2 ** (at / SIZES_A_DOUBLING)) for at in range(sizes)} | {most}
    # These split a typical prompt evenly.
    chunks |= {math.ceil(traffic.median_tokens / parts) for parts in (1, 2, 3, 4)}
    ttfts = {
        chunk: mean_ttft(chunk, traffic, costs, servers)
        for chunk in chunks
        if least <= chunk <= most
    }
    lowest = min(ttfts.values())
    return max(chunk for chunk, ttft in ttfts.items() if ttft <= NEARLY * lowest)


def mean_ttft(chunk: int, traffic: Traffic, costs: Costs, servers: int) -> float:
    full_step = costs.seconds(chunk)
    steps = 0.0  # That a prompt takes.
    squares = 0.0  # Of their durations. A step holds up others by the square of its duration.
    for tokens, share in traffic.shares.items():
        whole, rest = divmod(tokens, chunk)
        steps += share * (whole + bool(rest))
        squares += share * (whole * full_step**2 + (costs.seconds(rest) ** 2 if rest else 0))

    alone = steps * costs.fixed + traffic.mean_tokens * costs.per_token
    among_full_steps = (0.5 + steps) * full_step
    crowding = 1 - math.exp(-traffic.per_second * squares / full_step)
    service = traffic.mean_tokens / chunk * full_step
    queue = service * _queue_length(traffic.per_second * service / servers, servers)
    return alone + crowding * (among_full_steps - alone) + queue


def _queue_length(load: float, servers: int) -> float:
    """The mean wait for a server, in service times, by Sakasegawa's approximation."""
    stable = min(load, MOST_LOAD)
    wait = math.pow(stable, math.sqrt(2 * (servers + 1)) - 1) / (2 * servers * (1 - stable))
    return wait + (load - stable) / (1 - MOST_LOAD)  # Under overload, capacity decides.

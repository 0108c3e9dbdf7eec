"""The prompts that reach a group, and the mean time to first token that a size of step gives them.

Small steps pay a step's fixed cost more often, and leave the group less capacity. Large ones hold
up every other request, which must wait for the step to end.
"""

import math
from collections import deque
from itertools import groupby
from statistics import fmean, median_high

from headway.v1.batch_pb2 import ForwardComplete

REMEMBERED = 256  # Lengths of prompts, and steps with arrivals.
# A surge shows within a few steps, once it exceeds chance by so many standard deviations.
DOUBTS = {1: 3, 24: 1.2, REMEMBERED: 0}
LEAST_SECONDS = 0.05  # A rate is never taken over less.
SIZES_A_DOUBLING = 4
NEARLY = 1.02  # Of sizes that are this close to the best, the largest has the most throughput.
MOST_LOAD = 0.96  # A queue's formula has no meaning at a load of 1 or more.
SHORT = 128  # Tokens. A longer prompt that cuts in holds the others up for too long.
COMPANY_SECONDS = 10  # After a short prompt, more are expected for so long.
MOST_MEETINGS = 0.35  # The share of long prompts among those that arrive during a long one.
MOST_CUT_INS = 0.5  # Arrivals in the time of a short prompt.
NEWEST_WEIGHT = 0.05


class Traffic:
    def __init__(self) -> None:
        # Since when, and `_count` then.
        self._arrivals = deque[tuple[float, int]](maxlen=REMEMBERED)
        self._lengths = deque[int](maxlen=REMEMBERED)
        self._known_until, self._count = math.inf, 0  # The arrivals until then.
        self._latest_short = -math.inf
        self._had_long = False  # Whether the step before had a long prompt.
        self._meetings = 0.0

    def add(self, step: ForwardComplete, now: float) -> None:
        """Its batches were formed `now`, and its arrivals came during the step before."""
        group = step.group_demand
        if group.arrivals:
            self._arrivals.append((min(self._known_until, now), self._count))
            self._count += group.arrivals
        self._lengths.extend(group.arrival_tokens)
        self._known_until = now
        for tokens in group.arrival_tokens:
            self._latest_short = now if tokens <= SHORT else self._latest_short
            self._meetings += self._had_long * NEWEST_WEIGHT * ((tokens > SHORT) - self._meetings)
        self._had_long = group.prefill_tokens > 0 or step.work.most_tokens > SHORT

    def has_had_a_short_prompt(self, now: float) -> bool:
        return now - self._latest_short < COMPANY_SECONDS

    def is_calm(self, short_seconds: float) -> bool:
        """Whether a long prompt is seldom met by another, or held up by short ones."""
        return self._meetings < MOST_MEETINGS and self.per_second * short_seconds < MOST_CUT_INS

    @property
    def per_second(self) -> float:
        def rate(steps: int, doubt: float) -> float:
            since, before = self._arrivals[-min(steps, len(self._arrivals))]
            count = self._count - before
            seconds = max(self._known_until - since, LEAST_SECONDS)
            return (count - doubt * math.sqrt(count)) / seconds

        return max(map(rate, DOUBTS, DOUBTS.values())) if self._arrivals else 0.0

    def best_tokens(self, sizes: range, fixed: float, per_token: float, ranks: int) -> int:
        """The prompt tokens of a full batch. The predicted time lies between that of a request
        that is alone in the group, and that of one that meets only full steps."""
        lengths, per_second = sorted(self._lengths) or [sizes[-1]], self.per_second
        classes = [[*alike] for _, alike in groupby(lengths, lambda n: math.frexp(n * n)[1])]
        shares = {median_high(alike): len(alike) / len(lengths) for alike in classes}
        mean = fmean(lengths)

        def mean_ttft(size: int) -> float:
            full_step = fixed + per_token * size
            service = mean / size * full_step
            load = per_second * service / ranks
            steps = 0.0  # That a prompt takes.
            squares = 0.0  # A step holds up others by the square of its duration.
            for tokens, share in shares.items():
                whole, rest = divmod(tokens, size)
                last_step = fixed + per_token * rest if rest else 0.0
                # One that shares a batch with another of its length may be cut once more.
                steps += share * (whole + bool(rest) + min(load, 1) * share * rest / size)
                squares += share * (whole * full_step**2 + last_step**2)
            alone = steps * fixed + mean * per_token
            crowding = 1 - math.exp(-per_second * squares / full_step)
            queue = service * _queue_length(load, ranks)
            return alone + crowding * ((0.5 + steps) * full_step - alone) + queue

        count = math.ceil(SIZES_A_DOUBLING * math.log2(sizes[-1] / sizes[0]))
        tried = [round(sizes[0] * 2 ** (at / SIZES_A_DOUBLING)) for at in range(count)]
        tried += [math.ceil(median_high(lengths) / parts) for parts in (1, 2, 3, 4)]  # Even parts.
        ttfts = {size: mean_ttft(size) for size in (*tried, sizes[-1]) if size in sizes}
        lowest = min(ttfts.values())
        return max(size for size, ttft in ttfts.items() if ttft <= NEARLY * lowest)


def _queue_length(load: float, servers: int) -> float:
    """The mean wait for a server, in service times, by Sakasegawa's approximation."""
    stable = min(load, MOST_LOAD)
    wait = math.pow(stable, math.sqrt(2 * (servers + 1)) - 1) / (2 * servers * (1 - stable))
    return wait + (load - stable) / (1 - MOST_LOAD)  # Under overload, capacity decides.

"""How much of its prompts a batch may hold, and how thinly a long prompt is sliced."""

import math
from bisect import bisect_right
from typing import NamedTuple

from headway.common.steps.cost import context
from headway.common.steps.limits import BUDGET_CEILING
from headway.scheduler.policy.cost.model import CostModel
from headway.scheduler.policy.cost.traffic import Traffic
from headway.scheduler.settings import Scheduling
from headway.v1.batch_pb2 import Capacity, Demand, Work

FLOOR = 32  # Prompt tokens that a batch may have, however slow steps are.
START = 64  # Before any step has been timed.
GROWTH = 8  # A step has at most so many times the tokens, or the context, of a timed one.
PLAN_SECONDS = 0.25  # How long the best size is kept. Finding it takes about a millisecond.

LEAST_SLICE_SECONDS = 0.02
SLICED_STEP = 0.7  # Of a short prompt's time. One that waits for all of it takes under twice that.
LONG_SLICES = 2
# A slice lasts at least so many times what a further step costs: its gap, and its streams.
GAPS_ALONE, GAPS_IN_COMPANY = 60, 8
STREAMS, STREAMS_IF_CONTESTED = 1.8, 0.6


class Plan(NamedTuple):
    """For the prompts of one batch. Times are for going through all the layers."""

    tokens: int
    seconds: float
    per_token: float
    per_position: float
    reading: float  # Of the weights that the group's streams leave unread.
    slice_seconds: float
    long_seconds: float  # A prompt that takes longer than this is *long*.
    chunk_seconds: float
    chunk_tokens: int  # For one long prompt.
    is_contested: bool  # If so, all the prompts of a tenant with a backlog count as long.

    def cost(self, start: int, tokens: int) -> float:
        return self.per_token * tokens + self.per_position * context(start, tokens)

    def fitting(self, start: int, tokens: int, seconds: float, least: int = FLOOR) -> int:
        """How many of these tokens take no longer than that, but no fewer than the `least`."""
        in_time = bisect_right(range(1, tokens + 1), seconds, key=lambda n: self.cost(start, n))
        return max(in_time, min(least, tokens))


class Budget:
    """Sizes steps for the lowest mean time to first token, unless flags say otherwise. It goes by
    what the whole group has had, and not by its own queue: a step lasts as long as its largest
    batch, so all ranks must choose alike."""

    def __init__(self, settings: Scheduling, model: CostModel, capacity: Capacity) -> None:
        self._settings = settings
        self._model = model
        self._capacity = capacity
        self.traffic = Traffic()
        self._best, self._best_of, self._expires = FLOOR, 0, 0.0  # Of at most so many tokens.

    def plan(self, own: Demand, streams_context: int, now: float) -> Plan:
        """`own` has the streams of the coming batch, and the prompts that it could take."""
        settings, model, cost = self._settings, self._model, self._model.cost()
        group, capacity = model.latest.group_demand, self._capacity
        work = model.work(own.decoding, streams_context, model.peers.decoding)
        streams = cost.seconds(work)
        reading = cost.seconds(Work(layers=1 - work.layers, experts=1 - work.experts))
        sharers = 1 + (model.peers.prefilling_ranks if group.prefill_tokens else 0)
        # Helpers need the keys and values anew for each chunk, so a lone prompt's chunks grow with
        # them. But not if they may get work of their own, or if some layers stay with the owner.
        has_company = bool(streams) or self.traffic.has_had_a_short_prompt(now)
        has_company |= bool(model.peers.prefilling_ranks)
        team = 1 if has_company or capacity.state_slots else 1 + model.latest.helpers
        token_us = cost.token_us / team + cost.shared_token_us * sharers / model.latest.ranks
        per_token = token_us / 1e6
        longest = (settings.target_step_ms or settings.max_step_ms) / 1e3 - model.gap - streams
        longest = max(longest, 1e-6)
        is_contested = bool(own.contested_ranks or group.contested_ranks)
        aim, chunk_seconds = self._slicing(streams, reading, longest, now, contested=is_contested)
        # Until longer contexts have been timed, their arithmetic says what they cost at least.
        untimed = min(aim, longest) / (GROWTH * model.most_context + 1)
        least = min(untimed, per_token * capacity.position_share)
        per_position = max(cost.context_ns / 1e9 / team, least)

        known = max(START, model.most_tokens) * (GROWTH if model.most_tokens else 1)
        ceiling, seconds = BUDGET_CEILING - own.decoding, longest - reading
        tokens = max(FLOOR, round(min(seconds / per_token, known, ceiling)))
        if not settings.target_step_ms and model.most_tokens:
            tokens = self._quickest(tokens, model.gap + streams + reading, own.prefill_tokens, now)
        chunk = round(min(known * capacity.layers, ceiling)) if chunk_seconds > aim else tokens
        if settings.max_step_tokens:
            tokens = chunk = settings.max_step_tokens - own.decoding
            seconds = chunk_seconds = math.inf
        return Plan(
            tokens=tokens,
            seconds=seconds,
            per_token=per_token,
            per_position=per_position,
            reading=reading,
            slice_seconds=aim,
            # A prompt is no longer for the share of the cores that its peers take.
            long_seconds=LONG_SLICES * aim * (1 if model.are_ranks_apart else sharers),
            chunk_seconds=chunk_seconds - reading,
            chunk_tokens=chunk,
            is_contested=is_contested,
        )

    def _slicing(
        self, streams: float, reading: float, longest: float, now: float, *, contested: bool
    ) -> tuple[float, float]:
        """The time of a slice, and of a chunk. A chunk leaves room for the thinnest slices."""
        settings, model, cost = self._settings, self._model, self._model.cost()
        if settings.slice_ms:
            aim = min(settings.slice_ms / 1e3, longest)
            return aim, aim * self._capacity.layers
        if settings.slice_ms == 0 or settings.target_step_ms or not model.most_tokens:
            return math.inf, math.inf
        short = cost.seconds(model.work(FLOOR))
        thinnest = max(SLICED_STEP * short - streams, LEAST_SLICE_SECONDS)
        is_calm = streams < short / 2 and self.traffic.is_calm(short)
        # Ranks with a device each must line their slices up, and so wait for one another.
        slices = 1 if model.are_ranks_apart and not is_calm else self._capacity.layers
        if contested:
            repeated = reading if slices == 1 else 0  # In every step.
            least = repeated + STREAMS_IF_CONTESTED * (streams + repeated)
            aim = min(max(thinnest, least), longest)
            return aim, aim * slices
        has_company = streams or self.traffic.has_had_a_short_prompt(now)
        # Once the streams take as long as a short prompt, thin slices would only slow everybody.
        for_streams = STREAMS * streams * short / (short - streams) if streams < short else math.inf
        least = max(for_streams, model.gap * (GAPS_IN_COMPANY if has_company else GAPS_ALONE))
        aim = max(thinnest, least * max(1, model.latest.group_demand.prompts))
        if slices == 1 or for_streams >= longest:
            return math.inf, math.inf
        return min(aim, longest), min(max(thinnest, for_streams), longest) * slices

    def _quickest(self, most: int, fixed: float, waiting: int, now: float) -> int:
        """The best size is for steady traffic. A backlog is cleared sooner by a multiple of it."""
        latest, cost = self._model.latest, self._model.cost()
        per_token = (cost.token_us + cost.shared_token_us) / 1e6
        if now >= self._expires or most > 2 * self._best_of:
            sizes = range(FLOOR, most + 1)
            self._best = self.traffic.best_tokens(sizes, fixed, per_token, latest.ranks)
            self._best_of, self._expires = most, now + PLAN_SECONDS
        if self._model.peers.prefilling_ranks:
            waiting = latest.group_demand.prefill_tokens // latest.group_demand.prefilling_ranks
        # The waiting prompts end soonest, on average, with steps of this many tokens.
        for_backlog = math.sqrt(waiting * fixed / per_token)
        return min(self._best * max(1, round(for_backlog / self._best)), most)

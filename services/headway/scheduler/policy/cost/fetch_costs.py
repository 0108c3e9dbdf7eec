"""Whether fetching a prefix is quicker than computing it, by what each has taken lately."""

import math
from typing import Literal

from headway.scheduler.policy.cost.step_times import Costs, StepTimes
from headway.v1.batch_pb2 import ForwardComplete

TRUSTED_SECONDS = 60.0  # After this long unused, a source is tried again, however slow it was.
UNTIMED_TOKEN_SECONDS = 0.005  # To compute a token, before any step has been timed.
MIN_LIMIT_SECONDS, MAX_LIMIT_SECONDS = 2.0, 120.0


class FetchCosts:
    """A fetch, like a step, has a fixed cost and a cost for each token. A `source` is the name
    of a kind of Source."""

    def __init__(self, mode: Literal["auto", "always", "never"]) -> None:
        self._mode = mode
        self._steps = StepTimes()
        self._fetches: dict[str, StepTimes] = {}
        self._expires: dict[str, float] = {}
        self.peer_ratio = math.inf if mode == "never" else 0.0  # Load.fetch_cost.

    def observe_step(self, result: ForwardComplete) -> None:
        self._steps.observe(result.group_token_counts, result.seconds)

    def observe_fetch(self, source: str, tokens: int, seconds: float, now: float) -> None:
        """One that brought nothing tells of a fault, and not of a rate."""
        if not tokens:
            return
        if self._measured(source, now) is None:
            self._fetches[source] = StepTimes()
        self._fetches[source].observe([tokens], seconds)
        self._expires[source] = now + TRUSTED_SECONDS
        fetching, computing = self._measured("peer", now), self._steps.fit()
        if fetching is not None and computing is not None:
            self.peer_ratio = fetching.per_token / computing.per_token

    def pays(self, source: str, tokens: int, now: float) -> bool:
        if self._mode != "auto":
            return self._mode == "always"
        if (fetching := self._measured(source, now)) is None:
            return True
        return fetching.seconds(tokens) < self._computing_seconds(tokens)

    def limit_seconds(self, tokens: int) -> float:
        """A fetch is given up once it has taken as long as computing would."""
        return min(max(self._computing_seconds(tokens), MIN_LIMIT_SECONDS), MAX_LIMIT_SECONDS)

    def _measured(self, source: str, now: float) -> Costs | None:
        if source not in self._expires or now >= self._expires[source]:
            return None
        return self._fetches[source].fit()

    def _computing_seconds(self, tokens: int) -> float:
        costs = self._steps.fit()
        return tokens * (UNTIMED_TOKEN_SECONDS if costs is None else costs.per_token)

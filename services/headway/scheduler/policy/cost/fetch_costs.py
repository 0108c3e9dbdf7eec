"""Whether fetching a prefix is quicker than computing it, by what each has taken lately."""

import math

from headway.common.steps.cost import context
from headway.common.steps.limits import BUDGET_CEILING
from headway.scheduler.policy.cost.fit import Fit
from headway.scheduler.policy.cost.model import CostModel
from headway.scheduler.settings import Scheduling

TRUSTED_SECONDS = 60.0  # After this long unused, a source is tried again, however slow it was.
MIN_LIMIT_SECONDS, MAX_LIMIT_SECONDS = 2.0, 120.0


class FetchCosts:
    """A fetch has a fixed cost and a cost for each token. A `source` names a kind of Source."""

    def __init__(self, settings: Scheduling, model: CostModel) -> None:
        self._mode = settings.prefix_fetch
        self._step_tokens = settings.max_step_tokens or BUDGET_CEILING
        self._model = model
        self._fetches: dict[str, Fit] = {}
        self._expires: dict[str, float] = {}
        self.peer_ratio = math.inf if self._mode == "never" else 0.0  # Load.fetch_cost.

    def observe_fetch(self, source: str, tokens: int, seconds: float, now: float) -> None:
        """One that brought nothing tells of a fault, and not of a rate."""
        if not tokens or not seconds:
            return
        if now >= self._expires.get(source, 0):
            self._fetches[source] = Fit()
        self._fetches[source].observe((1, tokens), seconds)
        self._expires[source] = now + TRUSTED_SECONDS
        if source == "peer":
            computing = self.computing_seconds(0, tokens)
            self.peer_ratio = self._fetches[source].costs()[1] * tokens / computing

    def pays(self, source: str, start: int, end: int, now: float) -> bool:
        if self._mode != "auto":
            return self._mode == "always"
        if now >= self._expires.get(source, 0):
            return True
        fixed, per_token = self._fetches[source].costs()
        return fixed + per_token * (end - start) < self.computing_seconds(start, end)

    def worth_seconds(self, start: int, end: int) -> float:
        """The time that a wait for these tokens may cost."""
        return math.inf if self._mode == "always" else self.computing_seconds(start, end)

    def limit_seconds(self, start: int, end: int) -> float:
        """A fetch is given up once it has taken as long as computing would."""
        return min(max(self.computing_seconds(start, end), MIN_LIMIT_SECONDS), MAX_LIMIT_SECONDS)

    def computing_seconds(self, start: int, end: int) -> float:
        """What these tokens of a prompt add to the step that its last one needs anyway."""
        cost, work, tokens = self._model.cost(), self._model.work, end - start
        further = tokens // self._step_tokens * (self._model.gap + cost.seconds(work(1)))
        own = cost.seconds(work(1 + tokens, context(start, tokens))) - cost.seconds(work(1))
        return own + further

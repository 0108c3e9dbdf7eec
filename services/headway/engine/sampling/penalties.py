"""A sequence's repetition, presence and frequency penalties, logit bias, bans and forced tokens."""

from array import array
from collections import Counter

from headway.engine.sampling.thought_limit import Spell, ThoughtLimit
from headway.v1.sampling_pb2 import Sampling

BANNED = -1e30  # Finite, so that a grammar which allows nothing else still gets a token.
FORCED = -BANNED


class Penalties:
    """One entry for each token that they touch, in the form that `Draws` takes.

    An entry is always worked out afresh from counts, so that a sequence which starts again after
    a preemption gets the same bits.
    """

    def __init__(
        self, sampling: Sampling, prompt: list[int], output: list[int], spell: Spell
    ) -> None:
        self.ids = array("i")
        self.factors = array("f")
        self.shifts = array("f")
        self._sampling = sampling
        self._penalised = bool(
            sampling.repetition_penalty != 1
            or sampling.presence_penalty
            or sampling.frequency_penalty
        )
        self._index: dict[int, int] = {}
        self._counts: Counter[int] = Counter()
        self._bans = [(ban.token_id, list(ban.after_token_ids), ban.until) for ban in sampling.bans]
        self._banned: set[int] = set()
        self._thought = ThoughtLimit(sampling.thought_budget, spell)
        self._forced: int | None = None
        self._output: list[int] = []
        # Whether `count` can change anything.
        self.follow_output = self._penalised or bool(
            self._bans or sampling.thought_budget.closer_token_ids
        )
        for token, bias in sampling.logit_bias.items():
            self.shifts[self._entry(token)] = bias
        if sampling.repetition_penalty != 1:
            for token in set(prompt):
                self.factors[self._entry(token)] = sampling.repetition_penalty
        self.count(*output)

    def count(self, *tokens: int) -> None:
        """Notes more output tokens."""
        for token in tokens:
            self._note(token)
        self._apply_bans()
        self._force()

    def _note(self, token: int) -> None:
        self._thought.note(token)
        if self._bans:
            self._output.append(token)
        if self._penalised:
            self._counts[token] += 1
            self.factors[self._entry(token)] = self._sampling.repetition_penalty
            self._set_shift(token)

    def _apply_bans(self) -> None:
        if not self._bans:
            return
        output = self._output
        before = self._banned
        self._banned = {
            token
            for token, after, until in self._bans
            if (not until or len(output) < until) and (not after or output[-len(after) :] == after)
        }
        for token in before ^ self._banned:
            self._set_shift(token)

    def _force(self) -> None:
        before, self._forced = self._forced, self._thought.due()
        for token in (before, self._forced):
            if token is not None:
                self._set_shift(token)

    def _set_shift(self, token: int) -> None:
        sampling, count = self._sampling, self._counts[token]
        penalty = sampling.presence_penalty + sampling.frequency_penalty * count if count else 0.0
        shift = sampling.logit_bias.get(token, 0.0) - penalty
        shift = BANNED if token in self._banned else shift
        self.shifts[self._entry(token)] = FORCED if token == self._forced else shift

    def _entry(self, token: int) -> int:
        if token not in self._index:
            self._index[token] = len(self.ids)
            self.ids.append(token)
            self.factors.append(1.0)
            self.shifts.append(0.0)
        return self._index[token]

"""What a worker remembers of a request between steps, so that batches carry only changes."""

from array import array
from collections import Counter

from headway.v1.common_pb2 import Sampling
from headway.v1.worker_pb2 import Admission
from headway.worker.guides import Guide


class Edits:
    """Penalties and biases, as one entry for each token they touch.

    An entry is always worked out afresh from counts, so that a sequence which starts again after
    a preemption gets the same bits.
    """

    def __init__(self, sampling: Sampling, prompt: list[int], output: list[int]) -> None:
        self.ids, self.penalties, self.shifts = array("i"), array("f"), array("f")
        self._sampling = sampling
        self._penalised = bool(
            sampling.repetition_penalty != 1
            or sampling.presence_penalty
            or sampling.frequency_penalty
        )
        self._index: dict[int, int] = {}
        self._counts: Counter[int] = Counter()
        for token, bias in sampling.logit_bias.items():
            self.shifts[self._entry(token)] = bias
        if sampling.repetition_penalty != 1:
            for token in set(prompt):
                self.penalties[self._entry(token)] = sampling.repetition_penalty
        for token in output:
            self.count(token)

    def count(self, token: int) -> None:
        """Notes one more output token."""
        if not self._penalised:
            return
        sampling, entry = self._sampling, self._entry(token)
        self._counts[token] += 1
        penalty = sampling.presence_penalty + sampling.frequency_penalty * self._counts[token]
        self.penalties[entry] = sampling.repetition_penalty
        self.shifts[entry] = sampling.logit_bias.get(token, 0.0) - penalty

    def _entry(self, token: int) -> int:
        if token not in self._index:
            self._index[token] = len(self.ids)
            self.ids.append(token)
            self.penalties.append(1.0)
            self.shifts.append(0.0)
        return self._index[token]


class Sequence:
    """Its keys and values are in `blocks` for the first `computed` of `tokens`."""

    def __init__(self, admission: Admission, guide: Guide | None) -> None:
        self.id, self.guide = admission.id, guide
        self.tokens = list(admission.token_ids)
        self.computed = admission.computed
        self.blocks = array("i", admission.block_ids)
        sampling = Sampling()
        sampling.CopyFrom(admission.sampling)  # A view would keep the whole batch alive.
        length = admission.prompt_length
        self.edits = Edits(sampling, self.tokens[:length], self.tokens[length:])
        self.filters = (sampling.temperature, sampling.top_p, sampling.min_p, sampling.top_k)
        self.seed = sampling.seed
        self.alternatives = sampling.logprobs if sampling.HasField("logprobs") else -1
        self.prompt_alternatives = sampling.prompt_logprobs
        # The positions whose logits score the prompt's next token.
        scoring = sampling.HasField("prompt_logprobs")
        self.to_score = range(admission.scored, length - 1 if scoring else 0)

    def append(self, token: int) -> None:
        self.tokens.append(token)
        self.edits.count(token)
        if self.guide is not None:
            self.guide.advance(token)

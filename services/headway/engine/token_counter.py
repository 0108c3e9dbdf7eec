"""Stands in for a model: it knows when each sequence would draw a token, and nothing else."""

from headway.engine.step import Step
from headway.v1.batch_pb2 import ForwardComplete


class TokenCounter:
    def __init__(self, token: int) -> None:
        """Every sequence draws `token`, every time."""
        self._token = token
        self._remaining: dict[int, int] = {}  # By sequence: tokens to compute before it draws.

    def run(self, step: Step) -> ForwardComplete:
        """For a step that has completed."""
        batch, result = step.batch, step.new_result()
        if batch.step == 1:  # Of a session.
            self._remaining.clear()
        for sequence in batch.released:
            del self._remaining[sequence]
        for admission in batch.admitted:
            self._remaining[admission.id] = len(admission.token_ids) - admission.computed
        for sequence, count in zip(batch.sequence_ids, batch.token_counts, strict=True):
            self._remaining[sequence] -= count
            if not self._remaining[sequence]:
                self._remaining[sequence] = 1
                result.outcomes.add(sequence_id=sequence, token_id=self._token)
        return result

"""Stands in for a model: it knows when each sequence would draw a token, and nothing else."""

from headway.v1.batch_pb2 import Batch, ForwardComplete


class TokenCounter:
    def __init__(self, token: int) -> None:
        """Every sequence draws `token`, every time."""
        self._token = token
        self._remaining: dict[int, int] = {}  # By sequence: tokens to compute before it draws.

    def run(self, batch: Batch, result: ForwardComplete, layers: int) -> ForwardComplete:
        """Adds the outcomes to the result of a step that has completed."""
        if batch.step == 1:  # Of a session.
            self._remaining.clear()
        for sequence in batch.released:
            del self._remaining[sequence]
        for admission in batch.admitted:
            self._remaining[admission.id] = len(admission.token_ids) - admission.computed
        counts = [*zip(batch.sequence_ids, batch.token_counts, strict=True)]
        if result.slice_put_off or batch.slice.end_layer < layers:
            del counts[len(counts) - batch.slice.sequences :]
        for sequence, count in counts:
            self._remaining[sequence] -= count
            if not self._remaining[sequence]:
                self._remaining[sequence] = 1
                result.outcomes.add(sequence_id=sequence, token_id=self._token)
        return result

"""Ends a thought that has used up its budget of tokens."""

from headway.v1.common_pb2 import ThoughtBudget


class ThoughtLimit:
    def __init__(self, budget: ThoughtBudget) -> None:
        self._opener = list(budget.opener_token_ids)
        self._closer = list(budget.closer_token_ids)
        self._free_tokens = max(budget.tokens - len(self._closer), len(self._opener))
        self._output: list[int] = []
        self._is_over = not self._closer  # The thought has ended, or none was begun.

    def note(self, token: int) -> None:
        if self._is_over:
            return
        output = self._output
        output.append(token)
        if len(output) <= len(self._opener):
            self._is_over = token != self._opener[len(output) - 1]
        else:
            self._is_over = output[-len(self._closer) :] == self._closer

    def due(self) -> int | None:
        """The token that must come next, if one must."""
        output, closer = self._output, self._closer
        if self._is_over or len(output) < self._free_tokens:
            return None
        written = (count for count in range(1, len(closer)) if output[-count:] == closer[:count])
        return closer[max(written, default=0)]

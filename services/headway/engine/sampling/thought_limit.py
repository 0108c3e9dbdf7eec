"""Ends a thought that has used up its budget of tokens."""

from collections.abc import Callable

from headway.v1.sampling_pb2 import ThoughtBudget

Spell = Callable[[list[int]], bytes]


class ThoughtLimit:
    """It finds the markers by their text, as the router does."""

    def __init__(self, budget: ThoughtBudget, spell: Spell) -> None:
        """`spell` may give a special token any name that no text has."""
        self._spell = spell
        self._closer = list(budget.closer_token_ids)
        self._free_tokens = budget.tokens - len(self._closer)
        self._openers = (spell([*budget.opener_token_ids]).lstrip(), budget.opener.encode())
        self._closers = (spell(self._closer), budget.closer.encode())
        self._output: list[int] = []
        self._text = b""  # The end of the output, as far back as a marker could begin.
        self._is_open = not budget.opener_token_ids
        self._is_over = not self._closer  # The thought has ended, or none was begun.

    def note(self, token: int) -> None:
        if self._is_over:
            return
        self._output.append(token)
        text = self._text + self._spell([token])
        if not self._is_open:
            text = text.lstrip()
            self._is_open = text.startswith(self._openers)
        if self._is_open:
            self._is_over = any(closer in text for closer in self._closers)
            self._text = text[-max(map(len, self._closers)) :]
        else:
            self._is_over = not any(opener.startswith(text) for opener in self._openers)
            self._text = text

    def due(self) -> int | None:
        """The token that must come next, if one must."""
        output, closer = self._output, self._closer
        if self._is_over or not self._is_open or len(output) < self._free_tokens:
            return None
        written = (count for count in range(1, len(closer)) if output[-count:] == closer[:count])
        return closer[max(written, default=0)]

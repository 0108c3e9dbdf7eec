"""How many tokens a batch may hold."""

from collections.abc import Sequence

FLOOR = 32  # Prefill tokens that board however slow steps are.
CEILING = 8192
_START = 64


class StepBudget:
    """Either pinned, or fitted so that a full step takes about `target_seconds`.

    It estimates how many tokens the whole group gets through in the target time. Scaling a step's
    tokens by target / duration never overshoots while cost per token falls with size, and settles
    where the duration meets the target, whatever a step's fixed cost is.
    """

    def __init__(self, pinned: int | None, target_seconds: float) -> None:
        self.pinned = pinned
        self._target = target_seconds
        self._group_tokens = float(_START)
        self._ranks = 1
        self._peer_tokens = 0

    def tokens(self, decoding: int) -> int:
        if self.pinned:
            return self.pinned
        # Take what the peers left last time, and at least an equal share, so that all can claim it.
        share = max(self._group_tokens - self._peer_tokens, self._group_tokens / self._ranks)
        return max(min(int(share), CEILING), decoding + FLOOR)

    def observe(self, own: int, group: Sequence[int], seconds: float) -> None:
        total = sum(group)
        self._ranks, self._peer_tokens = max(len(group), 1), total - own
        if total <= 0 or seconds <= 0:
            return
        reach = min(total * self._target / seconds, CEILING * self._ranks)
        # A small, quick step is mostly fixed cost: it can raise the estimate, but not lower it.
        if reach > self._group_tokens or 2 * total >= self._group_tokens or seconds > self._target:
            self._group_tokens += (reach - self._group_tokens) / 2

"""Which rank gets a request. No I/O or clock."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass
class Load:
    """What this router has sent to one rank and not yet seen the end of."""

    prefill_tokens: int = 0
    requests: int = 0
    last_turn: int = 0


class Balancer:
    """A group's step lasts as long as its fullest rank, so it balances tokens. Ties take turns."""

    def __init__(self) -> None:
        self._turn = 0

    def choose(self, loads: Sequence[Load]) -> int:
        self._turn += 1
        index = min(
            range(len(loads)),
            key=lambda i: (loads[i].prefill_tokens + loads[i].requests, loads[i].last_turn),
        )
        loads[index].last_turn = self._turn
        return index

from dataclasses import dataclass

from headway.common.options import option
from headway.worker.settings import MAX_RANKS


@dataclass(frozen=True)
class Shape:
    """How many ranks `headway serve` starts."""

    ranks: int | None = option(
        None, "Ranks in each group. Default: one for each CPU socket.", min=1, max=MAX_RANKS
    )
    groups: int = option(1, "Independent groups behind the router.", min=1, max=64)

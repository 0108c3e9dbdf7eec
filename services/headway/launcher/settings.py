from dataclasses import dataclass

from headway.common.network.settings import Links, Observing
from headway.common.options import option
from headway.common.steps.cost import StepCost
from headway.common.steps.limits import MAX_RANKS
from headway.engine.settings import Compute
from headway.router.settings import Listening, Presenting, Routing
from headway.scheduler.settings import Scheduling
from headway.worker.settings import Storing


@dataclass(frozen=True)
class Settings:
    """What `serve` passes on to its children."""

    listening: Listening
    presenting: Presenting
    routing: Routing
    scheduling: Scheduling
    compute: Compute
    storing: Storing
    cost: StepCost
    links: Links
    observing: Observing


@dataclass(frozen=True)
class Shape:
    """What `headway serve` starts, and how often."""

    ranks: int | None = option(
        None,
        "Ranks in each group. Default: the fewest GPUs that hold the model, or one for each NUMA "
        "node. With --groups, the GPUs or nodes are divided among the groups.",
        min=1,
        max=MAX_RANKS,
    )
    groups: int | None = option(
        None,
        "Independent groups behind the router. Default: as many as the GPUs hold, or 1 if ranks "
        "are given.",
        min=1,
        max=64,
    )
    prefill_ranks: int | None = option(
        None, "In place of each group, a prefill group of this size.", min=1, max=MAX_RANKS
    )
    decode_ranks: int | None = option(
        None, "And a decode group of this size.", min=1, max=MAX_RANKS
    )
    max_restarts: int = option(
        20, "How often in a row a service is started again before `serve` gives up.", min=0
    )

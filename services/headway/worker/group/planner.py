"""Works out each round's plan, on a thread beside the forward pass."""

import time
from contextlib import suppress

from headway.worker.group.placement.plan import make_plan
from headway.worker.group.shared import SharedMember

# Planning is pure Python, and a step needs the GIL after each kernel. So while steps can run, the
# planner rests after each burst, for so many times as long.
BURST_SECONDS = 0.0005
REST = 4


class _OutdatedError(Exception):
    """Another round has begun."""


def plan_next_round(shared: SharedMember, spares: int) -> None:
    """Waits for a round's proposals, and works out their plan without the lock."""
    member = shared.member
    proposals = shared.wait_for(lambda: member.rounds.to_plan)
    rested = time.monotonic()

    def pause() -> None:
        nonlocal rested
        if member.rounds.to_plan is not proposals:
            raise _OutdatedError
        burst = time.monotonic() - rested
        if burst >= BURST_SECONDS and member.lockstep.epoch:
            time.sleep(REST * burst)
            rested = time.monotonic()

    with suppress(_OutdatedError):
        plan = make_plan(proposals, member.holdings.experts, spares, pause)
        with shared:
            member.end_planning(proposals, plan)

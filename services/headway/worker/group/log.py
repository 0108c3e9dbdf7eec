"""What a worker logs about its group."""

import logging

from headway.common.service.process import DETAIL
from headway.worker.group.member import Member
from headway.worker.group.placement.balance import START_ABOVE
from headway.worker.group.placement.plan import Plan

log = logging.getLogger(__name__)


class GroupLog:
    def __init__(self) -> None:
        self._plan: Plan | None = None
        self._text = ""

    def follow(self, member: Member) -> None:
        if (plan := member.plan) is None:
            return
        level, text = logging.WARNING, f"no step can run: {member.cause}"
        if plan.placement is not None and len(plan.placement.members) == member.ranks:
            level, text = logging.INFO if self._text else DETAIL, "the group is whole"
        elif plan.placement is not None:
            absences = member.absences() or "a rank has handed its experts over"
            text = f"the group goes on with ranks {list(plan.placement.members)}: {absences}"
        if text != self._text:
            log.log(level, "%s", text)
        is_uneven = plan is not self._plan and plan.imbalance > START_ABOVE
        if is_uneven and (count := member.holdings.lacking):
            cause = f"the busiest rank has {plan.imbalance:.2f} times the mean load"
            log.log(DETAIL, "%s; this one has %d experts to load", cause, count)
        self._plan = plan
        self._text = text

"""What a router knows of a rank's load and its prefix cache. No I/O or clock."""

from collections import deque
from typing import NamedTuple

from headway.common.shares import Claimant, Shares
from headway.v1.scheduler_pb2 import RankStatus, ServeResponse


class Unseen(NamedTuple):
    """A submission that the rank's status does not yet take account of."""

    id: int
    tokens: int  # To compute.
    tenant: str
    weight: float


class RankView:
    """A rank as it last described itself, plus what this router has sent it since."""

    def __init__(self) -> None:
        self.status = RankStatus()
        self.fingerprint = b""
        self.cached: set[int] = set()
        self.last_turn = 0
        self._unseen: deque[Unseen] = deque()
        self._unseen_tokens = 0
        self.waiting = Shares()  # Whose requests are in its queue.
        self._recount()

    def is_full_for(self, claimant: Claimant) -> bool:
        return not (self.room or self.waiting.owed(self.info.max_queue, claimant))

    def sent(self, submission_id: int, tokens: int, tenant: str = "", weight: float = 1) -> None:
        self._unseen.append(Unseen(submission_id, tokens, tenant, weight))
        self._unseen_tokens += tokens
        self.waiting.add(tenant, 1, weight)
        self._recount()

    def update(self, response: ServeResponse) -> None:
        self.status = response.status
        # As bytes: a view would keep a whole message alive.
        self.fingerprint = self.status.info.worker.fingerprint.SerializeToString()
        while self._unseen and self._unseen[0].id <= response.last_submission:
            self._unseen_tokens -= self._unseen.popleft().tokens
        self.waiting = Shares((one.tenant, 1, one.weight) for one in self._unseen)
        for tenant, part in self.status.load.tenants.items():
            self.waiting.add(tenant, part.requests, part.weight)
        if response.HasField("cache"):
            if response.cache.cleared:
                self.cached.clear()
            self.cached.difference_update(response.cache.evicted)
            self.cached.update(response.cache.stored)
        self._recount()

    def mark_lost(self) -> None:
        """Its counters and labels stay, for the metrics."""
        self.status.ClearField("load")
        self.status.membership.ranks = 0
        self._unseen.clear()
        self.waiting = Shares()
        self._unseen_tokens = 0
        self._recount()

    def _recount(self) -> None:
        """Every choice reads these of every rank, and a message's fields are slow to read."""
        info, load = self.status.info, self.status.load
        self.info = info
        worker = info.worker
        waiting = load.requests_waiting + len(self._unseen)
        self.epoch = self.status.membership.epoch
        self.block_size = worker.fingerprint.block_size
        self.prefix_address = worker.address if info.lends_prefixes else ""
        self.fetch_cost = load.fetch_cost
        self.requests = waiting + load.requests_running
        self.room = max(0, info.max_queue - waiting)  # Free places in its queue.
        self.free_tokens = (worker.capacity.kv_blocks - load.kv_blocks_in_use) * self.block_size
        self.backlog = load.backlog_tokens + self._unseen_tokens
        self.step_tokens = min(self.backlog, load.step_token_budget or self.backlog)
        # Committed steps end for a whole group at once: only the rest sets its ranks apart.
        self.queued = max(0, load.backlog_tokens - load.committed_tokens) + self._unseen_tokens

"""What a new request waits for to get its prefix, and the answers to peers that ask for one."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from headway.common.steps.block_hash import MIN_SHARED_TOKENS
from headway.scheduler.policy.cache.block_manager import BlockManager
from headway.scheduler.policy.cost.fetch_costs import FetchCosts
from headway.scheduler.policy.prefixes.transfers import Transfers
from headway.scheduler.policy.request import Request
from headway.v1.transfer_pb2 import Find, Found, Inquiry
from headway.v1.worker_pb2 import CommandRequest

Waiter = TypeVar("Waiter", bound=Request | Inquiry)


@dataclass(slots=True)
class Wait(Generic[Waiter]):
    waiter: Waiter
    leader: Request  # The waiter itself, while the worker looks for its prefix elsewhere.
    start: int  # The positions that the leader is to bring.
    end: int
    since: float = math.inf  # The first batch that the waiter could have been in.
    due: float = 0.0  # When to look at the leader's progress again.


class Waits:
    """A block's *leader* is the request that last set out to compute or fetch it. Another request,
    or a peer, *follows* the leader, and holds no blocks meanwhile. It gives up once it has lost as
    much time as computing the prefix would take. The leader's work on that prefix is no loss."""

    def __init__(
        self,
        blocks: BlockManager,
        transfers: Transfers,
        costs: FetchCosts,
        command: Callable[[CommandRequest], None],
        has_store: bool,
        overdue_seconds: float,
    ) -> None:
        self._blocks = blocks
        self._transfers = transfers
        self._costs = costs
        self._command = command
        self._has_store = has_store
        self._overdue_seconds = overdue_seconds
        self._size = blocks.block_size
        self._leaders: dict[int, Request] = {}
        self._leader_of: dict[bytes, Request] = {}  # By block.
        self.requests: dict[int, Wait[Request]] = {}
        self._peers: dict[int, Wait[Inquiry]] = {}

    @property
    def backlog(self) -> int:
        """The tokens that the requests are likely to compute."""
        return sum(len(wait.waiter.tokens) - wait.end for wait in self.requests.values())

    @property
    def next_due(self) -> float:
        dues = (wait.due for waits in (self.requests, self._peers) for wait in waits.values())
        return min(dues, default=math.inf)

    def begin(self, request: Request, now: float, given_up: Wait[Request] | None = None) -> bool:
        """Returns whether it joins the queue at once."""
        if request.is_taken_over or len(request.tokens) < MIN_SHARED_TOKENS:
            return True
        hashes = self._blocks.reusable_hashes(request)
        if given_up is None and (wait := self._behind_leader(request, hashes)):
            self._follow(wait, self.requests)
        else:
            self.lead(request)
            arriving = self._transfers.arriving
            late = given_up.end if given_up and given_up.leader.id in arriving else 0
            self._look_elsewhere(request, hashes, late, now)
        return request.id not in self.requests

    def steps_aside(self, request: Request) -> bool:
        """At its turn in the queue, it follows a leader that has got its blocks meanwhile."""
        if request.drawn or request.is_taken_over:
            return False
        wait = self._behind_leader(request, self._blocks.reusable_hashes(request))
        if wait is not None and wait.leader.blocks:
            self._follow(wait, self.requests)
        else:
            self.lead(request)
        return request.id in self.requests

    def lead(self, request: Request) -> None:
        if not request.drawn:
            self._leaders[request.id] = request
            ahead = request.hashes[request.computed // self._size :]
            self._leader_of |= dict.fromkeys(ahead, request)

    def forget(self, request_id: int) -> None:
        """It waits and leads no longer."""
        self.requests.pop(request_id, None)
        if (leader := self._leaders.pop(request_id, None)) is not None:
            for digest in leader.hashes:
                if self._leader_of.get(digest) is leader:
                    del self._leader_of[digest]

    def on_found(self, found: Found, now: float) -> Request | None:
        """Returns the request, which joins the queue, unless it has been cancelled or given up."""
        if (wait := self.requests.get(found.id)) is None or wait.leader is not wait.waiter:
            return None
        request = self.requests.pop(found.id).waiter
        hashes = self._blocks.reusable_hashes(request)
        start, end = self._blocks.longest_hit(hashes) * self._size, found.blocks * self._size
        source = found.source.WhichOneof("kind")
        if source and found.blocks <= len(hashes) and self._pays(source, start, end, now):
            request.source, request.source_tokens = found.source, end
            request.forks.add(found.blocks)
        return request

    def on_inquiry(self, inquiry: Inquiry, *, follow: bool = True) -> None:
        hashes = [*inquiry.find.hashes]
        if inquiry.HasField("fetch") and self._transfers.lend([*inquiry.fetch.hashes], inquiry.id):
            return
        if follow and inquiry.find.wait and (wait := self._behind_leader(inquiry, hashes)):
            self._follow(wait, self._peers)
        else:
            found = Found(id=inquiry.id, blocks=self._blocks.longest_hit(hashes))
            self._command(CommandRequest(answer=found))

    def end_due(self, now: float) -> list[Request]:
        """Before each batch: returns the requests that join the queue. They go before peers, whom
        they may lead."""
        ready = []
        for waits in self.requests, self._peers:
            for wait in [*waits.values()]:
                waiter, leader = wait.waiter, wait.leader
                is_over = 0 < wait.end <= leader.computed or leader.id not in self._leaders
                if not is_over and self._goes_on(wait, now):
                    continue
                del waits[waiter.id]
                if isinstance(waiter, Inquiry):
                    self.on_inquiry(waiter, follow=is_over)
                elif waiter is leader or self.begin(waiter, now, None if is_over else wait):
                    ready.append(waiter)
        return ready

    def _goes_on(self, wait: Wait[Waiter], now: float) -> bool:
        """A chunk's work counts as soon as it has begun, and a search's or a fetch's likewise."""
        if now >= wait.due:
            leader, costs = wait.leader, self._costs
            is_copying = leader.id in self.requests or leader.id in self._transfers.arriving
            reached = wait.end if is_copying else min(leader.computed + leader.chunk, wait.end)
            work = costs.limit_seconds if leader is wait.waiter else costs.computing_seconds
            loss = min(costs.worth_seconds(wait.start, wait.end), self._overdue_seconds)
            wait.since = min(wait.since, now)
            wait.due = wait.since + work(wait.start, max(wait.start, reached)) + loss
        return now < wait.due

    def _behind_leader(self, waiter: Waiter, hashes: list[bytes]) -> Wait[Waiter] | None:
        """For the leader that will bring the most of these blocks, if they are enough."""
        start = self._blocks.longest_hit(hashes) * self._size
        for end in range(len(hashes) * self._size, start + MIN_SHARED_TOKENS - 1, -self._size):
            leader = self._leader_of.get(hashes[end // self._size - 1])
            if leader is not None and leader is not waiter:
                wait = Wait(waiter, leader, start, end)
                is_less_urgent = isinstance(waiter, Request) and leader.priority > waiter.priority
                return None if is_less_urgent or leader.computed >= end else wait
        return None

    def _follow(self, wait: Wait[Waiter], waits: dict[int, Wait[Waiter]]) -> None:
        wait.leader.forks.add(wait.end // self._size)  # So that its window or state there is kept.
        waits[wait.waiter.id] = wait

    def _look_elsewhere(self, request: Request, hashes: list[bytes], late: int, now: float) -> None:
        """A fetch of its first `late` tokens is under way, so a second one would gain nothing."""
        cached = self._blocks.longest_hit(hashes)
        start, end = cached * self._size, len(hashes) * self._size
        hint, request.hint = request.hint, None
        if hint is not None and not self._pays("peer", max(start, late), hint.tokens, now):
            hint = None
        disk = self._has_store and self._pays("disk", max(start, late), end, now)
        if request.source is None and (hint is not None or disk):
            expected = min(hint.tokens, end) if hint else start
            self.requests[request.id] = Wait(request, request, start, expected)
            find = Find(id=request.id, hashes=hashes, skipped_blocks=cached, hint=hint, disk=disk)
            self._command(CommandRequest(find=find))

    def _pays(self, source: str, start: int, end: int, now: float) -> bool:
        return end - start >= MIN_SHARED_TOKENS and self._costs.pays(source, start, end, now)

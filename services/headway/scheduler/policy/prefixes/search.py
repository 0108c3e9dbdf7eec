"""Decides where a new request's prefix comes from, and answers the peers that ask for one."""

from collections.abc import Callable
from typing import NamedTuple

from headway.common.steps.block_hash import MIN_SHARED_TOKENS
from headway.scheduler.policy.cache.block_manager import BlockManager
from headway.scheduler.policy.cost.fetch_costs import FetchCosts, Source
from headway.scheduler.policy.prefixes.holds import Holds
from headway.scheduler.policy.prefixes.leaders import Lead, Leaders
from headway.scheduler.policy.queue import order
from headway.scheduler.policy.request import Request
from headway.v1.worker_pb2 import CommandRequest, Find, Found, Inquiry, InquiryAnswer

PATIENCE = 2  # A request follows a leader that is up to this many times as long as itself.


class Sources(NamedTuple):
    """Where a rank may fetch from."""

    peers: bool = False
    disk: bool = False


class _Pending(NamedTuple):
    request: Request
    tokens: int  # That it is likely to compute.
    lead: Lead | None = None  # None while the worker looks for its prefix.
    awaited_tokens: int = 0  # Of the prefix that a peer is computing for it.


class Prefixes:
    """A request whose prefix is not cached here may follow another that has the same. If not, the
    worker may look for the prefix elsewhere. The request is *pending* meanwhile: it is not in the
    queue, and holds no blocks."""

    def __init__(
        self,
        blocks: BlockManager,
        holds: Holds,
        costs: FetchCosts,
        sources: Sources,
        command: Callable[[CommandRequest], None],
    ) -> None:
        self._blocks = blocks
        self._holds = holds
        self._costs = costs
        self._sources = sources
        self._command = command
        self._size = blocks.block_size
        self.leaders = Leaders(blocks.block_size)
        self.pending: dict[int, _Pending] = {}
        self._crowded = False

    @property
    def backlog(self) -> int:
        return sum(pending.tokens for pending in self.pending.values())

    def add(self, request: Request, now: float) -> bool:
        """Returns whether it joins the queue at once."""
        if request.lease is not None or len(request.tokens) < MIN_SHARED_TOKENS:
            return True
        hashes = self._blocks.reusable_hashes(request)
        cached = self._blocks.longest_hit(hashes)
        if (len(hashes) - cached) * self._size < MIN_SHARED_TOKENS:
            return True
        lead = self.leaders.find(hashes, cached)
        if lead is not None and self._is_worth_following(lead, request, cached):
            tokens = len(request.tokens) - lead.blocks * self._size
            self.pending[request.id] = _Pending(request, tokens, lead)
            self.leaders.follow(lead, request)
            return False
        self.leaders.add(request, cached)
        return not self._look_elsewhere(request, hashes, cached, now)

    def on_found(self, found: Found, now: float) -> Request | None:
        """Returns the request, which joins the queue, unless it has been cancelled."""
        if (pending := self.pending.pop(found.id, None)) is None:
            return None
        request = pending.request
        hashes = self._blocks.reusable_hashes(request)
        gain = (found.blocks - self._blocks.longest_hit(hashes)) * self._size
        if found.blocks <= len(hashes) and self._pays(
            "peer" if found.address else "disk", gain, now
        ):
            request.found = found
            request.forks.add(found.blocks)
        return request

    def on_inquiry(self, inquiry: Inquiry) -> None:
        if inquiry.lend and self._holds.lend(inquiry):
            return
        hashes = [*inquiry.hashes]
        cached = 0 if inquiry.lend else self._blocks.longest_hit(hashes)
        lead = self.leaders.find(hashes, cached) if inquiry.wait else None
        if lead is not None and self._has_room(lead) and not self._could_wait_in_a_circle(lead):
            self.leaders.follow(lead, inquiry)
        else:
            self._command(CommandRequest(answer=InquiryAnswer(key=inquiry.key, blocks=cached)))

    def set_crowded(self, crowded: bool) -> None:
        """While requests wait for room here, no peer waits for them: it may have room itself."""
        was_crowded, self._crowded = self._crowded, crowded
        if crowded and not was_crowded:
            for inquiry in self.leaders.take_inquiries():
                self.on_inquiry(inquiry)

    def cancel(self, request_id: int) -> None:
        if (pending := self.pending.pop(request_id, None)) is None:
            return
        if pending.lead is not None:
            self.leaders.unfollow(pending.lead, pending.request)
        self.leaders.remove(pending.request)

    def resume(self, now: float) -> list[Request]:
        """The followers that now join the queue. They go before inquiries, which they may lead."""
        due = self.leaders.due
        if not due:
            return []
        self.leaders.due = []
        ready = []
        for follower in due:
            if isinstance(follower, Request) and follower.id in self.pending:
                del self.pending[follower.id]
                if self.add(follower, now):
                    ready.append(follower)
        for follower in due:
            if isinstance(follower, Inquiry):
                self.on_inquiry(follower)
        return ready

    def _is_worth_following(self, lead: Lead, request: Request, cached: int) -> bool:
        """Not if the leader's place in the queue is far behind what its own would be."""
        leader, start = lead.leader, cached * self._size
        theirs, _ = order.place(leader, len(leader.tokens) - max(leader.computed, start))
        own, _ = order.place(request, PATIENCE * (len(request.tokens) - start))
        return theirs <= own

    def _has_room(self, lead: Lead) -> bool:
        return bool(lead.leader.blocks) or not self._crowded

    def _could_wait_in_a_circle(self, lead: Lead) -> bool:
        """A chain of waits ends if each is for a shorter prefix than the one before. A worker
        waits for no more than `awaited_tokens`."""
        pending = self.pending.get(lead.leader.id)
        return pending is not None and pending.awaited_tokens >= lead.blocks * self._size

    def _look_elsewhere(
        self, request: Request, hashes: list[bytes], cached: int, now: float
    ) -> bool:
        start, end = cached * self._size, len(hashes) * self._size
        hint = request.hint if self._sources.peers else None
        if hint is not None and not self._pays("peer", hint.tokens - start, now):
            hint = None
        disk = self._sources.disk and self._pays("disk", end - start, now)
        if hint is None and not disk:
            return False
        tokens = len(request.tokens) - (min(hint.tokens, end) if hint else start)
        awaited = hint.tokens if hint and hint.computing else 0
        self.pending[request.id] = _Pending(request, tokens, awaited_tokens=awaited)
        find = Find(id=request.id, hashes=hashes, skipped_blocks=cached, hint=hint, disk=disk)
        self._command(CommandRequest(find=find))
        return True

    def _pays(self, source: Source, tokens: int, now: float) -> bool:
        return tokens >= MIN_SHARED_TOKENS and self._costs.pays(source, tokens, now)

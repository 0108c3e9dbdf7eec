"""Decides where a new request's prefix comes from, and answers the peers that ask for one."""

from collections.abc import Callable

from headway.common.steps.block_hash import MIN_SHARED_TOKENS
from headway.scheduler.policy.cache.block_manager import BlockManager
from headway.scheduler.policy.cost.fetch_costs import FetchCosts
from headway.scheduler.policy.prefixes.transfers import Transfers
from headway.scheduler.policy.prefixes.waits import Wait, Waits
from headway.scheduler.policy.queue import order
from headway.scheduler.policy.request import Request
from headway.v1.transfer_pb2 import Answer, Find, Found, Inquiry
from headway.v1.worker_pb2 import CommandRequest

PATIENCE = 2  # A request follows a leader that is up to this many times as long as itself.


class Search:
    """A request whose prefix is not cached here may follow another that has the same. If not, the
    worker may look for the prefix elsewhere. Whoever has followed a leader starts afresh."""

    def __init__(
        self,
        blocks: BlockManager,
        waits: Waits,
        transfers: Transfers,
        costs: FetchCosts,
        command: Callable[[CommandRequest], None],
        *,
        has_store: bool,
    ) -> None:
        self._blocks = blocks
        self._waits = waits
        self._transfers = transfers
        self._costs = costs
        self._command = command
        self._has_store = has_store
        self._size = blocks.block_size
        self._crowded = False

    def begin(self, request: Request, now: float) -> bool:
        """Returns whether it joins the queue at once."""
        if request.source is not None or len(request.tokens) < MIN_SHARED_TOKENS:
            return True
        hashes = self._blocks.reusable_hashes(request)
        cached = self._blocks.longest_hit(hashes)
        if (len(hashes) - cached) * self._size < MIN_SHARED_TOKENS:
            return True
        wait = self._waits.behind_leader(hashes, cached)
        if wait is None or not self._is_worth_following(wait.leader, request, cached):
            self._waits.lead(request, cached)
            wait = self._look_elsewhere(request, hashes, cached, now)
        if wait is not None:
            self._waits.add(request, wait)
        return wait is None

    def on_found(self, found: Found, now: float) -> Request | None:
        """Returns the request, which joins the queue, unless it has been cancelled."""
        if found.id not in self._waits.requests:
            return None
        request, _ = self._waits.requests.pop(found.id)
        hashes = self._blocks.reusable_hashes(request)
        gain = (found.blocks - self._blocks.longest_hit(hashes)) * self._size
        source = found.source.WhichOneof("kind")
        if source and found.blocks <= len(hashes) and self._pays(source, gain, now):
            request.source = found.source
            request.source_tokens = found.blocks * self._size
            request.forks.add(found.blocks)
        return request

    def on_inquiry(self, inquiry: Inquiry) -> None:
        if inquiry.HasField("fetch"):
            if not self._transfers.lend([*inquiry.fetch.hashes], inquiry.key):
                self._command(CommandRequest(answer=Answer(key=inquiry.key)))
            return
        hashes = [*inquiry.find.hashes]
        cached = self._blocks.longest_hit(hashes)
        wait = self._waits.behind_leader(hashes, cached) if inquiry.find.wait else None
        if wait is not None and self._may_keep_a_peer(wait):
            self._waits.add(inquiry, wait)
        else:
            self._command(CommandRequest(answer=Answer(key=inquiry.key, blocks=cached)))

    def end_waits(self, now: float) -> list[Request]:
        """Returns the followers that join the queue. They go before peers, whom they may lead."""
        ready = []
        for request, wait in [*self._waits.requests.values()]:
            if wait.leader is not request and self._waits.is_over(wait):
                del self._waits.requests[request.id]
                if self.begin(request, now):
                    ready.append(request)
        self._answer_peers()
        return ready

    def set_crowded(self, crowded: bool) -> None:
        """Whether requests are waiting for room here."""
        self._crowded = crowded
        self._answer_peers()

    def _answer_peers(self) -> None:
        for inquiry, wait in [*self._waits.peers.values()]:
            if self._waits.is_over(wait) or not self._may_keep_a_peer(wait):
                del self._waits.peers[inquiry.key]
                self.on_inquiry(inquiry)

    def _is_worth_following(self, leader: Request, request: Request, cached: int) -> bool:
        """Not if the leader's place in the queue is far behind what its own would be."""
        start = cached * self._size
        theirs, _ = order.place(leader, len(leader.tokens) - max(leader.computed, start))
        own, _ = order.place(request, PATIENCE * (len(request.tokens) - start))
        return theirs <= own

    def _may_keep_a_peer(self, wait: Wait) -> bool:
        """Not if the leader finds no room, since the peer may have some. Nor if they could wait in
        a circle: a chain of waits ends if each is for a shorter prefix than the one before."""
        leader = wait.leader
        if self._crowded and not leader.blocks:
            return False
        if leader.id not in self._waits.requests or not (leader.hint and leader.hint.computing):
            return True
        _, leaders_wait = self._waits.requests[leader.id]
        return leaders_wait.blocks < wait.blocks

    def _look_elsewhere(
        self, request: Request, hashes: list[bytes], cached: int, now: float
    ) -> Wait | None:
        start, end = cached * self._size, len(hashes) * self._size
        if request.hint is not None and not self._pays("peer", request.hint.tokens - start, now):
            request.hint = None
        hint, disk = request.hint, self._has_store and self._pays("disk", end - start, now)
        if hint is None and not disk:
            return None
        find = Find(id=request.id, hashes=hashes, skipped_blocks=cached, hint=hint, disk=disk)
        self._command(CommandRequest(find=find))
        return Wait(min(hint.tokens, end) // self._size if hint else cached, request)

    def _pays(self, source: str, tokens: int, now: float) -> bool:
        return tokens >= MIN_SHARED_TOKENS and self._costs.pays(source, tokens, now)

"""What a new request waits for to get its prefix, and the answers to peers that ask for one."""

from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

from headway.common.steps.block_hash import MIN_SHARED_TOKENS
from headway.scheduler.policy.cache.block_manager import BlockManager
from headway.scheduler.policy.cost.fetch_costs import FetchCosts
from headway.scheduler.policy.prefixes.transfers import Transfers
from headway.scheduler.policy.queue import order
from headway.scheduler.policy.request import Request
from headway.v1.transfer_pb2 import Find, Found, Inquiry
from headway.v1.worker_pb2 import CommandRequest

PATIENCE = 2  # A request follows a leader that is up to this many times as long as itself.

Waiter = TypeVar("Waiter", Request, Inquiry)


class Wait(NamedTuple, Generic[Waiter]):
    waiter: Waiter
    leader: Request
    blocks: int  # The leading ones, which it expects the leader to bring.


class Waits:
    """A *leader* is a request that will compute or fetch its prompt. Another request, or a peer,
    *follows* it until it has come past the blocks that they share, or has left, and then starts
    afresh. A leader waits too, for itself, while the worker looks for its prefix elsewhere.

    A request that waits is not in the queue, and holds no blocks.
    """

    def __init__(
        self,
        blocks: BlockManager,
        transfers: Transfers,
        costs: FetchCosts,
        command: Callable[[CommandRequest], None],
        has_store: bool,
    ) -> None:
        self._blocks = blocks
        self._transfers = transfers
        self._costs = costs
        self._command = command
        self._has_store = has_store
        self._size = blocks.block_size
        self._crowded = False
        self._leaders: dict[int, Request] = {}
        self._leader_of: dict[bytes, Request] = {}  # By block. The latest request takes it over.
        self.requests: dict[int, Wait[Request]] = {}
        self._peers: dict[int, Wait[Inquiry]] = {}

    @property
    def backlog(self) -> int:
        """The tokens that the requests are likely to compute."""
        waits = self.requests.values()
        return sum(len(wait.waiter.tokens) - wait.blocks * self._size for wait in waits)

    def begin(self, request: Request, now: float) -> bool:
        """Returns whether it joins the queue at once."""
        if request.source is not None or len(request.tokens) < MIN_SHARED_TOKENS:
            return True
        hashes = self._blocks.reusable_hashes(request)
        cached = self._blocks.longest_hit(hashes)
        if (len(hashes) - cached) * self._size < MIN_SHARED_TOKENS:
            return True
        wait = self._behind_leader(request, hashes, cached)
        if wait is not None and self._is_worth_following(wait.leader, request, cached):
            _follow(wait, self.requests)
        else:
            self._leaders[request.id] = request
            self._leader_of |= dict.fromkeys(request.hashes[cached:], request)
            self._look_elsewhere(request, hashes, cached, now)
        return request.id not in self.requests

    def on_found(self, found: Found, now: float) -> Request | None:
        """Returns the request, which joins the queue, unless it has been cancelled."""
        if (wait := self.requests.pop(found.id, None)) is None:
            return None
        request = wait.waiter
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
            if not self._transfers.lend([*inquiry.fetch.hashes], inquiry.id):
                self._command(CommandRequest(answer=Found(id=inquiry.id)))
            return
        hashes = [*inquiry.find.hashes]
        cached = self._blocks.longest_hit(hashes)
        wait = self._behind_leader(inquiry, hashes, cached) if inquiry.find.wait else None
        if wait is not None and self._may_keep_a_peer(wait):
            _follow(wait, self._peers)
        else:
            self._command(CommandRequest(answer=Found(id=inquiry.id, blocks=cached)))

    def end_due(self, now: float) -> list[Request]:
        """Returns the followers that join the queue. They go before peers, whom they may lead."""
        ready = []
        for wait in [*self.requests.values()]:
            if wait.leader is not wait.waiter and self._is_over(wait):
                del self.requests[wait.waiter.id]
                if self.begin(wait.waiter, now):
                    ready.append(wait.waiter)
        self.answer_peers(crowded=self._crowded)
        return ready

    def answer_peers(self, *, crowded: bool) -> None:
        """The rank is `crowded` while requests wait for room here."""
        self._crowded = crowded
        for wait in [*self._peers.values()]:
            if self._is_over(wait) or not self._may_keep_a_peer(wait):
                del self._peers[wait.waiter.id]
                self.on_inquiry(wait.waiter)

    def forget(self, request_id: int) -> None:
        """It waits and leads no longer."""
        self.requests.pop(request_id, None)
        if (leader := self._leaders.pop(request_id, None)) is not None:
            for digest in leader.hashes:
                if self._leader_of.get(digest) is leader:
                    del self._leader_of[digest]

    def _behind_leader(
        self, waiter: Waiter, hashes: list[bytes], cached: int
    ) -> Wait[Waiter] | None:
        """For the leader that will bring the most of these blocks, if they are enough."""
        least = cached + -(-MIN_SHARED_TOKENS // self._size)
        for blocks in range(len(hashes), least - 1, -1):
            if (leader := self._leader_of.get(hashes[blocks - 1])) is not None:
                wait = Wait(waiter, leader, blocks)
                return None if self._is_over(wait) else wait
        return None

    def _is_over(self, wait: Wait[Waiter]) -> bool:
        leader = wait.leader
        return leader.computed >= wait.blocks * self._size or leader.id not in self._leaders

    def _is_worth_following(self, leader: Request, request: Request, cached: int) -> bool:
        """Not if the leader's place in the queue is far behind what its own would be."""
        start = cached * self._size
        theirs, _ = order.place(leader, len(leader.tokens) - max(leader.computed, start))
        own, _ = order.place(request, PATIENCE * (len(request.tokens) - start))
        return theirs <= own

    def _may_keep_a_peer(self, wait: Wait[Inquiry]) -> bool:
        """Not if the leader finds no room, since the peer may have some. Nor if they could wait in
        a circle: a chain of waits ends if each is for a shorter prefix than the one before."""
        leader = wait.leader
        if self._crowded and not leader.blocks:
            return False
        waits_for_a_peer = leader.id in self.requests and leader.hint and leader.hint.computing
        return not waits_for_a_peer or self.requests[leader.id].blocks < wait.blocks

    def _look_elsewhere(
        self, request: Request, hashes: list[bytes], cached: int, now: float
    ) -> None:
        start, end = cached * self._size, len(hashes) * self._size
        if request.hint is not None and not self._pays("peer", request.hint.tokens - start, now):
            request.hint = None
        hint, disk = request.hint, self._has_store and self._pays("disk", end - start, now)
        if hint is not None or disk:
            expected = min(hint.tokens, end) // self._size if hint else cached
            self.requests[request.id] = Wait(request, request, expected)
            find = Find(id=request.id, hashes=hashes, skipped_blocks=cached, hint=hint, disk=disk)
            self._command(CommandRequest(find=find))

    def _pays(self, source: str, tokens: int, now: float) -> bool:
        return tokens >= MIN_SHARED_TOKENS and self._costs.pays(source, tokens, now)


def _follow(wait: Wait[Waiter], waits: dict[int, Wait[Waiter]]) -> None:
    wait.leader.forks.add(wait.blocks)  # So that its window or its state there is kept.
    waits[wait.waiter.id] = wait

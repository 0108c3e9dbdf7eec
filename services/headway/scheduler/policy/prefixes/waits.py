"""Who waits for a prefix, and for whom."""

from typing import NamedTuple

from headway.common.steps.block_hash import MIN_SHARED_TOKENS
from headway.scheduler.policy.request import Request
from headway.v1.transfer_pb2 import Inquiry


class Wait(NamedTuple):
    blocks: int  # The leading ones of a prefix, which it expects to get.
    leader: Request  # Who brings them.


class Waits:
    """A *leader* is a request that will compute or fetch its prompt. Another request, or a peer,
    *follows* it: it waits until the leader has come past the blocks that they share, or has left.

    While the worker looks for a leader's prefix elsewhere, that request waits for itself, until the
    worker answers. A request that waits is not in the queue, and holds no blocks.
    """

    def __init__(self, block_size: int) -> None:
        self._block_size = block_size
        self._leaders: dict[int, Request] = {}
        self._leader_of: dict[bytes, Request] = {}  # By block. The latest request takes it over.
        self.requests: dict[int, tuple[Request, Wait]] = {}
        self.peers: dict[bytes, tuple[Inquiry, Wait]] = {}

    @property
    def backlog(self) -> int:
        """The tokens that the requests are likely to compute."""
        size = self._block_size
        return sum(len(one.tokens) - wait.blocks * size for one, wait in self.requests.values())

    def lead(self, request: Request, cached: int) -> None:
        """It has `cached` blocks already."""
        self._leaders[request.id] = request
        self._leader_of |= dict.fromkeys(request.hashes[cached:], request)

    def behind_leader(self, hashes: list[bytes], cached: int) -> Wait | None:
        """For the leader that will bring the most of these blocks, if they are enough."""
        least = cached + -(-MIN_SHARED_TOKENS // self._block_size)
        for blocks in range(len(hashes), least - 1, -1):
            if (leader := self._leader_of.get(hashes[blocks - 1])) is not None:
                wait = Wait(blocks, leader)
                return None if self.is_over(wait) else wait
        return None

    def add(self, waiter: Request | Inquiry, wait: Wait) -> None:
        if wait.leader is not waiter:
            wait.leader.forks.add(wait.blocks)  # So that its window or its state there is kept.
        if isinstance(waiter, Request):
            self.requests[waiter.id] = (waiter, wait)
        else:
            self.peers[waiter.key] = (waiter, wait)

    def is_over(self, wait: Wait) -> bool:
        leader = wait.leader
        return leader.computed >= wait.blocks * self._block_size or leader.id not in self._leaders

    def forget(self, request_id: int) -> None:
        """It waits and leads no longer."""
        self.requests.pop(request_id, None)
        if (leader := self._leaders.pop(request_id, None)) is not None:
            for digest in leader.hashes:
                if self._leader_of.get(digest) is leader:
                    del self._leader_of[digest]

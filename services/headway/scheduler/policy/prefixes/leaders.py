"""Which request is about to bring a block into the cache, and who waits for it."""

from typing import NamedTuple

from headway.common.steps.block_hash import MIN_SHARED_TOKENS
from headway.scheduler.policy.request import Request
from headway.v1.worker_pb2 import Inquiry

Follower = Request | Inquiry


class Lead(NamedTuple):
    leader: Request
    blocks: int  # The leading ones that it shares with its follower.


class Leaders:
    """A *leader* is a request that will compute or fetch its prompt. A *follower* waits until the
    leader has come past the blocks that they share, or has left, and then starts afresh."""

    def __init__(self, block_size: int) -> None:
        self._block_size = block_size
        self._leader_of: dict[bytes, Request] = {}  # By block. The latest request takes it over.
        self._followers: dict[Request, list[tuple[int, Follower]]] = {}  # With Lead.blocks.
        self.due: list[Follower] = []  # Those whose wait is over. The reader takes them out.

    def add(self, request: Request, cached: int) -> None:
        """It has `cached` blocks already."""
        self._followers[request] = []
        self._leader_of |= dict.fromkeys(request.hashes[cached:], request)

    def find(self, hashes: list[bytes], cached: int) -> Lead | None:
        """The leader that will bring the most of these blocks, if that is worth a wait."""
        least = cached + -(-MIN_SHARED_TOKENS // self._block_size)
        for blocks in range(len(hashes), least - 1, -1):
            if (leader := self._leader_of.get(hashes[blocks - 1])) is not None:
                return Lead(leader, blocks) if leader.computed < blocks * self._block_size else None
        return None

    def follow(self, lead: Lead, follower: Follower) -> None:
        lead.leader.forks.add(lead.blocks)  # So that its window or its state there is kept.
        self._followers[lead.leader].append((lead.blocks, follower))

    def unfollow(self, lead: Lead, request: Request) -> None:
        if followers := self._followers.get(lead.leader):
            followers[:] = [entry for entry in followers if entry[1] is not request]

    def take_inquiries(self) -> list[Inquiry]:
        """Those whose leader has no blocks yet. They follow it no longer."""
        taken = []
        for leader, followers in self._followers.items():
            if followers and not leader.blocks:
                taken += [one for _, one in followers if isinstance(one, Inquiry)]
                followers[:] = [entry for entry in followers if isinstance(entry[1], Request)]
        return taken

    def advance(self, request: Request) -> None:
        """Its `computed` has gone on."""
        if request not in self._followers:
            return
        if request.drawn:
            self.remove(request)
            return
        done, followers = request.computed // self._block_size, self._followers[request]
        self.due += [follower for blocks, follower in followers if blocks <= done]
        followers[:] = [entry for entry in followers if entry[0] > done]

    def remove(self, request: Request) -> None:
        if (followers := self._followers.pop(request, None)) is None:
            return
        self.due += [follower for _, follower in followers]
        for digest in request.hashes:
            if self._leader_of.get(digest) is request:
                del self._leader_of[digest]

"""How workers learn each other's proposals with no coordinator. No I/O, clock or thread.

Messages between two workers arrive in order. Whoever gains or loses a link starts a new round, so
the last round after the faults stop gives everyone the same picture. Sets of ranks are bit masks.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from headway.v1.exchange_pb2 import Join, PeerMessage


@dataclass
class _Clique:
    """Ranks that all see each other."""

    ranks: int = 0
    seen_by_all: int = -1
    proposals: list[Join] = field(default_factory=list)


class Rounds:
    def __init__(self, rank: int, to_peer: Callable[[int, PeerMessage], None]) -> None:
        self._rank = rank
        self._to_peer = to_peer
        self.number = 0
        self.sees = 1 << rank  # Itself, and the peers that are linked and have loaded.
        self._proposals: dict[int, Join] = {}
        self._needed = 0  # Everyone that a proposal sees.
        self._received = 0
        self._planned = 0  # The ranks that have worked out this round's plan.

    @property
    def proposed(self) -> bool:
        return self._rank in self._proposals

    @property
    def complete(self) -> bool:
        return self.proposed and not self._needed & ~self._received

    def greet(self, peer: int) -> None:
        """Tells a linked peer that this worker has loaded."""
        self._to_peer(peer, PeerMessage(join=Join(round=self.number, rank=self._rank)))

    def start_next(self) -> None:
        self._start(self.number + 1)

    def lose(self, peer: int) -> None:
        if self.sees >> peer & 1:
            self.sees &= ~(1 << peer)
            self.start_next()

    def on_join(self, peer: int, join: Join) -> None:
        if not join.nonce:
            self.sees |= 1 << peer
            self._start(max(self.number, join.round) + 1)
            return
        if join.round > self.number:
            self._start(join.round)
        is_new = join.rank != self._rank and join.rank not in self._proposals
        if join.round == self.number and is_new:
            self._add(join)
            self._send(join, self.sees & ~_sees(join) & ~(1 << peer))

    def propose(self, join: Join) -> None:
        """Fills in the round, the rank and whom it sees."""
        join.round = self.number
        join.rank = self._rank
        join.sees = self.sees.to_bytes(-(-self.sees.bit_length() // 8), "little")
        self._add(join)
        self._send(join, self.sees)

    def announce_plan(self, ranks: Sequence[int]) -> None:
        """Tells the others of its clique that this worker has the round's plan."""
        self._planned |= 1 << self._rank
        message = PeerMessage(planned=self.number)
        for peer in ranks:
            if peer != self._rank:
                self._to_peer(peer, message)

    def on_planned(self, peer: int, number: int) -> None:
        if number == self.number:
            self._planned |= 1 << peer

    def have_planned(self, ranks: Sequence[int]) -> bool:
        return all(self._planned >> rank & 1 for rank in ranks)

    def clique(self) -> list[Join]:
        """The proposals of the ranks that this one will step with, in order of rank.

        Ranks from a larger group choose first, so a newcomer with a bad link splits no group.
        """
        cliques: list[_Clique] = []
        for join in sorted(self._proposals.values(), key=lambda one: (-one.group_size, one.rank)):
            sees = _sees(join)
            fitting = (c for c in cliques if not c.ranks & ~sees and c.seen_by_all >> join.rank & 1)
            if (clique := next(fitting, None)) is None:
                clique = _Clique()
                cliques.append(clique)
            clique.ranks |= 1 << join.rank
            clique.seen_by_all &= sees
            clique.proposals.append(join)
        own = next(clique for clique in cliques if clique.ranks >> self._rank & 1)
        return sorted(own.proposals, key=lambda one: one.rank)

    def _add(self, join: Join) -> None:
        self._proposals[join.rank] = join
        self._needed |= _sees(join)
        self._received |= 1 << join.rank

    def _send(self, join: Join, ranks: int) -> None:
        if peers := ranks & ~(1 << self._rank):
            message = PeerMessage(join=join)
            for peer in range(peers.bit_length()):
                if peers >> peer & 1:
                    self._to_peer(peer, message)

    def _start(self, number: int) -> None:
        self.number = number
        self._proposals.clear()
        self._planned = 0
        self._needed = 0
        self._received = 0


def _sees(join: Join) -> int:
    return int.from_bytes(join.sees, "little")

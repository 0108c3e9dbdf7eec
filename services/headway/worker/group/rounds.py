"""How workers learn each other's proposals with no coordinator. No I/O, clock or thread.

Messages between two workers arrive in order. Whoever gains or loses a link starts a new round, so
the last round after the faults stop gives everyone the same picture. Sets of ranks are bit masks.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from headway.v1.exchange_pb2 import PeerMessage, Proposal
from headway.worker.group.placement.plan import Plan


@dataclass
class _Clique:
    """Ranks that all see each other."""

    ranks: int = 0
    seen_by_all: int = -1
    proposals: list[Proposal] = field(default_factory=list)


class Rounds:
    """In a round, each worker proposes, works out the plan of its clique, and says so. The round
    ends for it once its whole clique has."""

    def __init__(self, rank: int, to_peer: Callable[[int, PeerMessage], None]) -> None:
        self._rank = rank
        self._to_peer = to_peer
        self.sees = 1 << rank  # Itself, and the peers that are linked and have loaded.
        self._start(0)

    def _start(self, number: int) -> None:
        self.number = number
        self._proposals: dict[int, Proposal] = {}
        self._needed = 0  # Everyone that a proposal sees, which includes its own rank.
        self.clique: list[Proposal] = []  # Once every proposal has come.
        self.plan: Plan | None = None
        self._planned = 0  # The ranks that have worked out their plan.

    @property
    def proposed(self) -> bool:
        return self._rank in self._proposals

    @property
    def to_plan(self) -> list[Proposal] | None:
        """The proposals that wait for `announce`."""
        return self.clique if self.clique and self.plan is None else None

    @property
    def agreed_plan(self) -> Plan | None:
        """Steps go on until there is one. A member that acted on its plan before the others had
        theirs would stop those steps, and keep everybody waiting for the slowest planner."""
        ranks = self.plan.ranks if self.plan else ()
        return self.plan if all(self._planned >> rank & 1 for rank in ranks) else None

    def greet(self, peer: int) -> None:
        """Tells a linked peer that this worker has loaded."""
        self._to_peer(peer, PeerMessage(loaded=self.number))

    def start_next(self) -> None:
        self._start(self.number + 1)

    def on_loaded(self, peer: int, number: int) -> None:
        self.sees |= 1 << peer
        self._start(max(self.number, number) + 1)

    def lose(self, peer: int) -> None:
        if self.sees >> peer & 1:
            self.sees &= ~(1 << peer)
            self.start_next()

    def on_proposal(self, peer: int, proposal: Proposal) -> None:
        if proposal.round > self.number:
            self._start(proposal.round)
        is_new = proposal.rank != self._rank and proposal.rank not in self._proposals
        if proposal.round == self.number and is_new:
            self._add(proposal, pass_to=self.sees & ~_sees(proposal) & ~(1 << peer))

    def propose(self, proposal: Proposal) -> None:
        """Fills in the round, the rank and whom it sees."""
        proposal.round = self.number
        proposal.rank = self._rank
        proposal.sees = self.sees.to_bytes(-(-self.sees.bit_length() // 8), "little")
        self._add(proposal, pass_to=self.sees)

    def announce(self, plan: Plan) -> None:
        """Tells the others of its clique that this worker has the round's plan."""
        self.plan = plan
        self._planned |= 1 << self._rank
        self._send(PeerMessage(planned=self.number), sum(1 << rank for rank in plan.ranks))

    def on_planned(self, peer: int, number: int) -> None:
        if number == self.number:
            self._planned |= 1 << peer

    def _add(self, proposal: Proposal, pass_to: int) -> None:
        self._proposals[proposal.rank] = proposal
        self._needed |= _sees(proposal)
        if pass_to & ~(1 << self._rank):
            self._send(PeerMessage(proposal=proposal), pass_to)
        if self.proposed and not self.clique and len(self._proposals) == self._needed.bit_count():
            self.clique = self._find_clique()

    def _send(self, message: PeerMessage, ranks: int) -> None:
        for peer in range(ranks.bit_length()):
            if ranks >> peer & 1 and peer != self._rank:
                self._to_peer(peer, message)

    def _find_clique(self) -> list[Proposal]:
        """The proposals of the ranks that this one will step with, in order of rank.

        Ranks from a larger group choose first, so a newcomer with a bad link splits no group.
        """
        cliques: list[_Clique] = []
        for one in sorted(self._proposals.values(), key=lambda one: (-one.members, one.rank)):
            sees = _sees(one)
            fitting = (c for c in cliques if not c.ranks & ~sees and c.seen_by_all >> one.rank & 1)
            if (clique := next(fitting, None)) is None:
                clique = _Clique()
                cliques.append(clique)
            clique.ranks |= 1 << one.rank
            clique.seen_by_all &= sees
            clique.proposals.append(one)
        own = next(clique for clique in cliques if clique.ranks >> self._rank & 1)
        return sorted(own.proposals, key=lambda one: one.rank)


def _sees(proposal: Proposal) -> int:
    return int.from_bytes(proposal.sees, "little")

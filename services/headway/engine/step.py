"""What a group has agreed on before its ranks run a step."""

from dataclasses import dataclass, field
from typing import NamedTuple

from headway.v1.batch_pb2 import Batch, Demand, ForwardComplete

Copies = tuple[tuple[int, int], ...]  # Of one expert: each is a rank and a slot.


class ProtocolError(Exception):
    """A peer or the scheduler sent something that the protocol rules out."""


class ExpertRoom(NamedTuple):
    """What a rank brings to the placement of its group."""

    layers: int  # Those that have experts.
    experts: int  # Of each, in the whole model.
    share: range  # Those that it loads at start-up, into its first slots.
    slots: int  # How many of each layer it has memory for.


@dataclass(frozen=True)
class Placement:
    """It is fixed for an epoch."""

    members: tuple[int, ...]
    layers: tuple[tuple[Copies, ...], ...] = ()  # Those that have experts; then by expert.

    def experts_of(self, rank: int) -> list[set[int]]:
        return [
            {expert for expert, copies in enumerate(layer) if rank in dict(copies)}
            for layer in self.layers
        ]


@dataclass(frozen=True)
class Step:
    batch: Batch
    token_counts: dict[int, int]  # Of each member, in order of rank.
    number: int = 1  # In the epoch. The batch has its own, in the session.
    placement: Placement = field(default_factory=lambda: Placement(()))
    demand: Demand = field(default_factory=Demand)  # Of the whole group.

    @property
    def tokens(self) -> int:
        """If there are none, the step is this rank's alone, and has no forward pass."""
        return sum(self.token_counts.values())

    def new_result(self) -> ForwardComplete:
        """With all that is known before the forward pass."""
        return ForwardComplete(
            session=self.batch.session,
            step=self.batch.step,
            group_token_counts=self.token_counts.values(),
            group_demand=self.demand,
        )

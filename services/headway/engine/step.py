"""What a group has agreed on before its ranks run a step."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from headway.common.steps.cost import loads_in, measure
from headway.common.steps.deals import Deal
from headway.v1.batch_pb2 import Batch, Capacity, Demand, ForwardComplete, Slice
from headway.v1.exchange_pb2 import StepHeader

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


def header_of(batch: Batch, step: int = 1) -> StepHeader:
    return StepHeader(
        step=step,
        tokens=sum(batch.token_counts) - batch.slice.tokens,
        demand=batch.demand,
        slice=batch.slice if batch.HasField("slice") else None,
        context=batch.context,
        cuts_in=batch.cuts_in,
        offer=batch.offer if batch.HasField("offer") else None,
    )


@dataclass(frozen=True)
class Step:
    batch: Batch
    headers: dict[int, StepHeader]  # Of each member, in order of rank.
    number: int = 1  # In the epoch. The batch has its own, in the session.
    placement: Placement = field(default_factory=lambda: Placement(()))
    deals: tuple[Deal, ...] = ()  # The engine adds them.

    @cached_property
    def puts_off_slices(self) -> bool:
        headers = self.headers.values()
        slices = [header.slice for header in headers if header.slice.tokens]
        is_hurried = bool(slices) and any(header.cuts_in for header in headers)
        return is_hurried and all(one.yields for one in slices)

    @cached_property
    def running(self) -> dict[int, StepHeader]:
        """The headers, without any slices that are put off."""
        if not self.puts_off_slices:
            return self.headers
        return {
            rank: StepHeader(
                tokens=one.tokens,
                context=one.context,
                offer=None if one.offer.sliced else one.offer,
            )
            for rank, one in self.headers.items()
        }

    @cached_property
    def token_counts(self) -> dict[int, int]:
        """The most that each member has of its own in any layer."""
        return {rank: one.tokens + one.slice.tokens for rank, one in self.running.items()}

    @property
    def tokens(self) -> int:
        """If there are none, the step is this rank's alone, and has no forward pass."""
        return sum(self.token_counts.values())

    @property
    def counts_as_load(self) -> bool:
        """The slices of a chunk count as one step, since together they read each expert once."""
        return any(self.token_counts_in(0).values())

    def token_counts_in(self, layer: int) -> dict[int, int]:
        return loads_in(self.running, layer, self.deals)[0]

    def new_result(self, model: Capacity) -> ForwardComplete:
        """With all that is known before the forward pass."""
        return ForwardComplete(
            session=self.batch.session,
            step=self.batch.step,
            group_demand=_add_up([header.demand for header in self.headers.values()]),
            ranks=len(self.headers),
            work=measure(self.running, model.layers, model.expert_share, self.deals),
            helpers=max((len(deal.members) - 1 for deal in self.deals), default=0),
            slice_put_off=self.puts_off_slices,
            leading_slice=self._leading_slice(model.layers),
        )

    def _leading_slice(self, layers: int) -> Slice | None:
        coming = []
        for one in (header.slice for header in self.headers.values() if header.slice.tokens):
            first = one.first_layer if self.puts_off_slices else one.end_layer
            if 0 < first < layers:
                coming.append(after := Slice(tokens=one.tokens, context=one.context))
                after.first_layer, after.end_layer = first, min(first + one.stride, layers)
                after.stride = one.stride
        return min(coming, key=lambda one: (one.stride, -one.first_layer), default=None)


def _add_up(demands: list[Demand]) -> Demand:
    return Demand(
        arrivals=sum(one.arrivals for one in demands),
        arrival_tokens=[tokens for one in demands if one.arrivals for tokens in one.arrival_tokens],
        decoding=sum(one.decoding for one in demands),
        prefill_tokens=sum(one.prefill_tokens for one in demands),
        prompts=sum(one.prompts for one in demands),
        prefilling_ranks=sum(one.prefilling_ranks for one in demands),
        continuing_ranks=sum(one.continuing_ranks for one in demands),
        contested_ranks=sum(one.contested_ranks for one in demands),
    )

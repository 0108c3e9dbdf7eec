"""Which idle ranks take which rows of a prompt. Every rank works it out from the step's headers."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from headway.v1.batch_pb2 import Offer
from headway.v1.exchange_pb2 import StepHeader

MARGIN = 2  # Rows change hands only to save this many times what that costs.
COPIES = 3  # Of a layer's keys and values at a helper: its own, and those on its links either way.


class Terms(NamedTuple):
    """What the ranks of a group have agreed that sharing work costs, and has room for."""

    message_seconds: float  # For every rank to send one to each of the others.
    byte_seconds: float  # Of all that one rank sends.
    weight_seconds: float = 0.0  # For one rank to read a byte of weights.
    pooled: bool = False  # Whether a rank that computes alone has the cores of them all.
    positions: float = math.inf  # The longest sequence that every rank can compute.
    room: float = math.inf  # The bytes that every rank can spare for a layer's keys and values.


class Sizes(NamedTuple):
    """Of a model."""

    block_size: int
    row_bytes: int
    # Of each layer: the bytes that it caches for a token, or 0 if it is recurrent; and its window.
    layers: Sequence[tuple[int, int]]
    result_bytes: float = 0  # Of a token's experts in the mean layer, if links carry those.


class Deal(NamedTuple):
    """A prompt's tokens, cut between blocks into two *runs* for each member. The first member has
    the first run and the last, the second those next to them, and so on. So all have as many rows,
    and as many positions to attend to."""

    members: tuple[int, ...]  # The owner, and then its helpers.
    edges: tuple[int, ...]  # The position at which each run begins, and the end of the last.
    layers: frozenset[int]
    seconds: float  # What handing over adds to the step.

    @property
    def owner(self) -> int:
        return self.members[0]

    def runs_of(self, rank: int) -> tuple[range, range]:
        index, edges = self.members.index(rank), self.edges
        return range(edges[index], edges[index + 1]), range(edges[-2 - index], edges[-1 - index])


def make_deals(
    headers: Mapping[int, StepHeader], terms: Terms, sizes: Sizes, *, always: bool = False
) -> tuple[Deal, ...]:
    """The dearest offer chooses first, from an equal part of the idle ranks that are left."""
    idle = [rank for rank, one in headers.items() if not (one.tokens or one.slice.tokens)]
    if not idle or (terms.pooled and not always):
        return ()
    owners = [rank for rank, header in headers.items() if header.offer.tokens]
    owners.sort(key=lambda rank: -headers[rank].offer.seconds)
    deals = []
    for index, owner in enumerate(owners):
        header, free = headers[owner], idle[: math.ceil(len(idle) / (len(owners) - index))]
        options = _Options(header, terms, sizes, len(headers))
        counts = range(1, min(len(free), options.most_helpers) + 1)
        if helpers := len(counts) if always else max([0, *counts], key=options.gain):
            deals.append(options.deal((owner, *free[:helpers])))
            del idle[:helpers]
    return tuple(deals)


def first_seen(position: int, window: int) -> int:
    """The first position that a token at this one attends to."""
    return max(0, position - window + 1) if window else 0


class _Options:
    """For one offer, by the number of helpers."""

    def __init__(self, header: StepHeader, terms: Terms, sizes: Sizes, ranks: int) -> None:
        self._offer: Offer = header.offer
        self._terms = terms
        self._sizes = sizes
        start, end = header.offer.start, header.offer.start + header.offer.tokens
        running = range(len(sizes.layers))
        if header.offer.sliced:
            running = running[header.slice.first_layer : header.slice.end_layer]
        shared = {layer: sizes.layers[layer] for layer in running if sizes.layers[layer][0]}
        self._layers = frozenset(shared)
        # Helpers also take their rows' results off the owner's link. Half of those would have
        # travelled while the experts ran.
        results = header.offer.tokens * len(shared) * sizes.result_bytes * (1 - 1 / ranks)
        self._divisible = header.offer.seconds * len(shared) / len(sizes.layers)
        self._divisible += results / 2 * terms.byte_seconds
        self._handovers = sum(layer - 1 not in shared for layer in shared)
        self._token_bytes = sum(size for size, _ in shared.values())
        past = [(size, start - first_seen(start, window)) for size, window in shared.values()]
        self._past_bytes = sum(size * seen for size, seen in past)
        self._blocks = range(start // sizes.block_size, -(-end // sizes.block_size))
        largest = max((size * (seen + end - start) for size, seen in past), default=math.inf)
        fits = shared and end <= terms.positions and COPIES * largest <= terms.room
        self.most_helpers = len(self._blocks) // 2 - 1 if fits else 0

    def gain(self, helpers: int) -> float:
        return helpers and self._divisible * helpers / (helpers + 1) - MARGIN * self._cost(helpers)

    def deal(self, members: tuple[int, ...]) -> Deal:
        offer, blocks, runs = self._offer, self._blocks, 2 * len(members)
        cuts = [
            blocks[len(blocks) * run // runs] * self._sizes.block_size for run in range(1, runs)
        ]
        edges = offer.start, *cuts, offer.start + offer.tokens
        return Deal(members, edges, self._layers, self._cost(len(members) - 1))

    def _cost(self, helpers: int) -> float:
        """The keys and values so far go to one helper directly, and to several in two hops."""
        rows = self._offer.tokens * helpers / (helpers + 1)
        each_row = self._token_bytes + 2 * self._handovers * self._sizes.row_bytes
        size = min(helpers, 2) * self._past_bytes + rows * each_row
        messages = 2 * (len(self._layers) + self._handovers)
        return size * self._terms.byte_seconds + messages * self._terms.message_seconds

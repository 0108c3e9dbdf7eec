"""Wide products of a step with few rows, divided among the ranks by columns.

kernels/cpu/carriers/columns.h moves the rows. This decides where that pays, and cuts the weights.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from paddle import Tensor

from headway.common.steps.deals import Terms
from headway.common.steps.limits import FEW_TOKENS
from headway.engine.exchange.channels import PeerChannels
from headway.engine.exchange.linked import narrow_rows
from headway.engine.settings import LOGIT_ROWS
from headway.ops import cpu_modules
from headway.ops.cpu import PANEL_COLUMNS, CpuOps
from headway.ops.weights import Packed
from headway.ops.workspace import Workspace


class _Part(NamedTuple):
    """This rank's, of one matrix."""

    edges: list[int]  # The first column of each member's part, and the end of the last.
    weight: Packed | None  # None if it has no column.


class DividedProducts:
    """Every rank holds these matrices whole, so the parts are only views of them."""

    def __init__(self, ops: CpuOps, rank: int, *, always: bool) -> None:
        self._ops = ops
        self._rank = rank
        self._always = always
        self._module = cpu_modules.load()
        self._space = Workspace()
        self._members: list[int] = []
        self._parts: dict[Packed, _Part] = {}
        self._pays: dict[tuple[int, int], bool] = {}  # By a matrix's shape, in the present layers.

    def enter(self, token_counts: Mapping[int, int], terms: Terms, channels: PeerChannels) -> bool:
        """Every rank calls it before the same layers. Returns whether it may divide any product."""
        counts = token_counts.values()
        if not 0 < max(counts) <= FEW_TOKENS or sum(counts) > LOGIT_ROWS:
            return False
        if terms.pooled and max(counts) == sum(counts) and not self._always:
            return False
        if self._members != [*token_counts]:
            self._members, self._parts = [*token_counts], {}
        self._terms, self._pays = terms, {}
        self._most_rows, self._all_rows = max(counts), sum(counts)
        peers = [rank for rank in token_counts if rank != self._rank]
        self._columns: Any = self._module.Columns(
            epoch=channels.epoch,
            peers=[(channels.links[peer], peer, token_counts[peer]) for peer in peers],
            member=self._members.index(self._rank),
            own_rows=token_counts[self._rank],
        )
        return True

    def linear(
        self, x: Tensor, weight: Packed, out: Tensor, scale: float = 1.0, accumulate: bool = False
    ) -> None:
        if self._divides(weight):
            self._multiply(x, weight, out, scale, accumulate)
        else:
            self._ops.linear(x, weight, out, scale, accumulate)

    def swiglu(self, x: Tensor, gate_up: Packed, out: Tensor) -> None:
        if self._divides(gate_up):
            self._multiply(x, gate_up, out, 1.0, False)
        else:
            self._ops.swiglu(x, gate_up, out)

    def serve(self, weight: Packed) -> None:
        if self._divides(weight):
            self._multiply(None, weight, None, 1.0, False)

    def _divides(self, weight: Packed) -> bool:
        shape = weight.rows, weight.depth
        if (pays := self._pays.get(shape)) is None:
            terms, peers = self._terms, len(self._members) - 1
            theirs = peers / (peers + 1)
            saved = terms.weight_seconds * weight.bytes * theirs
            each_row = peers * narrow_rows(weight).row_bytes + theirs * 4 * weight.columns
            cost = 2 * terms.message_seconds + self._most_rows * each_row * terms.byte_seconds
            pays = self._pays[shape] = self._always or saved > cost
        return pays

    def _multiply(
        self, x: Tensor | None, weight: Packed, out: Tensor | None, scale: float, accumulate: bool
    ) -> None:
        part = self._parts.get(weight) or self._cut(weight)
        name, shape = f"inputs {weight.depth}", (self._all_rows, weight.depth)
        rows = self._columns.spread(x, narrow_rows(weight), self._space.get(name, *shape))
        products = None
        if rows and part.weight is not None:
            products = self._space.get("products", rows, part.weight.columns)
            multiply: Callable[..., None] = self._ops.swiglu if weight.gated else self._ops.linear
            multiply(self._space.get(name, *shape, rows=rows), part.weight, products)
        self._columns.join(products, part.edges, scale, accumulate, out)

    def _cut(self, weight: Packed) -> _Part:
        count, member = len(self._members), self._members.index(self._rank)
        units = -(-weight.columns // PANEL_COLUMNS)
        edges = [min(units * m // count * PANEL_COLUMNS, weight.columns) for m in range(count + 1)]
        own = range(edges[member], edges[member + 1])
        part = self._parts[weight] = _Part(
            edges, self._ops.columns_of(weight, own) if own else None
        )
        return part

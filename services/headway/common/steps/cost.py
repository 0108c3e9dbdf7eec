"""How long a step takes. Schedulers learn its costs; simulated ranks are given them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

from headway.common.options import option
from headway.common.steps.deals import Deal
from headway.v1.batch_pb2 import Work
from headway.v1.exchange_pb2 import StepHeader


@dataclass(frozen=True)
class StepCost:
    """Each cost is for all the layers. A step pays for those that it runs."""

    step_ms: float = option(60.0, "Emulated cost of any step.", min=0.001, max=1e6)
    token_us: float = option(
        80.0, "Emulated cost of each token of a step's fullest rank.", min=0, max=1e7
    )
    shared_token_us: float = option(
        0.0, "Emulated cost of each token of a step's mean rank.", min=0, max=1e7
    )
    context_ns: float = option(
        0.0, "Emulated cost of each position that a token attends to.", min=0, max=1e7
    )
    experts_ms: float = option(
        0.0, "Emulated cost of reading every expert. A step pays for those it uses.", min=0, max=1e6
    )
    expert_share: float = option(
        0.25, "For --experts-ms: the share of the experts that one token uses.", min=0.001, max=1
    )

    def seconds(self, work: Work) -> float:
        tokens_us = self.token_us * work.most_tokens + self.shared_token_us * work.mean_tokens
        steps_ms = self.step_ms * work.layers + self.experts_ms * work.experts
        computing = steps_ms / 1e3 + tokens_us / 1e6 + self.context_ns * work.context / 1e9
        return computing + work.handing_seconds


def context(start: int, tokens: int) -> int:
    """The positions that so many tokens of a sequence attend to, from that one on."""
    return tokens * (2 * start + tokens + 1) // 2


def experts_read(tokens: float, expert_share: float) -> float:
    return 1 - float((1 - expert_share) ** tokens)


def stretches(
    headers: Iterable[StepHeader], layers: int, deals: Sequence[Deal] = ()
) -> list[range]:
    """The layers, cut wherever a slice begins or ends, or rows change hands."""
    slices = [header.slice for header in headers if header.slice.tokens]
    cuts = {0, layers, *(one.first_layer for one in slices), *(one.end_layer for one in slices)}
    for deal in deals:
        cuts |= deal.layers ^ {layer + 1 for layer in deal.layers}
    return [range(first, end) for first, end in pairwise(sorted(cuts))]


def loads_in(
    headers: Mapping[int, StepHeader], layer: int, deals: Sequence[Deal] = ()
) -> tuple[dict[int, int], dict[int, int]]:
    """The rows that each rank has in this layer, and the positions that they attend to."""
    rows, contexts = {}, {}
    for rank, one in headers.items():
        is_sliced = one.slice.first_layer <= layer < one.slice.end_layer
        rows[rank] = one.tokens + one.slice.tokens * is_sliced
        contexts[rank] = one.context + one.slice.context * is_sliced
    for deal in deals:
        for helper in deal.members[1:] if layer in deal.layers else ():
            runs = deal.runs_of(helper)
            rows[helper] = sum(map(len, runs))
            contexts[helper] = sum(context(run.start, len(run)) for run in runs)
            rows[deal.owner] -= rows[helper]
            contexts[deal.owner] -= contexts[helper]
    return rows, contexts


def measure(
    headers: Mapping[int, StepHeader], layers: int, expert_share: float, deals: Sequence[Deal] = ()
) -> Work:
    """`headers` has one for each rank of the group. In every layer, all wait for the slowest."""
    work = Work(handing_seconds=max((deal.seconds for deal in deals), default=0))
    for stretch in stretches(headers.values(), layers, deals):
        share = len(stretch) / layers
        rows, contexts = loads_in(headers, stretch.start, deals)
        tokens = sum(rows.values())
        work.layers += share * bool(tokens)
        work.most_tokens += share * max(rows.values())
        work.mean_tokens += share * tokens / len(rows)
        work.context += share * max(contexts.values())
        work.experts += share * experts_read(tokens, expert_share)
    return work

"""How long a step takes. Schedulers learn its costs; simulated ranks are given them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from headway.common.options import option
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
        return steps_ms / 1e3 + tokens_us / 1e6 + self.context_ns * work.context / 1e9


def context(start: int, tokens: int) -> int:
    """The positions that so many tokens of a sequence attend to, from that one on."""
    return tokens * (2 * start + tokens + 1) // 2


def experts_read(tokens: float, expert_share: float) -> float:
    return 1 - float((1 - expert_share) ** tokens)


def stretches(headers: Iterable[StepHeader], layers: int) -> list[range]:
    """The layers, cut wherever a slice begins or ends."""
    slices = [header.slice for header in headers if header.slice.tokens]
    cuts = {0, layers, *(one.first_layer for one in slices), *(one.end_layer for one in slices)}
    return [range(first, end) for first, end in pairwise(sorted(cuts))]


def has_slice_in(header: StepHeader, layer: int) -> bool:
    return header.slice.first_layer <= layer < header.slice.end_layer


def measure(headers: Sequence[StepHeader], layers: int, expert_share: float) -> Work:
    """`headers` has one for each rank of the group. In every layer, all wait for the slowest."""
    work = Work()
    for stretch in stretches(headers, layers):
        share = len(stretch) / layers
        sliced = [has_slice_in(header, stretch.start) for header in headers]
        parts = list(zip(headers, sliced, strict=True))
        tokens = [one.tokens + one.slice.tokens * is_in for one, is_in in parts]
        work.layers += share * any(tokens)
        work.most_tokens += share * max(tokens)
        work.mean_tokens += share * sum(tokens) / len(tokens)
        work.context += share * max(one.context + one.slice.context * is_in for one, is_in in parts)
        work.experts += share * experts_read(sum(tokens), expert_share)
    return work

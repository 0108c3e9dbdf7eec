"""Measures servers in turns.

Machines drift, so the rounds are short, and each gives its own ratios. Every server gets the same
requests over HTTP.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import TypeVar

from headway.bench.samples import Run
from headway.bench.settings import Target, Traffic
from headway.bench.summary import summarize
from headway.common.errors import HeadwayError
from tests.figures.loads import at_once, latencies, measure
from tests.figures.peer import Peer
from tests.figures.report import AtLeast, AtMost, Figure, Figures, ratios
from tests.figures.served import Served

S = TypeVar("S")
T = TypeVar("T")

WARM_UP = at_once(2, 256, 4, seed=1000)
DECODE_ATTEMPTS = 10


@dataclass(frozen=True, kw_only=True)
class PeerTarget(Target):
    peer: Peer


def warm(mesh: Served, peer: Peer | None) -> list[Target]:
    """Headway, then the peer if there is one."""
    targets = [Target(url=mesh.url, label="Headway")]
    targets += [PeerTarget(url=peer.url, label="ik_llama.cpp", peer=peer)] if peer else []
    for target in targets:
        turn(target, WARM_UP)
    return targets


def turn(target: Target, traffic: Traffic) -> Run:
    if isinstance(target, PeerTarget):
        target.peer.erase_slots()
    return measure(target, traffic)


def take_turns(
    targets: Sequence[S], rounds: int, figure: Callable[[S, int], T], first_seed: int = 0
) -> list[list[T]]:
    """By target, then by round, which is also the seed. The order flips from round to round."""
    figures: dict[S, list[T]] = {target: [] for target in targets}
    for seed in range(first_seed, first_seed + rounds):
        for target in targets[:: (-1) ** seed]:
            figures[target].append(figure(target, seed))
    return list(figures.values())


def prefill_rate(target: Target, seed: int, tokens: int = 256) -> float:
    [sample] = turn(target, at_once(1, tokens, 1, seed)).samples
    return tokens / (sample.chunks[0][0] - sample.sent)


def decode_rate(target: Target, seed: int) -> float:
    """Of the first prompt whose answer comes token by token."""
    for attempt in range(DECODE_ATTEMPTS):
        [run] = sent_token_by_token(
            [turn(target, at_once(1, 8, 65, DECODE_ATTEMPTS * seed + attempt))]
        )
        if run.samples:
            return 1 / latencies(run)[1].mean
    raise HeadwayError(f"{run.name} held back tokens in each of {DECODE_ATTEMPTS} answers")


def throughput(target: Target, seed: int) -> float:
    return summarize(turn(target, at_once(16, 32, 32, seed))).output_tokens_per_second


def sent_token_by_token(runs: Sequence[Run]) -> list[Run]:
    """Of runs of the same requests, only those for which every server sent a chunk a token.

    llama-server holds back a token that ends within a UTF-8 character. If that is the first, its
    first chunk is a step or two later than its first token.
    """
    kept = [
        all(len(sample.chunks) == sample.output_tokens for sample in samples)
        for samples in zip(*(run.samples for run in runs), strict=True)
    ]
    return [replace(run, samples=list(compress(run.samples, kept))) for run in runs]


def compare(
    name: str, unit: str, figures: list[list[float]], target: AtLeast | AtMost | None = None
) -> Figures:
    ours, *peers = figures
    yield Figure(name, ours, unit, 2)
    if target is not None and not peers:
        print(f"  against the peer: NOT MEASURED, as none was given (target {target})")
    for theirs in peers:
        yield Figure("  the peer's", theirs, unit, 2)
        yield Figure("  against the peer", ratios(ours, theirs), "x", 2, target)

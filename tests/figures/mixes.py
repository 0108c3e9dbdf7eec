"""Mixes of traffic and costs, and how a simulated group serves one."""

import gc
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from statistics import fmean, median
from typing import NamedTuple

from headway.bench.samples import Sample
from headway.bench.settings import Traffic
from headway.bench.summary import spread, token_gaps
from headway.common.errors import HeadwayError
from headway.common.host.resources import cpu_quota
from headway.scheduler.settings import Scheduling
from headway.simulator.mesh import SimulatedMesh
from headway.simulator.settings import Simulating
from headway.simulator.traffic import capacity, offering

SIZES = (4, 8, 16, 64, 32, 256)
LOADS = (0.1, 0.3, 0.6)
PROMPTS = {
    "equal": "1024",
    "unequal": "256,512,512,1024,1024,4096",
    "long": "4096",
    "short and long": "32,32,64,64,256,4096",
}
OUTPUTS = (8, 128)
STEPS = {
    "cheap": {"step_ms": 10},
    "costly": {"step_ms": 60},
    "experts": {"step_ms": 10, "experts_ms": 50, "expert_share": 1 / 32},
}
LEAST_REQUESTS = 400
LEAST_SECONDS = 12  # Of arrivals. A new group takes about two to learn its costs and its traffic.
# The part of a run that counts. Before it, steps have yet to reach their length, and after it,
# nobody else would join them.
COUNTED = (0.2, 0.9)
# Random prompts share no prefix, so the cache would only slow the simulation down.
DEFAULTS = Scheduling(no_prefix_cache=True)


class Mix(NamedTuple):
    ranks: int
    load: float
    prompts: str
    output_tokens: int
    steps: str

    @property
    def is_plain(self) -> bool:
        """It has neither very short prompts nor a cost for each expert that is read."""
        return self.prompts != "short and long" and self.steps != "experts"

    def __str__(self) -> str:
        return (
            f"{self.ranks} ranks, {self.load:.0%}, {self.prompts}, "
            f"{self.output_tokens} out, {self.steps}"
        )


class Outcome(NamedTuple):
    mean: float  # TTFT, in seconds.
    median: float
    gap: float  # The p99 between tokens.


Case = tuple[Mix, str, Scheduling, int]  # The arguments of `outcome`.


def mixes() -> Iterator[Mix]:
    """Each load, kind of prompts, output length and cost. The sizes take turns, each lap from one
    further on, so that every size meets every cost and output length."""
    for index, kind in enumerate(product(LOADS, PROMPTS, OUTPUTS, STEPS)):
        lap, turn = divmod(index, len(SIZES))
        yield Mix(SIZES[(lap + turn) % len(SIZES)], *kind)


def outcome(
    mix: Mix, routing: str = "balanced", scheduling: Scheduling = DEFAULTS, seed: int = 0
) -> Outcome:
    """A mix and a seed have the same arrivals under any routing and scheduling."""
    kv_blocks = (1 << 21) // max(mix.ranks, 32)  # More than a rank's requests need.
    simulating = Simulating(
        ranks=mix.ranks, routing=routing, kv_blocks=kv_blocks, **STEPS[mix.steps]
    )
    offered = mix.load * capacity(simulating, Scheduling())
    lasting = LEAST_SECONDS * offered / fmean(map(int, PROMPTS[mix.prompts].split(",")))
    traffic = Traffic(
        requests=max(LEAST_REQUESTS, round(lasting)),
        prompt_tokens=PROMPTS[mix.prompts],
        output_tokens=str(mix.output_tokens),
        seed=seed,
    )
    _, requests = offering(traffic, offered)
    first, end = (round(share * len(requests)) for share in COUNTED)
    mesh = SimulatedMesh(simulating, scheduling)
    samples = mesh.serve(requests, until=_have_begun(first, end))[first:end]
    if error := next((sample.error for sample in samples if sample.error), None):
        raise HeadwayError(f"{mix}: a request failed: {error}")
    ttfts = [sample.chunks[0][0] - sample.planned for sample in samples]
    gaps = spread(gap for sample in samples for gap in token_gaps(sample))
    return Outcome(fmean(ttfts), median(ttfts), gaps.p99 if gaps else 0.0)


def outcomes(cases: Sequence[Case]) -> dict[Case, Outcome]:
    """On every core. The largest go first, so that the cores finish together."""
    cases = sorted(set(cases), key=lambda case: -case[0].ranks)
    with ProcessPoolExecutor(cpu_quota(), initializer=gc.disable) as pool:
        return dict(zip(cases, pool.map(_tidy_outcome, cases), strict=True))


def pooled(seeds: Iterable[Outcome]) -> Outcome:
    return Outcome(*map(fmean, zip(*seeds, strict=True)))


def _tidy_outcome(case: Case) -> Outcome:
    """Collecting garbage during a run, and not between runs, would add half to its time."""
    gc.collect()
    return outcome(*case)


def _have_begun(first: int, end: int) -> Callable[[list[Sample]], bool]:
    """Whether these requests all have a token. The rest of a run would be mostly decoding."""

    def check(samples: list[Sample]) -> bool:
        nonlocal first
        while first < end and samples[first].chunks:
            first += 1
        return first == end

    return check

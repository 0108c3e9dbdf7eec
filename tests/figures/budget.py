"""The default token budget against the best pinned one, for many mixes. Simulated."""

from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle, product
from statistics import fmean
from typing import NamedTuple

from headway.bench.settings import Traffic
from headway.bench.summary import spread, token_gaps
from headway.common.host.resources import cpu_quota
from headway.models.spec import ModelSpec
from headway.scheduler.settings import Scheduling
from headway.simulator import mesh
from headway.simulator.settings import Simulating
from headway.simulator.traffic import capacity, offering
from tests.figures.report import AtMost, Figure, Figures

PINNED = (256, 384, 512, 768, 1100, 1536, 2100, 3072, 4200, 8192)
PROMPTS = {"equal": "1024", "unequal": "256,512,512,1024,1024,4096", "long": "4096"}
STEPS = {"cheap": (10.0, 80.0), "costly": (60.0, 80.0)}  # --step-ms and --token-us.
LOADS = (0.1, 0.3, 0.6)
REQUESTS = 400
WARM_UP = 80  # Requests that are not counted.


class Mix(NamedTuple):
    ranks: int
    load: float
    prompts: str
    output_tokens: int
    steps: str

    def __str__(self) -> str:
        return (
            f"{self.ranks} ranks, {self.load:.0%}, {self.prompts}, "
            f"{self.output_tokens} out, {self.steps}"
        )


class Outcome(NamedTuple):
    ttft: float  # The mean.
    gap: float  # The p99 between tokens.


def mixes() -> Iterator[Mix]:
    """Each load, prompt mix, output length and cost, with the numbers of ranks in turn."""
    sizes = cycle((4, 8, 16, 64, 32))
    for load, prompts, output_tokens, steps in product(LOADS, PROMPTS, (8, 128), STEPS):
        yield Mix(next(sizes), load, prompts, output_tokens, steps)


def budget(model: str, spec: ModelSpec) -> Figures:
    with ProcessPoolExecutor(cpu_quota()) as pool:
        for mix, (default, *pinned) in zip(mixes(), pool.map(_outcomes, mixes()), strict=True):
            best, tokens = min(zip(pinned, PINNED, strict=True))
            yield Figure(f"Simulated: {mix}", [1000 * default.ttft], "ms", 0)
            ratio = default.ttft / best.ttft
            yield Figure(f"  against {tokens} pinned, the best", [ratio], "x", 2, AtMost(1.05))
            yield Figure("  p99 token gap", [1000 * default.gap], "ms", 0)
            yield Figure("  p99 token gap of that pinned budget", [1000 * best.gap], "ms", 0)


def _outcomes(mix: Mix) -> list[Outcome]:
    return [outcome(mix, tokens) for tokens in (None, *PINNED)]


def outcome(mix: Mix, pinned: int | None, seed: int = 0) -> Outcome:
    step_ms, token_us = STEPS[mix.steps]
    simulating = Simulating(ranks=mix.ranks, step_ms=step_ms, token_us=token_us, kv_blocks=65_536)
    traffic = Traffic(
        requests=max(REQUESTS, 16 * mix.ranks),
        prompt_tokens=PROMPTS[mix.prompts],
        output_tokens=str(mix.output_tokens),
        seed=seed,
    )
    _, requests = offering(traffic, mix.load * capacity(simulating, Scheduling()))
    scheduling = Scheduling(no_prefix_cache=True, max_step_tokens=pinned)
    samples = mesh.run(requests, simulating, scheduling)[WARM_UP:]
    gaps = spread(gap for sample in samples for gap in token_gaps(sample))
    assert gaps is not None
    return Outcome(fmean(sample.chunks[0][0] - sample.planned for sample in samples), gaps.p99)

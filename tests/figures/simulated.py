"""Dispatch and routing at 8, 32 and 256 prefill ranks. Simulated: no model is run."""

from statistics import fmean

from headway.bench.settings import Traffic
from headway.models.spec import ModelSpec
from headway.scheduler.settings import Scheduling
from headway.simulator import mesh
from headway.simulator.compare import policies
from headway.simulator.settings import Simulating
from headway.simulator.traffic import capacity, offering
from tests.figures.report import AtLeast, Figure, Figures

MIX = (256, 512, 512, 1024, 1024, 4096)
SECONDS = {8: 120, 32: 45, 256: 16}  # Of arrivals, by ranks.
POLICIES = {"balanced routing": None, "forward-complete": None, "both": AtLeast(40)}
WARM_UP_SECONDS = 5  # Not counted: steps take several rounds to reach their length.
DRAIN_SECONDS = 3  # Nor are the last arrivals, whose steps nobody else would join.


def simulated(model: str, spec: ModelSpec) -> Figures:
    """At 70% load, with the default costs."""
    for ranks, seconds in SECONDS.items():
        rounds = [mean_ttfts(ranks, seconds, seed) for seed in range(3)]
        yield Figure(
            f"Simulated TTFT, {ranks} ranks, eager, round robin", [r[0] for r in rounds], "s", 2
        )
        for index, (name, target) in enumerate(POLICIES.items(), 1):
            cuts = [100 * (1 - r[index] / r[0]) for r in rounds]
            yield Figure(f"  cut by {name}", cuts, "%", target=target)


def mean_ttfts(
    ranks: int, seconds: float, seed: int, load: float = 0.7, mix: tuple[int, ...] = MIX
) -> list[float]:
    """One for each of `policies`."""
    # Random prompts share no prefix, so the cache would only slow the simulation down.
    simulating, scheduling = Simulating(ranks=ranks), Scheduling(no_prefix_cache=True)
    offered = load * capacity(simulating, scheduling)
    traffic = Traffic(
        requests=round(offered * seconds / fmean(mix)),
        prompt_tokens=",".join(map(str, mix)),
        output_tokens="1",
        seed=seed,
    )
    _, requests = offering(traffic, offered)
    runs = (mesh.run(requests, *policy) for policy in policies(simulating, scheduling))
    first, last = WARM_UP_SECONDS, requests[-1].arrival - DRAIN_SECONDS
    return [
        fmean(s.chunks[0][0] - s.planned for s in samples if first <= s.planned <= last)
        for samples in runs
    ]

"""The meshes that --compare and --split try, and what to say about their runs."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from statistics import fmean

from headway.bench.samples import Run
from headway.bench.settings import Reporting
from headway.bench.summary import spread, summarize, token_gaps, within
from headway.scheduler.settings import Scheduling
from headway.simulator.settings import Simulating

SPLIT_PARTS = 8  # --split tries multiples of this share of the ranks.
PARTS = ("late batches", "routing", "slices")
# What --compare turns off, run by run. Its last run has everything on.
LEFT_OUT = {"all three": PARTS, **{part: (part,) for part in PARTS}}

Variant = tuple[Simulating, Scheduling]


def without(parts: Container[str], simulating: Simulating, scheduling: Scheduling) -> Variant:
    """With these of the `PARTS` off, and the others on."""
    return (
        replace(simulating, routing="round-robin" if "routing" in parts else "balanced"),
        replace(
            scheduling,
            dispatch="eager" if "late batches" in parts else "forward-complete",
            slice_ms=0 if "slices" in parts else scheduling.slice_ms or None,
        ),
    )


def variants(simulating: Simulating, scheduling: Scheduling) -> dict[str, Variant]:
    """By the name of their series."""
    found = [(simulating, scheduling)]
    if simulating.compare:
        found = [without(parts, simulating, scheduling) for parts in (*LEFT_OUT.values(), ())]
    if simulating.split:
        total = simulating.shape[0][1]
        found += [
            (replace(simulating, ranks=None, prefill_ranks=n, decode_ranks=total - n), scheduling)
            for n in sorted({total * part // SPLIT_PARTS for part in range(SPLIT_PARTS)} - {0})
        ]
    return {_name(*variant): variant for variant in found}


def _name(simulating: Simulating, scheduling: Scheduling) -> str:
    shape = " + ".join(f"{size} {role}" for role, size in dict.fromkeys(simulating.shape))
    shape = f"{simulating.groups} x ({shape})" if simulating.groups > 1 else shape
    slices = ", no slices" if scheduling.slice_ms == 0 else ""
    return f"simulated: {shape}, {scheduling.dispatch}, {simulating.routing}{slices}"


def gains(runs: Sequence[Run]) -> Iterator[str]:
    """Of the runs of --compare at one rate."""
    *others, defaults = runs
    for name, other in zip(LEFT_OUT, others, strict=True):
        mean, median = against(defaults, other), against(defaults, other, "p50")
        yield f"  {name}: mean {mean}; median {median}"


def against(run: Run, base: Run, figure: str = "mean") -> str:
    """`figure` names one of a `Spread` of TTFTs."""
    own, other = (getattr(summarize(one).ttft, figure, 0) for one in (run, base))
    if not own or not other:
        return "no figure"
    return f"{own:.3f} s against {other:.3f} s, {own / other - 1:+.1%}"


def best_split(runs: Sequence[Run], reporting: Reporting) -> str:
    """TTFT alone would always ask for more prefill ranks: the first token comes from one."""
    in_time = [
        run
        for run in runs
        if within(run, reporting.ttft_objective) >= reporting.ttft_percentile
        and not any(sample.error for sample in run.samples)
    ]
    if not in_time:
        return "no shape meets the TTFT objective without failures"

    def latencies(run: Run) -> list[float]:
        # By request: the wait for a decode rank is one gap among many, and would miss their p99.
        gaps = spread(fmean(own) for own in map(token_gaps, run.samples) if own)
        return [round(each.p99, 6) for each in (gaps, summarize(run).ttft) if each]

    return f"the fastest streams within the TTFT objective:\n  {min(in_time, key=latencies).name}"

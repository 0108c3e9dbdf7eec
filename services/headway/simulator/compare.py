"""The meshes that --compare and --split try, and what to say about their runs."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from headway.bench.samples import Run
from headway.bench.settings import Reporting
from headway.bench.summary import spread, summarize, token_gaps, within
from headway.scheduler.settings import Scheduling
from headway.simulator.settings import Simulating

SPLIT_PARTS = 8  # --split tries multiples of this share of the ranks.

Variant = tuple[Simulating, Scheduling]


def policies(simulating: Simulating, scheduling: Scheduling) -> list[Variant]:
    """The baseline comes first, and the defaults last."""
    routings = [replace(simulating, routing="round-robin"), replace(simulating, routing="balanced")]
    eager = replace(scheduling, dispatch="eager")
    dispatches = [eager, replace(scheduling, dispatch="forward-complete")]
    return [(routing, dispatch) for dispatch, routing in itertools.product(dispatches, routings)]


def variants(simulating: Simulating, scheduling: Scheduling) -> dict[str, Variant]:
    """By the name of their series."""
    found = policies(simulating, scheduling) if simulating.compare else [(simulating, scheduling)]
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
    return f"simulated: {shape}, {scheduling.dispatch}, {simulating.routing}"


def against(run: Run, base: Run) -> str:
    own, other = summarize(run).ttft, summarize(base).ttft
    if own is None or other is None or other.mean <= 0:
        return f"  {run.name}: no figure"
    change = f"{own.mean / other.mean - 1:+.1%}"
    return f"  {run.name}: {own.mean:.3f} s against {other.mean:.3f} s, {change}"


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

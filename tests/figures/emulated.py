"""Both dispatch policies on real services with emulated devices, and the simulator beside them."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from statistics import fmean, median
from typing import NamedTuple

from headway.bench.samples import Run, Sample
from headway.bench.settings import Target, Traffic
from headway.common.options import to_arguments
from headway.models.spec import ModelSpec
from headway.scheduler.settings import Scheduling
from headway.simulator import mesh
from headway.simulator.settings import Simulating
from headway.simulator.traffic import capacity, offering, replayed
from tests.figures.loads import keep, measure
from tests.figures.report import AtLeast, Figure, Figures
from tests.figures.served import Served, served, statuses, wait_ready
from tests.figures.simulated import DRAIN_SECONDS, MIX, WARM_UP_SECONDS

LOADS = (0.1, 0.3, 0.5, 0.7, 0.85)
SECONDS = 25  # Of arrivals at each load.
TIMED_GAPS = 25
MESSAGES_A_GAP = 3  # Forward-complete, the batch and the step header.
# Random prompts share no prefix, and hashing them would take the host's time from the services.
DEFAULTS = Scheduling(no_prefix_cache=True)
POLICIES = {
    "defaults": (DEFAULTS, "balanced"),
    "eager, round robin": (replace(DEFAULTS, dispatch="eager"), "round-robin"),
}


class Measured(NamedTuple):
    runs: list[Run]  # One for each load.
    gap_seconds: float  # Between two steps.


def emulated(model: str, spec: ModelSpec) -> Figures:
    for ranks in (8, 16):
        measured = {name: _measure(model, ranks, name) for name in POLICIES}
        keep(f"emulated-{ranks}", [run for own in measured.values() for run in own.runs])
        for name, own in measured.items():
            yield Figure(f"Gap between steps, {name}", [1000 * own.gap_seconds], "ms")
        for at, load in enumerate(LOADS):
            ours, base = (_mean_ttft(own.runs[at].samples) for own in measured.values())
            yield Figure(f"Emulated device, {ranks} ranks, {load:.0%}: TTFT", [ours], "s", 2)
            yield Figure("  eager with round robin", [base], "s", 2)
            target = AtLeast(40) if load == 0.7 else None
            yield Figure("  cut by the defaults", [100 * (1 - ours / base)], "%", target=target)
            for name, own in measured.items():
                plain = Simulating(ranks=ranks, routing=POLICIES[name][1])
                told = replace(plain, message_ms=1000 * own.gap_seconds / MESSAGES_A_GAP)
                run, scheduling = own.runs[at], POLICIES[name][0]
                yield Figure(f"  simulator's error, {name}", [_error(run, plain, scheduling)], "%")
                yield Figure("    when it is told the gap", [_error(run, told, scheduling)], "%")


def _measure(model: str, ranks: int, policy: str) -> Measured:
    scheduling, routing = POLICIES[policy]
    flags = ["--device", "emulated", "--ranks", str(ranks), "--routing", routing]
    with served(model, *flags, *to_arguments(scheduling)) as real:
        wait_ready(real.scraper, ranks)
        target = Target(address=real.address, label=f"emulated device: {policy}")
        runs = [measure(target, _traffic(ranks, load)) for load in LOADS[:-1]]
        with ThreadPoolExecutor(1) as pool:
            gap = pool.submit(_median_gap, real)  # At the highest load, the group is never idle.
            runs.append(measure(target, _traffic(ranks, LOADS[-1])))
        return Measured(runs, gap.result())


def _median_gap(real: Served) -> float:
    gaps: dict[int, float] = {}
    for status in statuses(real):
        gaps[status.counters.steps] = status.load.step_gap_seconds
        if len(gaps) == TIMED_GAPS:
            break
    return median(gaps.values())


def _traffic(ranks: int, load: float) -> Traffic:
    offered = load * capacity(Simulating(ranks=ranks), DEFAULTS)
    traffic = Traffic(
        requests=round(offered * SECONDS / fmean(MIX)),
        prompt_tokens=",".join(map(str, MIX)),
        output_tokens="1",
    )
    rate, _ = offering(traffic, offered)
    return replace(traffic, rate=str(rate))


def _mean_ttft(samples: Sequence[Sample]) -> float:
    last = samples[-1].planned - DRAIN_SECONDS
    return fmean(
        s.chunks[0][0] - s.planned for s in samples if WARM_UP_SECONDS <= s.planned <= last
    )


def _error(run: Run, simulating: Simulating, scheduling: Scheduling) -> float:
    predicted = mesh.run(replayed(run), simulating, scheduling)
    return 100 * (_mean_ttft(predicted) / _mean_ttft(run.samples) - 1)

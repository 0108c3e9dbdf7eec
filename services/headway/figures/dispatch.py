"""Forward-complete against `eager` on two real ranks, and the simulator against those runs."""

from dataclasses import replace
from statistics import fmean

from headway.bench.samples import Run
from headway.bench.settings import Target, Traffic
from headway.bench.summary import summarize
from headway.figures.loads import keep, latencies, measure
from headway.figures.report import show
from headway.figures.served import served
from headway.models.spec import ModelSpec
from headway.scheduler.settings import Scheduling
from headway.simulator import fit, mesh
from headway.simulator.settings import Simulating
from headway.simulator.traffic import replayed

LOADS = (0.3, 0.6, 0.85)  # Of the rate at which the mesh clears a burst.
REPEATS = 3
TRAFFIC = Traffic(output_tokens="8")
KV_BLOCKS = 512


def dispatch(model: str, spec: ModelSpec) -> None:
    """Both meshes stay up and take turns at the same arrivals; the idle one uses no CPU."""
    flags = ("--ranks", "2", "--kv-blocks", str(KV_BLOCKS))
    with served(model, *flags) as late, served(model, *flags, "--dispatch", "eager") as early:
        targets = [
            Target(address=late.address, label="forward-complete"),
            Target(address=early.address, label="eager"),
        ]
        burst = replace(TRAFFIC, workload="burst", burst_size=TRAFFIC.requests)
        capacity = fmean(summarize(measure(t, burst)).requests_per_second for t in targets)
        show("Two ranks clear a burst at", [capacity], "requests/s", 2)
        runs: dict[tuple[float, Target], list[Run]] = {}
        for seed in range(REPEATS):
            for index, load in enumerate(LOADS):
                traffic = replace(TRAFFIC, rate=f"{load * capacity:.3g}", seed=seed)
                for target in targets[:: (-1) ** (seed + index)]:
                    runs.setdefault((load, target), []).append(measure(target, traffic))
    keep("dispatch", [run for own in runs.values() for run in own])
    for load in LOADS:
        _compare(load, *(runs[load, target] for target in targets))
    _predict([runs[load, targets[0]] for load in LOADS])


def _compare(load: float, late: list[Run], early: list[Run]) -> None:
    for name, which, figure in (
        ("mean TTFT", 0, "mean"),
        ("p90 TTFT", 0, "p90"),
        ("mean inter-token latency", 1, "mean"),
        ("p99 inter-token latency", 1, "p99"),
    ):
        ours, base = (
            [1000 * getattr(latencies(run)[which], figure) for run in own] for own in (late, early)
        )
        show(f"{load:.0%} load, {name}, forward-complete", ours, "ms", 0)
        show("  eager", base, "ms", 0)
        show("  against eager", [a / b for a, b in zip(ours, base, strict=True)], "x", 2)


def _predict(by_load: list[list[Run]]) -> None:
    """Each run is predicted from the other loads of its repeat, which ran minutes from it."""
    shape, scheduling = Simulating(ranks=2, kv_blocks=KV_BLOCKS), Scheduling()
    for load, runs in zip(LOADS, by_load, strict=True):
        errors = []
        for repeat, real in enumerate(runs):
            others = [own[repeat] for own in by_load if own is not runs]
            costs = fit.fit(others, shape, scheduling)
            predicted = replace(real, samples=mesh.run(replayed(real), costs, scheduling))
            errors.append(100 * (latencies(predicted)[0].mean / latencies(real)[0].mean - 1))
        show(f"Simulator's error in mean TTFT, {load:.0%} load", errors, "%")

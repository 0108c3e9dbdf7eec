"""`headway simulate`: works out which meshes and traffic to run, runs them, and reports."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from headway.bench import report, workload
from headway.bench.samples import Run
from headway.bench.settings import Reporting, Traffic
from headway.bench.summary import series
from headway.common.errors import HeadwayError
from headway.common.options import flag
from headway.scheduler.settings import Scheduling
from headway.simulator import compare, fit, mesh
from headway.simulator.settings import Simulating
from headway.simulator.traffic import capacity, measured, offering, replayed

# The settings that make up the cost model.
COSTS = (
    *("step_ms", "token_us", "shared_token_us", "context_ns", "experts_ms"),
    *("expert_share", "transfer_us", "message_ms"),
)


def simulate(
    traffic: Traffic, simulating: Simulating, scheduling: Scheduling, reporting: Reporting
) -> None:
    _check(traffic, simulating, reporting)
    real = measured(path) if (path := simulating.replay or simulating.fit) else []
    if simulating.fit:
        fitted_on = measured(simulating.fit) if simulating.replay else real
        with _bar("Fitting", len(fit.STRIDES)) as advance:
            simulating = fit.fit(fitted_on, simulating, scheduling, advance)
        print("Fitted:", *(f"{flag(name)} {getattr(simulating, name):g}" for name in COSTS))
    variants = compare.variants(simulating, scheduling)
    runs = []
    for rate, requests in _workloads(traffic, simulating, scheduling, real):
        for name, settings in variants.items():
            with _bar(f"{rate:g}/s, {name}", len(requests)) as advance:
                runs.append(Run(name, rate, mesh.run(requests, *settings, advance)))
    about = {"simulated": True, "simulating": simulating, "scheduling": scheduling}
    shown = [replace(run, name=f"recorded: {run.name}") for run in real]
    report.report([*shown, *runs], reporting, about | ({} if real else {"traffic": traffic}))
    for index, own in enumerate(zip(*series(runs).values(), strict=True)):
        title = f"\nAt {own[0].rate:g} requests/s,"
        if simulating.split:
            print(title, compare.best_split(own, reporting))
        elif simulating.compare:
            print(title, "TTFT with everything on, against that without:")
            print(*compare.gains(own), sep="\n")
        elif real:
            print(title, "mean TTFT against the recorded run:")
            print(f"  {own[0].name}:", compare.against(own[0], real[index]))
    if all(sample.error for run in runs for sample in run.samples):
        raise HeadwayError("every request failed")


def _check(traffic: Traffic, simulating: Simulating, reporting: Reporting) -> None:
    if simulating.load and traffic.rate:
        raise HeadwayError("give --load or --rate, not both")
    if (simulating.fit or simulating.replay) and (simulating.load or traffic != Traffic()):
        raise HeadwayError("--fit and --replay take the traffic from their file, not from flags")
    if simulating.split and (
        simulating.compare or simulating.ranks == 1 or simulating.decode_ranks
    ):
        raise HeadwayError("--split divides --ranks, of at least 2, and excludes --compare")
    report.check(reporting, traffic.trace, simulating.fit, simulating.replay)


def _workloads(
    traffic: Traffic, simulating: Simulating, scheduling: Scheduling, real: list[Run]
) -> Iterator[tuple[float, list[workload.Request]]]:
    if real:
        yield from ((run.rate, replayed(run)) for run in real)
    elif simulating.load:
        lengths = [request.prompt_tokens for request in workload.plan(traffic, 1.0)]
        yield offering(traffic, simulating.load * capacity(simulating, scheduling, lengths))
    else:
        yield from ((rate, workload.plan(traffic, rate)) for rate in workload.rates(traffic))


@contextmanager
def _bar(title: str, total: int) -> Iterator[Callable[[], None]]:
    console = Console(stderr=True)
    columns = (title, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("", total=total)
        yield lambda: bar.advance(task)

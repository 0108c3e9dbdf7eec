"""Draws runs: against the rate if there was a sweep, else as distributions."""

from collections.abc import Sequence
from math import nan

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from headway.bench.samples import Run
from headway.bench.settings import Reporting
from headway.bench.summary import percentile, series, summarize, token_gaps
from headway.common.errors import HeadwayError, printable


def plot(runs: Sequence[Run], reporting: Reporting, path: str) -> None:
    named = series(runs)
    swept = len({run.rate for run in runs}) > 1
    figure = Figure(figsize=(12 if swept else 9, 4), dpi=130, layout="constrained")
    axes = list(figure.subplots(1, 3 if swept else 2))
    keys = []
    for number, (name, own) in enumerate(named.items()):
        colour = f"C{number}"
        own = sorted(own, key=lambda run: run.rate)
        (_sweep if swept else _distributions)(axes, own, reporting, colour)
        failed = sum(sample.error is not None for run in own for sample in run.samples)
        label = printable(name).replace("$", r"\$") + (f" ({failed} failed)" if failed else "")
        keys.append(Line2D([], [], color=colour, label=label))
    # An objective far above every measurement would flatten them.
    if reporting.ttft_objective <= 2 * (axes[0].get_ylim() if swept else axes[0].get_xlim())[1]:
        line = axes[0].axhline if swept else axes[0].axvline
        keys.append(line(reporting.ttft_objective, color="grey", ls=":", label="TTFT objective"))
    for each in axes:
        each.set(xlim=(0, None), ylim=(0, None))
        each.grid(alpha=0.25)
        each.spines[["top", "right"]].set_visible(False)
    figure.legend(handles=keys, loc="outside lower center", ncols=3, frameon=False)
    try:
        figure.savefig(path)
    except OSError as error:
        raise HeadwayError(f"cannot write {path}: {error.strerror}") from None


def _sweep(axes: list[Axes], runs: list[Run], reporting: Reporting, colour: str) -> None:
    rates = [run.rate for run in runs]
    tail = reporting.ttft_percentile
    for each, values, title, unit in (
        (axes[0], _ttfts, "Time to first token", "s"),
        (axes[1], _gaps, "Inter-token latency", "ms"),
    ):
        ordered = [sorted(values(run)) for run in runs]
        for percent, style in ((tail, "o-"), (50, ".--")):
            points = [percentile(own, percent) if own else nan for own in ordered]
            each.plot(rates, points, style, color=colour)
        each.set(title=f"{title}: p{tail:g}, and p50 dashed", ylabel=unit)
    axes[2].plot(rates, [summarize(r).output_tokens_per_second for r in runs], "o-", color=colour)
    axes[2].set(title="Throughput", ylabel="output tokens/s")
    for each in axes:
        each.set_xlabel("offered requests/s")


def _distributions(axes: list[Axes], runs: list[Run], _: Reporting, colour: str) -> None:
    for run in runs:
        ttfts, gaps = sorted(_ttfts(run)), sorted(_gaps(run))
        # Failed requests count, so a curve with some ends below 100%.
        for each, values, total in ((axes[0], ttfts, len(run.samples)), (axes[1], gaps, len(gaps))):
            shares = [100 * count / max(1, total) for count in range(len(values) + 1)]
            each.step([0, *values], shares, where="post", color=colour)
            each.set_ylim(0, 102)
    axes[0].set(title="Time to first token", xlabel="s", ylabel="% of requests within")
    axes[1].set(title="Inter-token latency", xlabel="ms", ylabel="% of tokens within")


def _ttfts(run: Run) -> list[float]:
    return [sample.ttft for sample in run.samples if sample.ttft is not None]


def _gaps(run: Run) -> list[float]:
    return [1000 * gap for s in run.samples if s.error is None for gap in token_gaps(s)]

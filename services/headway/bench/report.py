"""Shows runs as a table, and stores them. Runs of one name make a series."""

import importlib.util
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from headway.bench.samples import Run, write_runs
from headway.bench.settings import Reporting
from headway.bench.summary import Spread, Summary, series, summarize, sustained_rate, within
from headway.common.errors import HeadwayError, printable

MAX_CAUSES = 5  # Shown for one run. The JSON has them all.
NOTABLE_LAG = 0.05  # Seconds.

_COLUMNS = (
    *("Offered\nreq/s", "\nFailed", "TTFT ms\nmean", "\np50", "\np90", "\np99", "In\ntime"),
    *("ITL ms\nmean", "\np99", "Served\nreq/s", "Output\ntok/s"),
)


def check(reporting: Reporting, *inputs: str | None) -> None:
    """Call this first, so that no run is lost for want of a place to put it."""
    outputs = [Path(name).resolve() for name in (reporting.json, reporting.plot) if name]
    for name in inputs:
        if name and Path(name).resolve() in outputs:
            raise HeadwayError(f"the results would overwrite {name}")
    if reporting.plot is not None:
        if Path(reporting.plot).suffix.lower() not in (".png", ".svg", ".pdf"):
            raise HeadwayError(f"--plot: {reporting.plot} must end in .png, .svg or .pdf")
        if importlib.util.find_spec("matplotlib") is None:
            raise HeadwayError("--plot needs the extra `plot`: pip install matplotlib")
    for flag, name in (("--json", reporting.json), ("--plot", reporting.plot)):
        if name is None:
            continue
        try:
            existed = (path := Path(name)).is_symlink() or path.exists()
            path.open("a").close()
            if not existed:
                path.unlink()
        except OSError as error:
            raise HeadwayError(f"{flag}: cannot write {name}: {error.strerror}") from None


def report(runs: Sequence[Run], reporting: Reporting, about: Mapping[str, Any] = {}) -> None:
    """Prints the table, and writes the JSON, with `about` in it, and the plot if asked to."""
    try:
        # So wide that no figure is ever cut short.
        Console(width=1000).print(table(runs, reporting))
    finally:  # Also if the reader of the table has gone.
        if reporting.json:
            named = series(runs).items()
            figures = {
                "reporting": reporting,
                "summaries": [summarize(run) for run in runs],
                "sustained_rates": {name: sustained_rate(own, reporting) for name, own in named},
            }
            write_runs(reporting.json, runs, {**about, **figures})
    if reporting.plot:
        from headway.bench.plot import plot

        plot(runs, reporting, reporting.plot)


def table(runs: Sequence[Run], reporting: Reporting) -> RenderableType:
    parts: list[RenderableType] = []
    for name, own in series(runs).items():
        rows = Table(box=None, header_style="bold", pad_edge=False, collapse_padding=True)
        for column in _COLUMNS:
            rows.add_column(column, justify="right")
        notes = []
        for run in own:
            figures = summarize(run)
            rows.add_row(
                f"{run.rate:g}",
                Text(f"{figures.failed}/{figures.requests}", "bold red" if figures.failed else ""),
                *_milliseconds(figures.ttft, "mean", "p50", "p90", "p99"),
                f"{int(within(run, reporting.ttft_objective))}%",  # 89.9 must not pass for 90.
                *_milliseconds(figures.inter_token, "mean", "p99"),
                _number(figures.requests_per_second),
                _number(figures.output_tokens_per_second),
            )
            notes += [Text(f"At {run.rate:g}/s: {note}") for note in _notes(run, figures)]
        rate = sustained_rate(own, reporting)
        verdict = (
            f"Sustained with p{reporting.ttft_percentile:g} TTFT within "
            f"{reporting.ttft_objective:g} s: {f'{rate:g} requests/s' if rate else 'no rate'}"
        )
        parts += [Text(""), Text(printable(name), "bold"), rows, *notes, Text(verdict)]
    return Group(*parts[1:])


def _notes(run: Run, figures: Summary) -> Iterator[str]:
    if run.interrupted:
        yield "interrupted, so the figures cover only the requests that were sent"
    causes = list(figures.failures.items())
    for cause, count in causes[:MAX_CAUSES]:
        yield f"{count} failed: {printable(cause)}"
    if others := sum(count for _, count in causes[MAX_CAUSES:]):
        yield f"{others} failed for other causes"
    if figures.short_outputs:
        yield f"{figures.short_outputs} ended with fewer tokens than they asked for"
    if (figures.cached_share or 0) >= 0.01:
        yield f"{figures.cached_share:.0%} of prompt tokens came from the server's cache"
    if figures.max_send_lag > NOTABLE_LAG:
        yield f"TTFT includes up to {1000 * figures.max_send_lag:.0f} ms that this client was late"


def _milliseconds(spread: Spread | None, *names: str) -> list[str]:
    return [_number(1000 * getattr(spread, name)) if spread else "-" for name in names]


def _number(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"

"""Figures, the table, the plot and the JSON file, from samples with known answers."""

import sys
from dataclasses import replace

import pytest

from headway.bench.main import bench
from headway.bench.report import check, report
from headway.bench.samples import Run, Sample, read_runs
from headway.bench.settings import Reporting, Target, Traffic
from headway.bench.summary import Spread, spread, summarize, sustained_rate
from headway.common.errors import HeadwayError
from tests.figures.loads import pooled

FAILED = Sample(0, 0, 5, 2, [(0.1, 1)], ended=0.2, error="[red]\x1b[2Jfull[/]")


def run_of(rate, *ttfts, name="a"):
    samples = [FAILED if t is None else Sample(0, 0, 5, 2, [(t, 1), (9, 1)], 9) for t in ttfts]
    return Run(name, rate, samples)


def test_figures():
    late = Sample(1, 1.5, 10, 4, [(2, 1), (3, 2), (5, 1)], ended=5, cached_tokens=8)
    merged = Sample(2, 2, 30, 9, [(5, 1), (8, 1)], ended=8, usage_tokens=4, cached_tokens=2)
    figures = summarize(Run("a", 1, [FAILED, late, merged]))
    assert (figures.requests, figures.failures, figures.seconds) == (3, {FAILED.error: 1}, 8)
    assert figures.ttft == Spread(mean=2, p50=1, p90=3, p99=3)
    assert figures.inter_token == Spread(mean=1, p50=0.5, p90=3, p99=3)
    assert (figures.requests_per_second, figures.output_tokens_per_second) == (0.25, 1)
    assert (figures.cached_share, figures.short_outputs, figures.max_send_lag) == (0.25, 1, 0.5)
    assert spread(range(1, 101)) == Spread(50.5, 50, 90, 99)


def test_the_sustained_rate():
    goal = Reporting(ttft_objective=1, ttft_percentile=75)
    good, just = run_of(1, 1, 1, 1, 1), run_of(2, 1, 1, 1, 8)
    assert sustained_rate([just, good], goal) == 2
    assert sustained_rate([good, run_of(2, 1, 1, None, None)], goal) == 1
    assert sustained_rate([good, replace(just, interrupted=True)], goal) == 1
    assert sustained_rate([run_of(0.5, 8), good], goal) is None


@pytest.mark.processes  # On a new machine, matplotlib runs fc-list to find the fonts.
@pytest.mark.parametrize("rate", [1, 2], ids=["one rate", "a sweep"])
def test_a_report_of_several_series(tmp_path, capsys, rate):
    runs = [run_of(1, 0.25, 0.75), run_of(rate, None, name="$^$ [b]"), run_of(rate, name="empty")]
    reporting = Reporting(json=str(tmp_path / "out.json"), plot=str(tmp_path / "out.svg"))
    check(reporting)
    assert not list(tmp_path.iterdir())
    report(runs, reporting)
    shown = capsys.readouterr().out
    assert "1 0/2 500 250 750 750 100% 8500 8750 0.222 0.444" in " ".join(shown.split())
    assert "1 failed: [red]?[2Jfull[/]" in shown
    assert "$^$ [b]" in shown
    assert "[b] (1 failed)" in (tmp_path / "out.svg").read_text()
    assert read_runs(reporting.json) == runs


def test_results_never_overwrite_the_trace(tmp_path):
    (trace := tmp_path / "trace.jsonl").write_text("Not even valid, so nothing could be sent.")
    with pytest.raises(HeadwayError, match="would overwrite"):
        bench(Traffic(trace=str(trace)), Target(), Reporting(json=str(trace)))


def test_outputs_are_checked_first(tmp_path, monkeypatch):
    with pytest.raises(HeadwayError, match="--json: cannot write"):
        check(Reporting(json=str(tmp_path / "missing" / "out.json")))
    with pytest.raises(HeadwayError, match="must end in"):
        check(Reporting(plot=str(tmp_path / "out.txt")))
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(HeadwayError, match="pip install matplotlib"):
        check(Reporting(plot=str(tmp_path / "out.png")))


VERSION_1 = """{"format": "headway-bench", "version": 1, "runs": [{"name": "a", "rate": 0.5,
"interrupted": false, "samples": [{"planned": 1, "sent": 2, "prompt_tokens": 3, "max_tokens": 4,
"chunks": [[5, 1]], "ended": 6, "usage_tokens": 1, "cached_tokens": 0, "error": null,
"follows": null, "pause": 0}]}]}"""


def test_version_1_stays_readable(tmp_path):
    (path := tmp_path / "old.json").write_text(VERSION_1)
    assert read_runs(str(path)) == [Run("a", 0.5, [Sample(1, 2, 3, 4, [(5, 1)], 6, 1, 0)])]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', r"version: .*\(got 2\)"),
        ('"sent": 2', '"sent": NaN', "runs.0.samples.0.sent: .*finite"),
        ("[5, 1]", "[5, 0]", "runs.0.samples.0.chunks.0.1"),
        ('"follows": null', '"follows": 0', "not an earlier sample"),
        ("]}]}", "", "Invalid JSON"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, old, new, message):
    (path := tmp_path / "bad.json").write_text(VERSION_1.replace(old, new))
    with pytest.raises(HeadwayError, match=message):
        read_runs(str(path))


def test_pooled_repeats_keep_their_latency_and_throughput():
    run = run_of(1, 0.5, 2)
    twice, other = pooled([run, run_of(2, 1), run])
    assert [sample.ttft for sample in twice.samples] == [0.5, 2, 0.5, 2]
    assert summarize(twice).output_tokens_per_second == summarize(run).output_tokens_per_second
    assert other == run_of(2, 1)

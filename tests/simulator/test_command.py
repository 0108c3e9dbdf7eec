"""`headway simulate`, as a user runs it."""

import json
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from headway.bench.samples import Run, Sample, read_runs, write_runs
from headway.bench.settings import Reporting
from headway.bench.summary import summarize
from headway.cli import app
from headway.common.errors import HeadwayError
from headway.simulator.compare import best_split


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def simulate(flags):
    return CliRunner().invoke(app, ["simulate", *flags.split()], catch_exceptions=False).stdout


@pytest.mark.processes
def test_a_comparison_is_stored_as_simulated(tmp_path):
    flags = "--compare --ranks 2 --rate 5,50 --requests 20 --output-tokens 2 --json out.json"
    command = [sys.executable, "-m", "headway", "simulate", *flags.split()]
    shown = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    runs = read_runs("out.json")
    assert [run.rate for run in runs] == [5] * 5 + [50] * 5
    assert [run.name.removeprefix("simulated: 2 mixed, ") for run in runs[:5]] == [
        "eager, round-robin, no slices",
        "eager, balanced",
        "forward-complete, round-robin",
        "forward-complete, balanced, no slices",
        "forward-complete, balanced",
    ]
    assert shown.count("TTFT with everything on") == 2
    without_routing, defaults = (summarize(run).ttft for run in runs[7::2])
    [line] = [line for line in shown.splitlines()[-4:] if line.startswith("  routing:")]
    assert f"mean {defaults.mean:.3f} s against {without_routing.mean:.3f} s" in line
    assert f"median {defaults.p50:.3f} s against {without_routing.p50:.3f} s" in line
    assert json.loads((tmp_path / "out.json").read_text())["about"]["simulated"]


def test_a_split_gives_decoding_the_ranks_that_prefill_can_spare():
    """A rank computes 10,000 tokens a second at best, and 12,000 arrive."""
    flags = "--split --ranks 4 --rate 12 --requests 60 --prompt-tokens 1000 --output-tokens 8"
    flags += " --step-ms 5 --token-us 100 --max-step-tokens 1000 --transfer-us 0"
    assert "2 prefill + 2 decode" in simulate(f"{flags} --ttft-objective 0.5").splitlines()[-1]
    assert "no shape meets" in simulate(f"{flags} --ttft-objective 0.01")


def test_a_split_counts_the_wait_for_a_decode_rank():
    def run(name, wait, gap):
        chunks = [(0.1, 1), *((0.1 + wait + gap * token, 1) for token in range(1, 300))]
        return Run(name, 1, [Sample(0, 0, 20, 300, chunks, chunks[-1][0])])

    runs = [run("stalls once", 100, 0.06), run("steady", 0, 0.08)]
    assert best_split(runs, Reporting()).endswith("steady")


@pytest.mark.thorough
def test_a_fit_recovers_the_costs_and_predicts_another_run():
    costs = {"--step-ms": 40, "--token-us": 9000, "--shared-token-us": 6000, "--experts-ms": 100}
    truth = "--ranks 2 --output-tokens 8 " + " ".join(f"{k} {v}" for k, v in costs.items())
    simulate(f"{truth} --slice-ms 0 --rate 0.5 --json first.json")
    simulate(f"{truth} --rate 0.8 --seed 1 --json second.json")
    _, *flags = simulate("--ranks 2 --slice-ms 0 --fit first.json").splitlines()[0].split()
    found = dict(zip(flags[::2], map(float, flags[1::2]), strict=True))
    assert {name: found[name] for name in costs} == pytest.approx(costs, rel=0.05)
    error = simulate(f"--ranks 2 --replay second.json {' '.join(flags)}").split()[-1]
    assert abs(float(error.removesuffix("%"))) < 3


@pytest.mark.thorough
def test_a_fit_finds_the_cost_of_context_in_long_prompts():
    costs = "--step-ms 10 --token-us 800 --context-ns 300"
    traffic = "--prompt-tokens 32,1000,3000 --output-tokens 2 --requests 8 --rate 0.1"
    simulate(f"--ranks 1 {costs} {traffic} --json long.json")
    _, *flags = simulate("--ranks 1 --fit long.json").splitlines()[0].split()
    assert float(flags[flags.index("--context-ns") + 1]) == pytest.approx(300, rel=0.05)


def test_words_stand_for_tokens():
    assert "from the server's cache" in simulate("--text-prompts --workload chat --load 0.01")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--ranks 200 --groups 2", "400 ranks; at most 256"),
        ("--prefill-ranks 2", "go together"),
        ("--ranks 4 --prefill-ranks 2 --decode-ranks 2", "in place of --ranks"),
        ("--load 0.5 --rate 3", "not both"),
        ("--split --ranks 1", "at least 2"),
        ("--kv-blocks 1", "every request failed"),
        ("--fit absent.json", "cannot read absent.json"),
        ("--fit good.json --rate 2", "from their file"),
        ("--fit good.json --json good.json", "would overwrite good.json"),
        ("--fit good.json --kv-blocks 1", "fails in the simulation: over the context"),
        ("--replay failed.json", "has failures"),
        ("--replay two.json", "several servers"),
        ("--replay none.json", "no run"),
        ("--fit cached.json", "came from the prefix cache"),
    ],
)
def test_a_mistake_is_named(flags, cause):
    good = Run("a", 1, [Sample(0, 0, 20, 1, [(1.0, 1)], 1.0)])
    write_runs("cached.json", [Run("a", 1, [Sample(0, 0, 20, 1, [(1.0, 1)], cached_tokens=16)])])
    write_runs("good.json", [good])
    write_runs("two.json", [good, Run("b", 1, good.samples)])
    write_runs("failed.json", [Run("a", 1, [Sample(0, 0, 20, 1, error="refused")])])
    write_runs("none.json", [])
    with pytest.raises(HeadwayError, match=cause):
        simulate(flags)


def test_a_cost_must_be_a_number():
    result = CliRunner().invoke(app, ["simulate", "--step-ms", "nan"])
    assert result.exit_code == 2
    assert "--step-ms" in result.stderr

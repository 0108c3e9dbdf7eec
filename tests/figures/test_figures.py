"""`make bench` fails on a missed target, and on a recovery that did not happen."""

import math
import sys

import pytest

from headway.common.errors import HeadwayError
from tests.figures import __main__ as command
from tests.figures import fairness, mesh, scheduling, simulated
from tests.figures.behind import Round
from tests.figures.defaults import against_rivals
from tests.figures.mixes import DEFAULTS, Outcome, mixes
from tests.figures.report import AtLeast, AtMost, Figure
from tests.figures.served import served, wait_ready
from tests.figures.targets import prefill_target


@pytest.mark.parametrize(
    ("samples", "target", "verdict"),
    [
        ([1, 2, 2], AtLeast(2), "at least 2: met"),
        ([1, 1.99, 9], AtLeast(2), "at least 2: MISSED"),
        ([0.4, 0.4, 9], AtMost(0.4), "at most 0.4: met"),
        ([0.41], AtMost(0.4), "at most 0.4: MISSED"),
        ([math.nan, 3, 3], AtLeast(2), "at least 2: MISSED"),
        ([math.nan], AtMost(2), "at most 2: MISSED"),
    ],
)
def test_the_median_is_held_to_the_target(samples, target, verdict):
    figure = Figure("Speed", samples, "x", target=target)
    assert str(figure).endswith(verdict)
    assert figure.missed == verdict.endswith("MISSED")


def test_a_miss_fails_the_command_after_every_figure_is_printed(tiny_model, monkeypatch, capsys):
    def run(gap):
        gaps = [Figure("Gap", [gap], "ms", target=AtMost(3))]
        monkeypatch.setattr(scheduling, "gap", lambda model, spec: iter(gaps))
        monkeypatch.setattr(scheduling, "queue", lambda model, spec: iter([Figure("Q", [1], "x")]))
        monkeypatch.setattr(sys, "argv", ["figures", "gap", "queue", "--model", str(tiny_model)])
        command.main()

    run(gap=2)
    with pytest.raises(SystemExit, match=r"^headway: targets were missed: 1 in gap$"):
        run(gap=4)
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == ["Gap", "Q"] * 2


def test_a_rival_that_seems_to_lead_is_judged_by_fresh_rounds():
    asked = []

    def rate(mesh, seed):
        asked.append((mesh, seed))
        lucky = 200 if seed < 2 else 100
        return {"no flag": 100, "slower": 50, "lucky": lucky, "faster": 125}[mesh]

    own, shares = against_rivals(["no flag", "slower", "lucky", "faster"], rate, 2)
    assert (own, shares) == ([100] * 2, [[2] * 2, [1] * 5, [0.8] * 5])
    assert len(set(asked)) == len(asked), "a prompt that came twice would be in the cache"


def test_no_prefill_target_lies_beyond_the_machines_reach():
    assert prefill_target(2.0, ceiling=1000, peers_rate=100) == 2.0
    assert prefill_target(2.0, ceiling=200, peers_rate=100) == 1.7


def test_only_what_happens_during_the_long_prompt_counts_behind_it():
    shorts, tokens = [(1, 0.2), (9.9, 0.4)], [-9, -1, 2, 3, 11, 30]
    behind = Round(10, shorts, tokens, idle_ttft=0.1, idle_gap=0.02)
    assert behind.ttfts == pytest.approx([2, 4])
    assert behind.gaps == pytest.approx([30, 10, 80])
    assert behind.own_seconds == pytest.approx(10 - 0.1 - 2 * 0.02)


def test_a_floods_rate_does_not_depend_on_where_its_bursts_are_cut():
    receipts = [(-1, 1000), *((second, 1) for second in range(10) for _ in range(8))]
    assert fairness.rate(receipts, since=0) == pytest.approx(8)


def test_one_mix_that_stays_worse_over_further_seeds_fails_the_grid(monkeypatch):
    unlucky, worse, *_ = mixes()

    def ttft(mix, routing, scheduling, seed):
        is_slow = mix == worse or (mix, seed) == (unlucky, 0)
        return 1.06 if is_slow and (routing, scheduling) == ("round-robin", DEFAULTS) else 1

    def outcomes(cases):
        return {case: Outcome(ttft(*case), 1 if case[2] == DEFAULTS else 2, 1) for case in cases}

    monkeypatch.setattr(simulated, "outcomes", outcomes)
    misses = [figure.name.strip() for figure in simulated.grid("", None) if figure.missed]
    assert misses == [str(worse)] * len(simulated.RIVALS)


@pytest.mark.chaos
def test_a_recovery_counts_only_if_the_stream_was_replayed_and_kept_its_tokens(tiny_model):
    flags = ("--groups", "2", "--ranks", "1", "--threads", "1", "--kv-blocks", "128")
    with served(str(tiny_model), *flags) as running:
        tokens = mesh.undisturbed(running, [1, 2, 3], 1000)

        def silence(expected):
            wait_ready(running.scraper, 2)
            return mesh.longest_silence(running, "scheduler", [1, 2, 3], expected)

        assert silence(tokens) > 0
        with pytest.raises(HeadwayError, match="tokens changed"):
            silence([*tokens[:-1], tokens[-1] + 1])
        with pytest.raises(HeadwayError, match="was not replayed"):
            silence(tokens[: mesh.TOKENS_BEFORE_KILL])

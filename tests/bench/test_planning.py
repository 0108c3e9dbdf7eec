"""Workloads and traces."""

import os
from dataclasses import replace
from itertools import pairwise
from statistics import mean, stdev

import pytest
from typer.testing import CliRunner

from headway.bench import workload
from headway.bench.settings import Traffic
from headway.bench.workload import plan, rates, warm_up
from headway.cli import app
from headway.common.errors import HeadwayError


def test_a_seed_means_the_same_requests_everywhere():
    requests = plan(Traffic(), *rates(Traffic()))
    assert len(requests) == 24
    assert [(round(r.arrival, 1), r.prompt_tokens, r.max_tokens) for r in requests[:3]] == [
        (0.0, 32, 24),
        (2.3, 256, 24),
        (2.4, 32, 24),
    ]
    assert requests[0].prompt[:3] == (28368, 5743, 5761)


def test_poisson_gaps_are_exponential():
    requests = plan(Traffic(requests=5000, prompt_tokens="1,2", token_ids="5-9"), 50)
    gaps = [after.arrival - before.arrival for before, after in pairwise(requests)]
    assert (mean(gaps), stdev(gaps)) == pytest.approx((0.02, 0.02), rel=0.05)
    assert {token for request in requests for token in request.prompt} == {5, 6, 7, 8, 9}


@pytest.mark.parametrize("kind", ["poisson", "burst", "chat"])
def test_runs_share_no_prefix_but_rates_share_lengths(kind):
    traffic = Traffic(workload=kind)
    runs = [plan(traffic, 1), plan(traffic, 2), plan(replace(traffic, seed=1), 1)]
    starts = [{request.prompt[:2] for request in run} for run in [*runs, [warm_up(traffic)]]]
    assert len(set().union(*starts)) == sum(map(len, starts))
    assert [r.prompt_tokens for r in runs[0]] == [r.prompt_tokens for r in runs[1]]
    assert [r.arrival / 2 for r in runs[0]] == pytest.approx([r.arrival for r in runs[1]])


def test_bursts_keep_the_mean_rate():
    requests = plan(Traffic(workload="burst", requests=7, burst_size=3), 2)
    assert [request.arrival for request in requests] == [0, 0, 0, 1.5, 1.5, 1.5, 3]


@pytest.mark.parametrize("text", [False, True])
def test_a_chat_turn_extends_the_one_before(text):
    traffic = Traffic(workload="chat", requests=5, turns=3, prompt_tokens="10", text_prompts=text)
    requests = plan(traffic, 1)
    assert [r.follows for r in requests] == [None, 0, 1, None, 3]
    assert [r.prompt_tokens for r in requests] == [74, 108, 142, 74, 108]
    first, second, _, other, _ = (r.prompt.split() if text else r.prompt for r in requests)
    assert second[:74] == first != other
    assert first[:64] == other[:64]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rate": "1,fast"}, "--rate: 'fast' is not a number"),
        ({"rate": "0"}, "--rate: '0'"),
        ({"rate": "nan"}, "--rate: 'nan'"),
        ({"prompt_tokens": "1.5"}, "--prompt-tokens: '1.5' is not a whole number"),
        ({"token_ids": "9-5"}, "--token-ids"),
        ({"workload": "trace"}, "go together"),
        ({"trace": "missing.jsonl"}, "cannot read missing.jsonl"),
        ({"requests": 1000}, "exceed 10,000 tokens"),
        ({"workload": "chat", "prompt_tokens": "900"}, "conversation's prompt exceeds 2,000"),
    ],
)
def test_bad_settings_are_named(settings, message, monkeypatch):
    monkeypatch.setattr(workload, "MAX_RUN_TOKENS", 10_000)
    monkeypatch.setattr(workload, "MAX_TOKENS", 2_000)
    with pytest.raises(HeadwayError, match=message):
        plan(traffic := Traffic(**{"token_ids": "0-99"} | settings), rates(traffic)[0])


@pytest.mark.parametrize("name", ["think-seconds", "ttft-objective", "ttft-percentile", "timeout"])
def test_nan_is_in_no_flags_range(name, monkeypatch):
    monkeypatch.setattr("headway.bench.main.bench", lambda *_: None)
    result = CliRunner().invoke(app, ["bench", f"--{name}", "nan"])
    assert result.exit_code == 2
    assert f"--{name}" in result.stderr


def test_a_pipe_is_refused(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with pytest.raises(HeadwayError, match="is a pipe"):
        rates(Traffic(trace=str(pipe)))


def test_a_trace_is_sorted_and_paced(tmp_path):
    (path := tmp_path / "trace.jsonl").write_bytes(
        '\ufeff{"arrival": 104, "prompt": "caf\u00e9\u2028", "max_tokens": 3}\r\n\r\n'
        '{"arrival": 100, "prompt": [7, 8], "max_tokens": null}\r\n'
        '{"arrival": "101.0", "prompt_tokens": 5.0, "max_tokens": 1}'.encode()
    )
    traffic = Traffic(trace=str(path))
    assert rates(traffic) == [0.5]
    first, second, third = plan(traffic, 0.5)
    assert (first.arrival, first.prompt, first.max_tokens) == (0, (7, 8), 24)
    assert (second.arrival, second.prompt_tokens, second.max_tokens) == (1, 5, 1)
    assert (third.arrival, third.prompt, third.max_tokens) == (4, "caf\u00e9\u2028", 3)
    assert [request.arrival for request in plan(traffic, 2)] == [0, 0.25, 1]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"arrival": 1, "prompt": "a"', "Invalid JSON"),
        (b"[1]", "should be an object"),
        (b'{"prompt": "a"}', "arrival: Field required"),
        (b'{"arrival": NaN, "prompt": "a"}', "arrival: .*finite"),
        (b'{"arrival": 1}', "either prompt or prompt_tokens"),
        (b'{"arrival": 1, "prompt": "a", "prompt_tokens": 1}', "either prompt or prompt_tokens"),
        (b'{"arrival": 1, "prompt": ""}', "prompt.*at least 1"),
        (b'{"arrival": 1, "prompt": [1, -2]}', r"prompt.ids.1: .*\(got -2\)"),
        (b'{"arrival": 1, "prompt": "a", "max_tokens": true}', "max_tokens: .*integer"),
        (b'{"arrival": 1, "prompt": "a", "max_token": 5}', "max_token: .*not permitted"),
        (b'{"arrival": 1, "prompt": "caf\xe9"}', "utf-8"),
    ],
)
def test_a_bad_line_gets_its_number_and_cause(tmp_path, line, cause):
    (path := tmp_path / "trace.jsonl").write_bytes(b'{"arrival": 0, "prompt": "a"}\n\n' + line)
    with pytest.raises(HeadwayError, match=f"trace.jsonl, line 3: .*{cause}"):
        plan(Traffic(trace=str(path)), 1)

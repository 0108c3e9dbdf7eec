"""Requests for a simulation: at a given load, or as a real run had them."""

import random
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace

from headway.bench.samples import Run, read_runs
from headway.bench.settings import MAX_RUN_TOKENS, MAX_TOKENS, Traffic
from headway.bench.summary import MOST_CACHED, summarize
from headway.bench.workload import Request, plan
from headway.common.errors import HeadwayError
from headway.common.steps.cost import context, measure
from headway.common.steps.limits import BUDGET_CEILING
from headway.scheduler.policy.cost.budget import FLOOR
from headway.scheduler.settings import Scheduling
from headway.simulator.settings import Simulating
from headway.v1.exchange_pb2 import StepHeader


def capacity(simulating: Simulating, scheduling: Scheduling, lengths: Sequence[int] = ()) -> float:
    """Prompt tokens a second, if every step were full on every rank that takes prompts.

    The `lengths` of the prompts set what attention costs.
    """
    ranks = simulating.shape[0][1]
    attended = sum(context(0, length) for length in lengths) / max(1, sum(lengths))  # By a token.

    def seconds(tokens: int) -> float:
        header = StepHeader(tokens=tokens, context=round(tokens * attended))
        headers = dict.fromkeys(range(ranks), header)
        return simulating.seconds(measure(headers, 1, simulating.expert_share))

    longest = (scheduling.target_step_ms or scheduling.max_step_ms) / 1e3
    in_time = bisect_right(range(1, BUDGET_CEILING + 1), longest, key=seconds)
    budget = scheduling.max_step_tokens or max(FLOOR, in_time)
    return simulating.groups * ranks * budget / seconds(budget)


def offering(traffic: Traffic, tokens_per_second: float) -> tuple[float, list[Request]]:
    """The rate at which the traffic offers so many prompt tokens, and its requests at that rate."""
    requests = plan(traffic, 1.0)
    rate = tokens_per_second * len(requests) / max(1, sum(r.prompt_tokens for r in requests))
    rate = float(f"{rate:.4g}")
    return rate, [replace(request, arrival=request.arrival / rate) for request in requests]


def measured(path: str) -> list[Run]:
    """A file's runs, which must be whole: what a failed request cost the mesh is unknown."""
    runs = read_runs(path)
    if not runs or not all(run.samples for run in runs):
        raise HeadwayError(f"{path} has a run with no request, or no run")
    if len({run.name for run in runs}) > 1:
        raise HeadwayError(f"{path} has runs of several servers; give one server's")
    for run in runs:
        if run.interrupted or any(sample.ttft is None for sample in run.samples):
            raise HeadwayError(f"{path}: the run at rate {run.rate:g} has failures, or was cut off")
        chat = any(sample.follows is not None for sample in run.samples)
        if not chat and (share := summarize(run).cached_share or 0) > MOST_CACHED:
            raise HeadwayError(
                f"{path}: {share:.0%} of the prompts at rate {run.rate:g} came from the prefix "
                "cache, which a replay cannot restore; record it with another --seed"
            )
        lengths = [n for s in run.samples for n in (s.prompt_tokens, s.output_tokens)]
        if max(lengths) > MAX_TOKENS or sum(lengths) > MAX_RUN_TOKENS:
            limits = f"{MAX_TOKENS:,} tokens in a request or {MAX_RUN_TOKENS:,} in all"
            raise HeadwayError(f"{path}: the run at rate {run.rate:g} has over {limits}")
    return runs


def replayed(run: Run) -> list[Request]:
    """Samples hold no tokens. Prompts are random, but for the prefixes that a chat shares."""
    rng, ids = random.Random(0), list(range(1, 30_000))
    chat = any(sample.follows is not None for sample in run.samples)
    openers = [s for s in run.samples if chat and s.follows is None]
    shared = max((min(s.cached_tokens or 0, s.prompt_tokens) for s in openers), default=0)
    prompts: list[tuple[int, ...]] = []
    system = tuple(rng.choices(ids, k=shared))
    for sample in run.samples:
        start = system if sample.follows is None else prompts[sample.follows]
        rest = tuple(rng.choices(ids, k=sample.prompt_tokens - len(start)))
        prompts.append((start + rest)[: sample.prompt_tokens])
    return [
        Request(max(0, s.planned), prompt, s.output_tokens, s.follows, max(0, s.pause))
        for s, prompt in zip(run.samples, prompts, strict=True)
    ]

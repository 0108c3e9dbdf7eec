"""Finds the costs under which the simulator best reproduces real runs."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headway.bench.samples import Run, Sample
from headway.bench.summary import token_gaps
from headway.common.errors import HeadwayError
from headway.scheduler.settings import Scheduling
from headway.simulator import mesh
from headway.simulator.settings import Simulating
from headway.simulator.traffic import replayed

# A request that just misses a step waits a whole one, so the error is jagged. Each round takes its
# slopes over one of these strides, in shares of a cost's first guess. A long stride sees the trend;
# a short one changes no batch, and so sees the costs alone.
STRIDES = (0.3, 0.1, 1e-5, 0.03, 1e-5, 1e-5, 0.01, 1e-5, 1e-5, 1e-5)
DAMPINGS = (1e-7, 1e-4, 1e-2)  # Each round tries all, and keeps the best.
OUTLIER = 0.05  # A greater relative error pulls no harder than this one.
LEAST = 1e-3  # Of a guess: a step cannot be free.
LONG_PROMPT = 1000  # Tokens. Shorter prompts' attention is lost in their other costs.

Vector = NDArray[np.float64]


def fit(
    runs: Sequence[Run],
    simulating: Simulating,
    scheduling: Scheduling,
    on_round: Callable[[], None] = lambda: None,
) -> Simulating:
    """Damped Gauss-Newton on the logarithms of TTFTs and token gaps."""
    guess = _guess([sample for run in runs for sample in run.samples], simulating)
    simulating = replace(simulating, shared_token_us=0.0)  # Unless it can be fitted.
    requests = [replayed(run) for run in runs]
    wanted, weights = np.hstack([_features(run.samples, run.samples) for run in runs])

    def costs(shares: Vector) -> Simulating:
        found: dict[str, Any] = {n: guess[n] * float(x) for n, x in zip(guess, shares, strict=True)}
        return replace(simulating, **found)

    def errors(shares: Vector) -> Vector:
        features = []
        for run, own in zip(runs, requests, strict=True):
            samples = mesh.run(own, costs(shares), scheduling)
            if error := next((sample.error for sample in samples if sample.error), None):
                raise HeadwayError(f"--fit: a request fails in the simulation: {error}")
            features.append(_features(samples, run.samples)[0])
        result: Vector = np.hstack(features) - wanted
        return result

    best = np.full(len(guess), 0.5)
    error, axes = errors(best), np.eye(len(guess))
    for stride in STRIDES:
        slopes = np.stack([(errors(best + stride * axis) - error) / stride for axis in axes], 1)
        jaggedness = np.maximum(1, np.abs(slopes) @ best) ** 2  # 1 if a time is a sum of costs.
        pulls = slopes.T * weights / np.hypot(error, OUTLIER) / jaggedness
        curvature, gradient = pulls @ slopes, pulls @ error
        free = (best > LEAST) | (gradient < 0)  # The others are held at their bound.
        trials = [(best, error)]
        for damping in DAMPINGS:
            damped = curvature * np.outer(free, free) + damping * (curvature.max() + 1) * axes
            shares = np.maximum(best - np.linalg.solve(damped, gradient * free), LEAST)
            trials.append((shares, errors(shares)))
        best, error = min(trials, key=lambda trial: weights @ np.hypot(trial[1], OUTLIER))
        on_round()
    return costs(best)


def _guess(samples: list[Sample], simulating: Simulating) -> dict[str, float]:
    """The costs that such a mesh can reveal, sized by the quickest gap and the quickest prompt."""
    ttfts = [max(sample.ttft or 0, 1e-4) for sample in samples]
    gaps = [gap for sample in samples for gap in token_gaps(sample)]
    step = max(float(np.percentile(gaps or ttfts, 10)), 1e-4)
    uncached = [max(1, sample.prompt_tokens - (sample.cached_tokens or 0)) for sample in samples]
    token = float(np.percentile(np.divide(ttfts, uncached), 10))
    guess = {"step_ms": 1e3 * step, "token_us": 1e6 * token, "experts_ms": 1e3 * step}
    if any(size > 1 for _, size in simulating.shape):  # A lone rank is both fullest and mean.
        guess["shared_token_us"] = 1e6 * token
    if (longest := max(sample.prompt_tokens for sample in samples)) >= LONG_PROMPT:
        guess["context_ns"] = 1e9 * token / longest
    if simulating.decode_ranks and gaps:
        guess["transfer_us"] = 1e5 * token
    return guess


def _features(samples: Sequence[Sample], real: Sequence[Sample]) -> Vector:
    """A row of logarithms, and a row of weights that make each kind of figure count alike."""
    ttfts = [sample.ttft or 0 for sample in samples]
    gaps = [token_gaps(s) for s, like in zip(samples, real, strict=True) if len(like.chunks) > 1]
    kinds: list[Any] = [ttfts, [np.mean(ttfts)]]
    if gaps := [own or [0.0] for own in gaps]:
        quantiles = np.percentile(np.concatenate(gaps), np.arange(1, 100, 2), method="nearest")
        kinds += [[np.mean(own) for own in gaps], quantiles]
    rows = [(np.log(np.maximum(kind, 1e-4)), np.full(len(kind), 1 / len(kind))) for kind in kinds]
    return np.hstack(rows)

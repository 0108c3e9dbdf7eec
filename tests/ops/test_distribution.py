"""Sampling, with the real noise, draws from the distribution that its options define."""

import numpy as np
import pytest

from headway.ops.checks.inputs import uniform_draws
from headway.ops.cpu import CpuOps
from headway.ops.draws import noise, noise_keys
from tests.support.ops import tensor

DRAWS = 40_000
PROBABILITIES = np.array([0.05, 0.3, 0.02, 0.2, 0.08, 0.25, 0.1])


def only(*tokens):
    return np.where(np.isin(np.arange(7), tokens), PROBABILITIES, 0)


def chi_square(counts, weights):
    """As a multiple of the value that chance exceeds about once in 30,000 tries."""
    assert not counts[weights == 0].any()
    expected = weights[weights > 0] / weights.sum() * counts.sum()
    freedom = len(expected) - 1
    limit = freedom * (1 - 2 / (9 * freedom) + 4 * np.sqrt(2 / (9 * freedom))) ** 3
    return ((counts[weights > 0] - expected) ** 2 / expected).sum() / limit


def sample(seeds, positions, **options):
    logits = tensor(np.tile(np.log(PROBABILITIES).astype(np.float32), (DRAWS, 1)))
    seeds, positions = (np.broadcast_to(x, DRAWS).astype(np.int64) for x in (seeds, positions))
    return (
        CpuOps(1)
        .sample(
            logits, uniform_draws(noise(noise_keys(seeds), positions), alternatives=-1, **options)
        )
        .ids
    )


@pytest.mark.parametrize("along", ["seeds", "positions"])
@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, PROBABILITIES),
        ({"temperature": 0.5}, PROBABILITIES**2),
        ({"top_k": 3}, only(1, 5, 3)),
        ({"top_p": 0.8}, only(1, 5, 3, 6)),
        ({"top_k": 4, "top_p": 0.6}, only(1, 5)),
        ({"min_p": 0.25}, only(1, 5, 3, 6, 4)),
        (
            {"penalties": [(2, 1, np.log(10)), (1, 2, 0)]},
            np.array([0.05, 0.09, 0.2, 0.2, 0.08, 0.25, 0.1]),
        ),
    ],
)
def test_frequencies(options, weights, along):
    counter = np.arange(DRAWS) - DRAWS // 2 * (along == "seeds")
    ids = sample(counter, 5, **options) if along == "seeds" else sample(42, counter, **options)
    assert chi_square(np.bincount(ids, minlength=7), weights) < 1


def test_the_test_notices_a_temperature_that_is_a_tenth_off():
    ids = sample(np.arange(DRAWS), 5, temperature=1.1)
    assert chi_square(np.bincount(ids), PROBABILITIES) > 1


@pytest.mark.parametrize(("seed_step", "position_step"), [(0, 1), (1, 0), (1, -1)])
def test_neighbouring_draws_are_independent(seed_step, position_step):
    seeds = np.arange(DRAWS) * 2
    pairs = sample(seeds, 9) * 7 + sample(seeds + seed_step, 9 + position_step)
    assert (
        chi_square(np.bincount(pairs, minlength=49), np.outer(PROBABILITIES, PROBABILITIES).ravel())
        < 1
    )

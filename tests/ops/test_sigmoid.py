"""Routing by sigmoid, in groups, and the gate of a shared expert."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from headway.ops.checks.inputs import floats
from headway.ops.paddle_backend import PaddleOps
from tests.support.ops import drive


def logits(*p):
    return np.log(np.divide([p], np.subtract(1, [p]))).astype(np.float32)


@pytest.mark.parametrize(
    ("options", "ids", "shares"),
    [
        ({}, [0, 6], [0.9, 0.7]),
        # The best two of each group sum to 1.0, 1.1 and 0.9.
        ({"groups": 3, "top_groups": 1}, [4, 3], [0.6, 0.5]),
        ({"groups": 3, "top_groups": 2}, [0, 4], [0.9, 0.6]),
        # The bias counts in the choice of groups and of experts, and in no share.
        ({"groups": 3, "top_groups": 1, "bias": [0] * 8 + [0.8]}, [8, 6], [0.1, 0.7]),
        # However low the merits are, an expert of another group stays out.
        ({"groups": 3, "top_groups": 1, "bias": [-5] * 9}, [4, 3], [0.6, 0.5]),
    ],
)
def test_the_choice_and_the_shares(ops, options, ids, shares):
    scores = logits(0.9, 0.1, 0.05, 0.5, 0.6, 0.01, 0.7, 0.2, 0.1)
    if "bias" in options:
        options = options | {"bias": np.float32(options["bias"])}
    for backend in (ops, PaddleOps()):
        for normalise, total in (False, 1), (True, sum(shares)):
            found = drive(backend).route(scores, 2, normalise, sigmoid=True, scale=2.5, **options)
            assert found[0].tolist() == [ids]
            assert_allclose(found[1][0], np.multiply(shares, 2.5 / total), rtol=1e-5)


def test_choices_stay_in_range_among_nans_and_shares_finite_when_sigmoids_underflow(ops):
    scores = np.float32([[np.nan] * 6, [1, np.nan, 2, 0, np.nan, 3], [-200] * 6])
    ids, shares = drive(ops).route(scores, 4, sigmoid=True, groups=3, top_groups=2)
    assert all(len({*chosen} & {*range(6)}) == 4 for chosen in ids)
    assert np.isnan(shares[0]).all() and shares[2].max() < 1e-10


@pytest.mark.parametrize(
    ("experts", "top_k", "groups", "top_groups", "sigmoid", "cause"),
    [
        (8, 2, 2, 1, False, "only sigmoid routing"),
        (8, 2, 3, 1, True, "same number of experts"),
        (8, 1, 8, 1, True, "at least 2"),
        (8, 5, 2, 1, True, "fewer experts than top_k"),
        (8, 2, 2, 3, True, "between 1 and groups"),
        (8, 2, 0, 0, True, "between 1 and groups"),
        (66, 2, 33, 1, True, "at most 32"),
    ],
)
def test_groups_that_cannot_be(ops, rng, experts, top_k, groups, top_groups, sigmoid, cause):
    rule = {"sigmoid": sigmoid, "groups": groups, "top_groups": top_groups}
    with pytest.raises(ValueError, match=cause):
        drive(ops).route(floats(rng, 1, experts), top_k, **rule)


def test_gate(ops, rng):
    x, p = floats(rng, 3, 37), [0.01, 0.5, 0.8]
    for backend in (ops, PaddleOps()):
        assert_allclose(drive(backend).gate(x, logits(*p).T.copy()), x * np.c_[p], rtol=1e-5)
    with pytest.raises(ValueError, match="scores has the wrong shape"):
        drive(ops).gate(x, floats(rng, 2, 1))

"""Every instruction set that this machine runs, against the oracle."""

import numpy as np
import paddle
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from headway.ops.checks.cases import CASES, WHOLE
from headway.ops.checks.driver import Driver, difference
from headway.ops.checks.inputs import floats, ints, uniform_draws, weights
from headway.ops.draws import FILTERS
from headway.ops.oracle import Oracle
from headway.ops.paddle_backend import PaddleOps
from tests.support.ops import drive, masked, tensor

oracle = PaddleOps()


def close(ours, theirs, tolerance=2e-5):
    assert np.isfinite(theirs).all()
    assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_the_oracle_is_the_same_on_numpy_and_on_paddle(case):
    assert (
        difference(case.run(Driver(Oracle(), kv_dtype="float32")), case.run(drive(oracle))) < 2e-5
    )


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_a_kernel_matches_the_oracle(ops, case):
    """Unlike the doctor's, these inputs have all their bits, and new memory holds NaN."""
    run = case.prepare(rounded=False)
    close(run(drive(ops), WHOLE), run(Driver(Oracle(), kv_dtype="float32"), WHOLE))


@pytest.mark.parametrize(
    ("queries", "keys", "group"), [(72, 24, 12), (256, 128, 128), (70, 22, 0), (2, 2, 0)]
)
def test_norm_qk_leaves_the_values_alone(ops, rng, queries, keys, group):
    qkv, weight = floats(rng, 9, queries + 2 * keys) * 3, floats(rng, queries + keys)
    ours = drive(ops).norm_qk(qkv, weight, queries, group)
    close(ours, drive(oracle).norm_qk(qkv, weight, queries, group))
    assert_array_equal(ours[:, -keys:], qkv[:, -keys:])
    last = qkv[:, -keys - (group or keys) : -keys]
    normed = last / np.sqrt((last**2).mean(1, keepdims=True) + 0.01) * weight[-last.shape[1] :]
    close(ours[:, -keys - last.shape[1] : -keys], normed)


@pytest.mark.parametrize("normalise", [True, False])
@pytest.mark.parametrize("biased", [True, False])
@pytest.mark.parametrize(("experts", "top_k"), [(64, 6), (5, 5), (19, 1)])
def test_ways_to_route(ops, rng, experts, top_k, biased, normalise):
    scores = floats(rng, 30, experts) * 2
    bias = floats(rng, experts) / 10 if biased else None
    p = np.exp(scores) / np.exp(scores).sum(1, keepdims=True)
    best = np.argsort(-(p + bias if biased else p))[:, :top_k]
    chosen = np.take_along_axis(p, best, 1)
    for backend in (ops, oracle):
        ids, shares = drive(backend).route(scores, top_k, normalise, bias)
        assert_array_equal(ids, best)
        close(shares, chosen / chosen.sum(1, keepdims=True) if normalise else chosen)


def test_a_bias_may_choose_experts_whose_probabilities_underflow(ops):
    scores, bias = np.float32([[0, -200, -200, -200]]), np.float32([0, 0, 2, 2])
    for backend in (ops, oracle):
        ids, shares = drive(backend).route(scores, 2, bias=bias)
        assert (ids.tolist(), shares.tolist()) == ([[2, 3]], [[0.5, 0.5]])


def test_routing_stays_in_range_among_nans_and_breaks_ties_by_id(ops):
    ids = paddle.zeros([2, 3], "int32")
    ops.route(tensor([[float("nan")] * 4, [1.0, 2.0, 2.0, 1.0]]), ids, paddle.zeros([2, 3]))
    assert ids.tolist() == [[0, 1, 2], [1, 2, 0]]


@pytest.mark.parametrize("choices", [range(10), [4], [0, 9]], ids=["spread", "one", "none own"])
def test_experts_fill_only_their_own_slots(ops, rng, choices):
    inputs = floats(rng, 40, 52) * 4, ints(rng.choice(choices, (40, 3)))
    stacks = weights(rng, 4, 2 * 21, 52), weights(rng, 4, 52, 21)
    ours = drive(ops).experts(*inputs, *stacks, first=3)
    close(ours, drive(oracle).experts(*inputs, *stacks, first=3))
    assert_array_equal((ours == 7).all(-1), (inputs[1] < 3) | (inputs[1] > 6))


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.05), ("float16", 0.006)])
@pytest.mark.parametrize(
    "case", [case for case in CASES if case.operation == "attention"], ids=lambda case: case.name
)
def test_attention_over_16_bits(ops, case, dtype, tolerance):
    run = case.prepare(rounded=False)
    close(run(drive(ops, dtype), WHOLE), run(drive(oracle, dtype), WHOLE), tolerance)


@pytest.mark.parametrize(
    "case", [case for case in CASES if case.operation == "sample"], ids=lambda case: case.name
)
def test_sampling_with_masks_of_every_density(ops, rng, case):
    options = {name: value for name, value in case.options.items() if name in FILTERS}
    logits, allowed = (
        tensor(floats(rng, 24, 301) * 3),
        rng.random((4, 301)) < [[0.5], [0.03], [1], [0]],
    )
    draws = uniform_draws([0.0, *rng.random(23)], alternatives=5, **options)
    draws = masked(draws, allowed, np.arange(24) % 5 - 1)
    for field, expected in zip(
        ops.sample(logits, draws), oracle.sample(logits, draws), strict=True
    ):
        close(field, expected)


@pytest.mark.parametrize("temperature", [0, 1e-6, 1, 100])
def test_a_mask_outranks_penalties_and_filters_and_leaves_the_scores_alone(ops, rng, temperature):
    logits, allowed = floats(rng, 4, 70), np.zeros((3, 70), bool)
    logits[:, 31] = -500
    allowed[0, 31] = allowed[1, 69] = True
    options = {"top_k": 1, "min_p": 0.5, "alternatives": 2, "penalties": [(5, 1, 1000)]}
    free = uniform_draws([0.0, 0.999, 0.5, 0.5], temperature=temperature, **options)
    drawn = ops.sample(tensor(logits), masked(free, allowed, [0, 1, 2, -1]))
    assert drawn.ids.tolist() == [31, 69, -1, 5]
    scored = ops.sample(tensor(logits), free._replace(given=ints([31, 69, 0, 5])))
    for ours, expected in zip(drawn, scored, strict=True):
        assert_array_equal(ours[[0, 1, 3]], expected[[0, 1, 3]])


@pytest.mark.parametrize("vocabulary", [32, 64, 49152])
def test_a_mask_has_no_spare_word_when_the_vocabulary_fills_its_last(ops, rng, vocabulary):
    allowed = np.arange(vocabulary)[None] == vocabulary - 1
    draws = masked(uniform_draws([0.5]), allowed, [0])
    assert draws.masks.shape == (1, vocabulary // 32)
    for backend in (ops, oracle):
        drawn = backend.sample(tensor(floats(rng, 1, vocabulary)), draws)
        assert drawn.ids.tolist() == [vocabulary - 1]


def test_a_row_that_is_not_finite_fails_alone(ops, rng):
    logits = floats(rng, 3, 50)
    logits[0, 49], logits[2, 0] = np.nan, np.inf
    drawn = ops.sample(tensor(logits), uniform_draws([0.5] * 3, temperature=0))
    assert drawn.ids.tolist() == [-1, logits[1].argmax(), -1]

"""Every instruction set that this machine runs, against the oracle."""

import numpy as np
import paddle
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from headway.doctor.cases import CASES
from headway.ops.checks.driver import Driver, difference, floats, ints, uniform_draws, weights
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


@pytest.mark.parametrize(
    ("rows", "columns", "depth"),
    [(1, 1, 1), (1, 300, 64), (2, 129, 17), (7, 33, 100), (13, 259, 72), (230, 140, 1030)],
)
def test_linear(ops, rng, rows, columns, depth):
    x, weight = floats(rng, rows, depth), weights(rng, columns, depth)
    for accumulate in (False, True):
        close(drive(ops).linear(x, weight, accumulate), drive(oracle).linear(x, weight, accumulate))


@pytest.mark.parametrize(("rows", "columns", "depth"), [(1, 1, 1), (2, 129, 17), (37, 70, 100)])
def test_swiglu(ops, rng, rows, columns, depth):
    x, gate_up = floats(rng, rows, depth) * 3, weights(rng, 2 * columns, depth)
    close(drive(ops).swiglu(x, gate_up), drive(oracle).swiglu(x, gate_up))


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


def test_embed_and_norm(ops, rng):
    table, gain, ids = weights(rng, 1, 77, 50), floats(rng, 50), ints(rng.permutation(77))

    def run(ops):
        embedded, normed = paddle.zeros([77, 50]), paddle.zeros([77, 50])
        ops.embed(ops.pack(table), 77, ids, 12.0, embedded)
        ops.rms_norm(embedded, tensor(gain), 0.01, normed)
        return np.stack([embedded.numpy(), normed.numpy()])

    close(run(ops), run(oracle))


@pytest.mark.parametrize(("experts", "top_k"), [(32, 8), (5, 5), (64, 1), (128, 20)])
def test_route_and_combine(ops, rng, experts, top_k):
    scores, outputs, hidden = (
        floats(rng, 9, experts) * 5,
        floats(rng, 9, top_k, 37),
        floats(rng, 9, 37),
    )

    def run(ops):
        ids, shares, out = (
            paddle.zeros([9, top_k], "int32"),
            paddle.zeros([9, top_k]),
            tensor(hidden),
        )
        ops.route(tensor(scores), ids, shares)
        ops.combine(tensor(outputs), shares, 0.22, out)
        return np.hstack([ids.numpy(), shares.numpy(), out.numpy()])

    close(run(ops), run(oracle))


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


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("float32", 2e-5), ("bfloat16", 0.05), ("float16", 0.006)]
)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "block_size"),
    [(4, 2, 64, 16), (6, 2, 12, 5), (1, 1, 2, 1), (14, 1, 24, 40)],
)
def test_attention(ops, rng, dtype, tolerance, heads, kv_heads, size, block_size):
    sequences = [floats(rng, length, (heads + 2 * kv_heads) * size) for length in (1, 47, 16)]
    ours, theirs = (
        np.vstack(drive(backend, dtype).attention(sequences, heads, kv_heads, block_size, 23))
        for backend in (ops, oracle)
    )
    close(ours, theirs, tolerance)


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0},
        {"temperature": 0.6},
        {"top_k": 9},
        {"top_p": 0.7},
        {"top_p": 1e-9},
        {"min_p": 0.2},
        {"temperature": 2, "top_k": 40, "top_p": 0.9, "min_p": 0.1},
        {"given": 300},
        {"temperature": 0, "penalties": [(token, 1.5, -1.0) for token in range(0, 301, 2)]},
    ],
    ids=lambda options: ",".join(options),
)
@pytest.mark.parametrize("masks", [False, True], ids=["free", "masked"])
def test_sample(ops, rng, options, masks):
    logits = tensor(floats(rng, 24, 301) * 3)
    draws = uniform_draws([0.0, *rng.random(23)], alternatives=5, **options)
    if masks:
        allowed = rng.random((4, 301)) < [[0.5], [0.03], [1], [0]]
        draws = masked(draws, allowed, np.arange(24) % 5 - 1)
    ours, theirs = ops.sample(logits, draws), oracle.sample(logits, draws)
    for field, expected in zip(ours, theirs, strict=True):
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

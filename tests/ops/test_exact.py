"""Invariant 5, kernel by kernel."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from headway.ops.checks.inputs import floats, ints, uniform_draws, weights
from headway.ops.cpu import ReferenceOps
from headway.ops.precision import KV_DTYPES
from tests.support.ops import drive, masked, tensor


@pytest.fixture
def other(ops):
    """Another build than `ops`, on one thread, so that no set is compared with itself."""
    return ReferenceOps(ops)


def test_a_row_of_a_product_does_not_depend_on_its_batch(ops, other, rng):
    x, weight = floats(rng, 130, 1001), weights(rng, 166, 1001)
    whole = drive(other).linear(x, weight)
    for rows in [*range(1, 15), 25, 97, 130]:
        assert_array_equal(drive(ops).linear(x[-rows:], weight), whole[-rows:])


def test_a_row_of_a_gated_product_a_qk_norm_or_a_routing_does_not_depend_on_its_batch(
    ops, other, rng
):
    x, gate_up = floats(rng, 600, 150), weights(rng, 2 * 70, 150)
    gain, bias = floats(rng, 120), floats(rng, 150) / 50

    def run(ops, x):
        return [
            drive(ops).swiglu(x, gate_up),
            drive(ops).norm_qk(x, gain, 90, 30),
            drive(ops).norm_qk(x, gain, 90, 0),
            *drive(ops).route(x, 19, normalise=False),
            *drive(ops).route(x, 19, bias=bias),
        ]

    whole = run(other, x)
    for rows in (1, 2, 7, 13, 600):
        for part, expected in zip(run(ops, x[-rows:]), whole, strict=True):
            assert_array_equal(part, expected[-rows:])


def test_an_experts_output_does_not_depend_on_its_batch_or_its_rank(ops, other, rng):
    x, ids = floats(rng, 60, 96), ints(rng.integers(0, 6, (60, 2)))
    gate_up, down = weights(rng, 6, 2 * 70, 96), weights(rng, 6, 96, 70)
    whole = drive(other).experts(x, ids, gate_up, down)
    for rows in (1, 9, 60):
        part = drive(ops).experts(x[:rows], ids[:rows], gate_up[2:], down[2:], first=2)
        own = ids[:rows] >= 2
        assert_array_equal(part[own], whole[:rows][own])


@pytest.mark.parametrize("dtype", KV_DTYPES)
@pytest.mark.parametrize(("block_size", "chunk"), [(16, 1), (1, 150), (7, 13), (64, 32)])
def test_attention_does_not_depend_on_chunks_blocks_or_company(
    ops, other, rng, dtype, block_size, chunk
):
    sequences = [floats(rng, length, 10 * 40) for length in (150, 31)]
    ours = drive(ops, dtype).attention(sequences, 6, 2, block_size, chunk)
    for qkv, got in zip(sequences, ours, strict=True):
        [expected] = drive(other, dtype).attention([qkv], 6, 2, 16, 150)
        assert np.isfinite(expected).all()
        assert_array_equal(got, expected)


@pytest.mark.parametrize("window", [0, 3, 45])
@pytest.mark.parametrize(("block_size", "head_size"), [(16, 64), (5, 6), (37, 72)])
def test_a_prompts_attention_has_the_bits_of_decoding(ops, rng, window, block_size, head_size):
    """They have a kernel each. 230 rows give runs of every size, over many stretches."""
    sequences, sinks = [floats(rng, 230, 5 * head_size)], floats(rng, 3)
    decoded, *prompts = (
        drive(ops).attention(sequences, 3, 1, block_size, chunk, window=window, sinks=sinks)
        for chunk in (1, 9, 101, 230)
    )
    assert np.isfinite(decoded).all()
    for prompt in prompts:
        assert_array_equal(prompt, decoded)


def test_sampling_does_not_depend_on_the_batch(ops, other, rng):
    logits, noise = floats(rng, 20, 5003) * 3, rng.random(20)
    allowed, mask_rows = rng.random((2, 5003)) < 0.3, np.arange(20) % 3 - 1

    def run(ops, rows):
        draws = uniform_draws(noise[rows], top_p=0.9, alternatives=4)
        return ops.sample(tensor(logits[rows]), masked(draws, allowed, mask_rows[rows]))

    whole = run(ops, slice(20))
    for row in range(20):
        for one, many in zip(run(other, slice(row, row + 1)), whole, strict=True):
            assert_array_equal(one[0], many[row])

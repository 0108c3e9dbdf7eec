"""Formats and biases, on every instruction set that this machine runs."""

import numpy as np
import paddle
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from headway.ops import bfloat16
from headway.ops.checks.inputs import floats, fp8_weights, ints, mxfp4_weights, weights
from headway.ops.cpu import CpuOps, ReferenceOps
from headway.ops.interface import Clamp
from headway.ops.paddle_backend import PaddleOps
from headway.ops.precision import Precision
from headway.ops.weights import FP8_BYTES, MXFP4_BYTES, Fp8, Mxfp4
from tests.support.ops import drive, tensor

FP4 = [0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6]


def test_mxfp4_means_what_the_checkpoints_mean(ops):
    """Row r has the scale 2^(r - 127), and codes 0 to 15 and then 15 to 0."""
    rising = bytes.fromhex("1032547698badcfe")
    falling = bytes.fromhex("efcdab8967452301")
    exponents = np.array([20, 100, 126, 127, 128, 200], np.uint8)
    blocks = np.tile(np.frombuffer(rising + falling, np.uint8), (1, len(exponents), 1, 1))
    stack = Mxfp4(blocks, exponents.reshape(1, -1, 1))
    expected = np.outer(2.0 ** (exponents - 127.0), FP4 + FP4[::-1])
    assert_array_equal(bfloat16.widen(stack.decode())[0], expected)
    assert_array_equal(drive(ops).linear(np.eye(32, dtype=np.float32), stack).T, 0.75 * expected)


def values_of(stack):
    if isinstance(stack, Fp8):
        return stack.decode()
    return bfloat16.widen(stack.decode() if isinstance(stack, Mxfp4) else stack)


def test_fp8_means_what_the_checkpoints_mean(ops):
    """Row r is the one code r."""
    stack = Fp8(
        np.arange(256, dtype=np.uint8).reshape(1, 256, 1), np.full((1, 256, 1), 4, np.float32)
    )
    values = stack.decode().ravel() / 4
    known = {0: 0, 1: 2**-9, 7: 7 * 2**-9, 8: 2**-6, 0x38: 1, 0x3C: 1.5, 0x7E: 448, 0xC0: -2}
    assert {code: values[code] for code in known} == known
    assert np.flatnonzero(np.isnan(values)).tolist() == [0x7F, 0xFF]
    assert_array_equal(drive(ops).linear(np.ones((1, 1), np.float32), stack)[0], 0.75 * 4 * values)


@pytest.mark.parametrize(("draw", "depth"), [(mxfp4_weights, 992), (fp8_weights, 1001)])
def test_a_row_of_a_quantised_product_is_right_and_depends_on_nothing_else(ops, rng, draw, depth):
    x, stack, bias = floats(rng, 130, depth), draw(rng, 1, 166, depth), floats(rng, 166)
    whole = drive(ReferenceOps(ops)).linear(x, stack, bias=bias)
    expected = 0.75 * (x.astype(np.float64) @ values_of(stack)[0].T + bias)
    assert_allclose(whole, expected, atol=5e-6)
    for rows in [*range(1, 15), 25, 97, 130]:
        assert_array_equal(drive(ops).linear(x[-rows:], stack, bias=bias), whole[-rows:])


@pytest.mark.parametrize("int8", [False, True])
def test_a_weight_says_its_format_and_quantised_ones_keep_their_size(rng, int8):
    ops, plain = CpuOps(1, precision=Precision("int8" if int8 else None)), weights(rng, 1, 64, 128)
    assert (
        drive(ops).pack(plain).format
        == ops.precision.weight_format
        == ("int8" if int8 else "bfloat16")
    )
    assert drive(ops, precise=True).pack(plain).format == "bfloat16"
    packed = drive(ops).pack(mxfp4_weights(rng, 3, 64, 128), gated=True)
    assert (packed.format, packed.count, packed.columns, packed.depth) == ("mxfp4", 3, 32, 128)
    assert packed.tensor.numpy().nbytes == 3 * 64 * 128 * MXFP4_BYTES
    packed = drive(ops).pack(fp8_weights(rng, 3, 64, 128))
    assert (packed.format, packed.tensor.numpy().nbytes) == ("fp8", 3 * 64 * 128 * FP8_BYTES)


@pytest.mark.parametrize("draw", [weights, mxfp4_weights, fp8_weights])
def test_clamped_experts_with_biases(ops, rng, draw):
    x, ids = floats(rng, 20, 96) * 2, ints(rng.integers(0, 3, (20, 2)))
    stacks = draw(rng, 3, 2 * 32, 96), draw(rng, 3, 96, 32)
    biases = floats(rng, 3, 2 * 32), floats(rng, 3, 96)
    gate_up, down = map(values_of, stacks)
    gate, up = np.split(np.einsum("rd,rcod->rco", x, gate_up[ids]) + biases[0][ids], 2, -1)
    assert gate.max() > 2 and gate.min() < -2 and up.max() > 2 and up.min() < -2
    gate = np.minimum(gate, 2)
    inner = gate / (1 + np.exp(-1.702 * gate)) * (up.clip(-2, 2) + 1)
    expected = np.einsum("rci,rcoi->rco", inner, down[ids]) + biases[1][ids]
    for backend in (ops, PaddleOps()):
        found = drive(backend).experts(x, ids, *stacks, biases=biases, clamp=Clamp(2, 1.702))
        assert_allclose(found, expected, atol=2e-5)


def test_a_clamp_does_not_hide_a_nan(ops, rng):
    x, stacks = floats(rng, 2, 32), (mxfp4_weights(rng, 1, 64, 32), mxfp4_weights(rng, 1, 32, 32))
    x[0, 3] = np.nan
    found = drive(ops).experts(x, ints([[0], [0]]), *stacks, clamp=Clamp(7, 1.702))
    assert np.isnan(found[0]).all() and np.isfinite(found[1]).all()


def test_read_only_views_of_a_checkpoint_can_be_packed(ops, rng):
    x, stack, bias = floats(rng, 3, 64), mxfp4_weights(rng, 1, 40, 64), floats(rng, 40)
    for array in (*stack, bias):
        array.flags.writeable = False
    even_rows = Mxfp4(stack.blocks[:, ::2], stack.scales[:, ::2])
    whole = drive(ops).linear(x, stack, bias=bias)
    assert_array_equal(drive(ops).linear(x, even_rows, bias=bias[::2]), whole[:, ::2])


def test_matrices_that_do_not_suit_their_stack(ops, rng):
    plain, small, bias = weights(rng, 1, 8, 32), mxfp4_weights(rng, 1, 8, 32), floats(rng, 1, 8)
    for room, stack, options, cause in [
        ({"format": "mxfp4"}, plain, {}, "stacks of their format"),
        ({}, small, {}, "stacks of their format"),
        ({"format": "mxfp4"}, small._replace(scales=small.scales[:, :7]), {}, "scales has the"),
        ({"format": "mxfp4"}, mxfp4_weights(rng, 1, 8, 64), {}, "rows has the wrong shape"),
        ({"format": "fp8"}, small, {}, "rows has the wrong shape"),
        ({"format": "mxfp4"}, fp8_weights(rng, 1, 8, 32), {}, "rows has the wrong shape"),
        ({"biased": True}, plain, {}, "with a bias if"),
        ({}, plain, {"bias": bias}, "with a bias if"),
        ({"biased": True}, plain, {"bias": bias[:, :7]}, "bias has the wrong shape"),
    ]:
        with pytest.raises(ValueError, match=cause):
            ops.pack_into(
                ops.new_stack(1, 8, 32, **{"format": "bfloat16"} | room), 0, stack, **options
            )


def test_weights_that_do_not_suit_their_use(ops, rng):
    with pytest.raises(ValueError, match="multiple of 32"):
        ops.new_stack(1, 8, 48, format="mxfp4")
    with pytest.raises(ValueError, match="no such weight format"):
        ops.new_stack(1, 8, 32, format="int3")
    with pytest.raises(ValueError, match="cannot be MXFP4, FP8 or biased"):
        ops.embed(
            drive(ops).pack(mxfp4_weights(rng, 1, 8, 32)), 8, ints([0]), 1.0, paddle.zeros([1, 32])
        )
    with pytest.raises(ValueError, match="weights has the wrong shape"):  # Within the padding.
        ops.linear(
            tensor(floats(rng, 1, 8)), drive(ops).pack(weights(rng, 1, 3, 8)), paddle.zeros([1, 4])
        )
    stacks = weights(rng, 1, 8, 8), weights(rng, 1, 8, 4)
    with pytest.raises(ValueError, match="limit and alpha must be positive"):
        drive(ops).experts(floats(rng, 1, 8), ints([[0]]), *stacks, clamp=Clamp(0, 1))

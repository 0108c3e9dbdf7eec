"""8-bit weights, on every instruction set that this machine runs."""

import numpy as np
import paddle
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from headway.ops import bfloat16, cpu_modules
from headway.ops.checks.driver import Driver
from headway.ops.checks.inputs import floats, ints, weights
from headway.ops.cpu import CpuOps, ReferenceOps
from headway.ops.paddle_backend import PaddleOps
from headway.ops.precision import Precision
from headway.ops.weights import INT8_BYTES, INTEGER_GROUP
from tests.support.ops import drive, tensor

GROUP = INTEGER_GROUP
oracle = PaddleOps()


@pytest.fixture(params=cpu_modules.instruction_sets())
def ops(request):
    return CpuOps(threads=2, isa=request.param, precision=Precision("int8"))


def whole_weights(rng, *shape):
    """Weights that lose nothing in 8 bits. Each group has a scale of its own."""
    values = rng.integers(-127, 128, shape).astype(np.float32)
    values[..., ::GROUP] = rng.choice([-127, 127], values[..., ::GROUP].shape)
    scales = 2.0 ** rng.integers(-13, -9, values[..., ::GROUP].shape)
    return bfloat16.narrow(values * np.repeat(scales, GROUP, -1)[..., : shape[-1]])


def close(ours, theirs):
    """Inputs are rounded to 16 bits."""
    assert_allclose(ours, theirs, atol=1e-4 * np.abs(theirs).max())


@pytest.mark.parametrize(
    ("rows", "columns", "depth"),
    [(1, 1, 1), (1, 300, 64), (2, 129, 17), (7, 33, 100), (13, 259, 256), (230, 140, 1030)],
)
def test_products_against_the_oracle(ops, rng, rows, columns, depth):
    x, weight = floats(rng, rows, depth), whole_weights(rng, 2 * columns, depth)
    ours, theirs = drive(ops), drive(oracle)
    close(ours.linear(x, weight), theirs.linear(x, weight))
    close(ours.linear(x, weight[:columns], True), theirs.linear(x, weight[:columns], True))
    close(ours.swiglu(x, weight), theirs.swiglu(x, weight))


def test_experts_against_the_oracle(ops, rng):
    inputs = floats(rng, 40, 152), ints(rng.integers(0, 10, (40, 3)))
    stacks = whole_weights(rng, 4, 2 * 71, 152), whole_weights(rng, 4, 152, 71)
    own = (inputs[1] >= 3) & (inputs[1] < 7)
    ours, theirs = (drive(one).experts(*inputs, *stacks, first=3) for one in (ops, oracle))
    close(ours[own], theirs[own])
    assert (ours[~own] == 7).all()


def test_a_weight_moves_by_at_most_half_a_step_of_its_group(ops, rng):
    table = weights(rng, 1, 77, 3 * GROUP)
    table[0, 5] = 0
    out = paddle.zeros([77, 3 * GROUP])
    ops.embed(drive(ops).pack(table), 77, ints(range(77)), 1.0, out)
    groups = bfloat16.widen(table).reshape(-1, GROUP)
    errors = np.abs(out.numpy().reshape(-1, GROUP) - groups)
    assert errors.any()
    assert (errors <= np.abs(groups).max(1, keepdims=True) / 127 * 0.5001).all()


def test_the_largest_sums_do_not_overflow(ops):
    weight = bfloat16.narrow(np.array([[1] * 1024, [-1] * 1024], np.float32))
    close(
        drive(ops).linear(np.ones((1, 1024), np.float32), weight), [[768, -768]]
    )  # The driver scales by 0.75.


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_row_that_is_not_finite_stays_so_and_alone(ops, rng, poison):
    x, weight = floats(rng, 3, 200), weights(rng, 40, 200)
    x[0] = 0
    clean = drive(ops).linear(x, weight)
    x[1, 70] = poison
    out = drive(ops).linear(x, weight)
    assert np.isnan(out[1]).all() and not out[0].any()
    assert_array_equal(out[2], clean[2])


def test_a_row_depends_on_neither_its_batch_nor_the_threads_nor_the_instruction_set(ops, rng):
    other = ReferenceOps(ops)
    x, weight = floats(rng, 230, 1001), weights(rng, 166, 1001)
    for product in (Driver.linear, Driver.swiglu):
        whole = product(drive(other), x, weight)
        for rows in [*range(1, 15), 25, 97, 230]:
            assert_array_equal(product(drive(ops), x[-rows:], weight), whole[-rows:])


def test_precise_weights_are_not_rounded_and_the_others_take_the_planned_memory(ops, rng):
    x, weight, out = floats(rng, 3, 128), weights(rng, 1, 64, 128), paddle.zeros([3, 64])
    ops.linear(tensor(x), drive(ops, precise=True).pack(weight), out, 0.75)
    assert_allclose(out.numpy(), drive(oracle).linear(x, weight[0]), atol=1e-5)
    assert np.prod(drive(ops).pack(weight).tensor.shape) == weight.size * INT8_BYTES
    with pytest.raises(ValueError, match="weights has the wrong shape"):
        ops.linear(paddle.zeros([3, 129]), drive(ops).pack(weight), out)

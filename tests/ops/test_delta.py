"""The gated delta rule, on every instruction set that this machine runs."""

import numpy as np
import paddle
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from headway.ops.checks.driver import Driver
from headway.ops.checks.inputs import delta_rows, delta_weights, ints
from headway.ops.cpu import ReferenceOps
from headway.ops.delta import DeltaShape, DeltaWeights, StateSlots
from headway.ops.oracle import Oracle
from headway.ops.paddle_backend import PaddleOps
from tests.support.ops import drive, tensor

SHAPE = DeltaShape(key_heads=2, value_heads=4, key_size=21, value_size=45, taps=4)


def step(ops, arrays, states, rows, row_starts, sources, targets, shape=SHAPE):
    qkvz, ba = (tensor(part.copy()) for part in np.hsplit(rows, [-2 * SHAPE.value_heads]))
    layout = ops.state_layout(StateSlots(ints(row_starts), ints(sources), ints(targets)))
    out = paddle.empty([len(rows), SHAPE.value_width])
    ops.gated_delta(qkvz, ba, shape, DeltaWeights(*map(tensor, arrays)), layout, states, 1e-3, out)
    return out.numpy()


def test_any_chunks_and_company_give_the_same_bits(ops, rng):
    own, other = delta_rows(rng, SHAPE, 70), delta_rows(rng, SHAPE, 9)
    arrays = delta_weights(rng, SHAPE)
    [expected] = drive(ReferenceOps(ops)).gated_delta([own], SHAPE, arrays, 70)
    assert np.isfinite(expected).all()
    for chunk, ahead in (1, 0), (2, 1), (32, 9), (33, 0), (70, 0):
        found = drive(ops).gated_delta([other, own], SHAPE, arrays, chunk, ahead)
        assert_array_equal(found[1], expected)


def test_gates_far_from_zero(ops, rng):
    """A decay of 0 or 1, where a plain softplus would overflow or lose every digit."""
    rows, arrays = delta_rows(rng, SHAPE, 40), delta_weights(rng, SHAPE)
    rows[:, -2 * SHAPE.value_heads :] *= 60
    with np.errstate(over="ignore"):
        [expected] = Driver(Oracle()).gated_delta([rows], SHAPE, arrays, 40)
    assert np.isfinite(expected).all()
    assert_allclose(drive(ops).gated_delta([rows], SHAPE, arrays, 40)[0], expected, atol=2e-5)


def test_only_targets_are_written_and_a_copied_slot_goes_on_alike(ops, rng):
    rows, arrays = delta_rows(rng, SHAPE, 6), delta_weights(rng, SHAPE)
    size = 4 * SHAPE.state_size
    for backend in ops, PaddleOps():
        states, elsewhere = (
            drive(backend).ops.allocate([5, SHAPE.state_size], "float32") for _ in range(2)
        )
        whole = step(backend, arrays, states, rows, [0, 6], [-1], [-1, 3, -1, -1, -1, 1])
        saved = states.numpy()
        assert np.isfinite(saved[[1, 3]]).all() and np.isnan(saved[[0, 2, 4]]).all()

        slot = backend.copies.read_blocks(states, ints([3]), size)
        backend.copies.write_blocks(elsewhere, ints([0]), slot)
        twice, targets = np.vstack([rows[2:], rows[2:]]), [-1] * 7 + [4]
        found = step(backend, arrays, elsewhere, twice, [0, 4, 4, 8], [0, 2, 0], targets)
        assert_allclose(found, np.vstack([whole[2:], whole[2:]]), atol=1e-6)
        assert_array_equal(elsewhere.numpy()[0], saved[3])
        assert_allclose(elsewhere.numpy()[4], saved[1], atol=1e-6)


def test_a_row_that_is_not_finite_spoils_only_the_later_ones_of_its_sequence(ops, rng):
    own, other = delta_rows(rng, SHAPE, 22), delta_rows(rng, SHAPE, 9)
    arrays = delta_weights(rng, SHAPE)
    clean = drive(ops).gated_delta([own, other], SHAPE, arrays, 22)
    own[17] = np.nan
    found, beside = drive(ops).gated_delta([own, other], SHAPE, arrays, 22)
    assert np.isnan(found[17:]).all()
    assert_array_equal(found[:17], clean[0][:17])
    assert_array_equal(beside, clean[1])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"sources": [3]}, "beyond the states"),
        ({"targets": [3, 1]}, "beyond the states"),
        ({"targets": [-2, 1]}, "out of range"),
        ({"targets": [1, 1]}, "target of two rows"),
        ({"targets": [-1, 0]}, "both a source and a target"),
        ({"row_starts": [0, 3]}, "must rise from 0 to the total"),
        ({"shape": SHAPE._replace(key_heads=3)}, "multiple of key heads"),
        ({"shape": SHAPE._replace(key_heads=0)}, "between 1 and 4,096"),
        ({"shape": SHAPE._replace(taps=5)}, "convolution has the wrong shape"),
    ],
)
def test_arguments_that_do_not_fit(ops, rng, change, cause):
    slots = ops.allocate([3, SHAPE.state_size], "float32")
    fixed = ops, delta_weights(rng, SHAPE), slots, delta_rows(rng, SHAPE, 2)
    batch = {"row_starts": [0, 2], "sources": [0], "targets": [2, 1]}
    step(*fixed, **batch)
    with pytest.raises(ValueError, match=cause):
        step(*fixed, **batch | change)

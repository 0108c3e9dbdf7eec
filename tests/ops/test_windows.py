"""Attention with a window, sinks and partial rotary embedding."""

import numpy as np
import paddle
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from headway.ops.checks.driver import Driver
from headway.ops.checks.inputs import floats, ints
from headway.ops.cpu import ReferenceOps
from headway.ops.interface import Sequences
from headway.ops.oracle import Oracle
from headway.ops.precision import KV_DTYPES
from tests.support.ops import drive


def row_by_row(qkv, heads, size, rotary_size, window, sinks):
    """With one KV head, in float64, and with the driver's angles as complex numbers."""
    own, half = qkv.reshape(len(qkv), -1, size).astype(np.float64), rotary_size // 2
    turns = np.exp(1j * np.outer(np.arange(len(qkv)), 0.9 ** np.arange(half)))[:, None]
    turned = (own[:, :-1, :half] + 1j * own[:, :-1, half:rotary_size]) * turns
    own[:, :-1, :rotary_size] = np.concatenate([turned.real, turned.imag], -1)
    rows = []
    for position in range(len(qkv)):
        seen = own[: position + 1][-window:]
        weights = np.exp(own[position, :heads] @ seen[:, -2].T / np.sqrt(size))
        rows.append(weights @ seen[:, -1] / (weights.sum(1) + np.exp(sinks))[:, None])
    return np.reshape(rows, (len(qkv), -1))


@pytest.mark.parametrize(("rotary_size", "window"), [(40, 1), (2, 16), (20, 21), (38, 999)])
def test_the_values(ops, rng, rotary_size, window):
    qkv, sinks = floats(rng, 70, 6 * 40), np.array([-200, 0.5, 3, 200], np.float32)
    expected = row_by_row(qkv, 4, 40, rotary_size, window, sinks.astype(np.float64))
    for driver in (drive(ops), Driver(Oracle(), kv_dtype="float32")):
        options = {"rotary_size": rotary_size, "window": window, "sinks": sinks}
        assert_allclose(driver.attention([qkv], 4, 1, 5, 23, **options)[0], expected, atol=1e-5)


@pytest.mark.parametrize("dtype", KV_DTYPES)
def test_no_bit_depends_on_chunks_blocks_company_or_what_was_freed(ops, rng, dtype):
    own, other = floats(rng, 150, 10 * 24), floats(rng, 31, 10 * 24)
    options = {"rotary_size": 12, "window": 37, "sinks": floats(rng, 6)}
    [expected] = drive(ReferenceOps(ops), dtype).attention([own], 6, 2, 150, 150, **options)
    assert np.isfinite(expected).all()
    for block_size, chunk in (16, 1), (1, 150), (7, 13), (64, 32):
        found = drive(ops, dtype).attention([other, own], 6, 2, block_size, chunk, **options)
        assert_array_equal(found[1], expected)


@pytest.mark.parametrize("columns", [slice(None), -1], ids=["all", "a value"])
def test_a_token_that_is_not_finite_spoils_only_the_windows_that_hold_it(ops, rng, columns):
    qkv = floats(rng, 40, 3 * 20)
    [clean] = drive(ops).attention([qkv], 1, 1, 16, 40, window=6)
    qkv[17, columns] = np.nan
    [found] = drive(ops).attention([qkv], 1, 1, 16, 40, window=6)
    assert np.isnan(found[17:23]).all() and np.isfinite(clean).all()
    assert_array_equal(np.delete(found, range(17, 23), 0), np.delete(clean, range(17, 23), 0))


@pytest.mark.parametrize(
    ("window", "cause"), [(0, "been freed"), (4, "been freed"), (-1, "must not be negative")]
)
def test_a_freed_block_that_a_row_would_see(ops, window, cause):
    """The first row is at position 6, and the freed block ends with 3."""
    sequences = Sequences(ints([0, 2]), ints([6, 7]), ints([0, 2]), ints([-1, 0]), 4, window=3)
    ops.layout(sequences)
    with pytest.raises(ValueError, match=cause):
        ops.layout(sequences._replace(window=window))


@pytest.mark.parametrize(
    ("rotary_size", "sinks", "cause"),
    [(10, 1, "rotary table must"), (3, 1, "rotary table must"), (8, 2, "sinks has the wrong")],
)
def test_a_rotary_table_or_sinks_of_the_wrong_size(ops, rotary_size, sinks, cause):
    layout = ops.layout(Sequences(ints([0, 1]), ints([0]), ints([0, 1]), ints([0]), 4))
    qkv, rotation, out = (paddle.zeros([1, width]) for width in (24, rotary_size, 8))
    cache = ops.new_cache(1, 4, 1, 8, "float32")
    with pytest.raises(ValueError, match=cause):
        ops.attention(qkv, rotation, layout, cache, 1.0, out, sinks=paddle.zeros([sinks]))

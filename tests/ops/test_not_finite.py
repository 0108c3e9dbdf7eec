"""A row that is not finite spoils no other row, in any kernel or in the oracle."""

import numpy as np
import paddle
import pytest
from numpy.testing import assert_array_equal

from headway.ops import cpu_modules
from headway.ops.checks.inputs import floats, ints, uniform_draws, weights
from headway.ops.cpu import CpuOps
from headway.ops.paddle_backend import PaddleOps
from headway.ops.precision import KV_DTYPES, Precision
from tests.support.ops import drive, tensor

SETS = cpu_modules.instruction_sets()
POISONS = [np.nan, np.inf, -np.inf]


def back_end(name):
    isa, _, weights = name.partition(" ")
    return PaddleOps() if name == "oracle" else CpuOps(2, isa, Precision(weights or None))


def same_numbers(ours, clean):
    assert np.isfinite(clean).all()
    assert_array_equal(ours, clean)


@pytest.mark.parametrize("dtype", KV_DTYPES)
@pytest.mark.parametrize("name", [*SETS, "oracle"])
def test_a_token_spoils_only_the_rows_that_may_see_it(name, rng, dtype):
    """Every slot of the cache starts as NaN, as in a block that such a token left behind."""
    ops, size = back_end(name), 20
    own, neighbour = floats(rng, 22, 4 * size), floats(rng, 9, 4 * size)
    clean = drive(ops, dtype).attention([own, neighbour], 2, 1, 16, 22)
    whole_row, key, value = slice(None), slice(2 * size, 3 * size), -1
    for columns in (whole_row, key, value):
        for poison in POISONS:
            spoiled = own.copy()
            spoiled[17, columns] = poison
            ours, beside = drive(ops, dtype).attention([spoiled, neighbour], 2, 1, 16, 22)
            same_numbers(ours[:17], clean[0][:17])
            same_numbers(beside, clean[1])
            assert np.isnan(ours[17:]).all()


@pytest.mark.parametrize("name", [*SETS, "oracle"])
@pytest.mark.parametrize("huge", [1e37, np.finfo(np.float32).max], ids=["finite", "overflowing"])
def test_a_huge_value_does_not_reach_earlier_rows(name, rng, huge):
    ops, qkv = back_end(name), floats(rng, 6, 3 * 8)
    [clean] = drive(ops, "bfloat16").attention([qkv], 1, 1, 16, 6)
    qkv[5, -1] = huge
    [ours] = drive(ops, "bfloat16").attention([qkv], 1, 1, 16, 6)
    same_numbers(ours[:5], clean[:5])


def layer(ops, x):
    """Every kernel but attention, each fed by the one before. Returns all their outputs."""
    rng, (rows, width) = np.random.default_rng(1), x.shape
    normed, hidden = paddle.zeros([rows, width]), tensor(x)
    ops.rms_norm(hidden, tensor(floats(rng, width)), 0.01, normed)
    ids, shares = drive(ops).route(x[:, :6].copy(), 2, bias=floats(rng, 6) / 50)
    assert all(len({*chosen} & {*range(6)}) == 2 for chosen in ids)
    outputs = drive(ops).experts(x, ids, weights(rng, 6, 2 * 21, width), weights(rng, 6, width, 21))
    ops.combine(tensor(outputs), tensor(shares), 0.5, hidden)
    inner = drive(ops).swiglu(hidden.numpy(), weights(rng, 2 * 40, width))
    logits = drive(ops).linear(inner, weights(rng, 50, 40))
    drawn = ops.sample(tensor(logits), uniform_draws([0.5] * rows, top_p=0.9, alternatives=2))
    normed_qk = drive(ops).norm_qk(x, floats(rng, 48), 32, 16)
    return drawn.ids, np.column_stack([normed.numpy(), normed_qk, ids, shares, logits, *drawn])


@pytest.mark.parametrize("columns", [slice(None), 3], ids=["whole", "one number"])
@pytest.mark.parametrize("name", [*SETS, *(f"{isa} int8" for isa in SETS)])
def test_a_row_fails_alone_from_routing_to_sampling(name, rng, columns):
    ops, x = back_end(name), floats(rng, 15, 75)
    _, clean = layer(ops, x)
    for poison in POISONS:
        x[4, columns] = poison
        tokens, ours = layer(ops, x)
        assert_array_equal(tokens == -1, ints(range(15)) == 4)
        same_numbers(np.delete(ours, 4, 0), np.delete(clean, 4, 0))


@pytest.mark.parametrize("poison", POISONS)
def test_a_row_fails_alone_in_the_oracle(rng, poison):
    """Its products depend on their batch, and the row changes the experts' batches."""
    x = floats(rng, 6, 75)
    _, clean = layer(PaddleOps(), x)
    x[4] = poison
    tokens, ours = layer(PaddleOps(), x)
    assert_array_equal(tokens == -1, ints(range(6)) == 4)
    assert np.abs(np.delete(ours - clean, 4, 0)).max() < 1e-4

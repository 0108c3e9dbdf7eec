"""A wrong shape or index is an exception, never a stray read or write."""

import numpy as np
import paddle
import pytest

from headway.common.errors import HeadwayError
from headway.ops import cpu_modules
from headway.ops.checks.inputs import floats, ints, uniform_draws, weights
from headway.ops.cpu import CpuOps
from headway.ops.interface import Sequences
from tests.support.ops import drive, masked


def test_wrong_shapes_and_dtypes(ops, rng):
    packed = drive(ops).pack(weights(rng, 1, 64, 8))
    with pytest.raises(ValueError, match="weights has the wrong shape"):
        ops.linear(paddle.zeros([2, 9]), packed, paddle.zeros([2, 64]))
    with pytest.raises(ValueError, match="out has the wrong shape"):
        ops.linear(paddle.zeros([2, 8]), packed, paddle.zeros([1, 64]))
    with pytest.raises(ValueError, match="x has the wrong dtype"):
        ops.linear(paddle.zeros([2, 8], "float64"), packed, paddle.zeros([2, 64]))


@pytest.mark.parametrize(
    ("queries", "weight", "group", "cause"),
    [
        (16, 25, 0, "within qkv"),
        (0, 8, 0, "within qkv"),
        (12, 18, 4, "must divide"),
        (8, 16, -4, "must divide"),
    ],
)
def test_norms_outside_the_queries_and_keys(ops, rng, queries, weight, group, cause):
    with pytest.raises(ValueError, match=cause):
        drive(ops).norm_qk(floats(rng, 2, 24), floats(rng, weight), queries, group)


def test_a_bias_or_a_mask_of_the_wrong_size(ops, rng):
    with pytest.raises(ValueError, match="bias has the wrong shape"):
        drive(ops).route(floats(rng, 2, 8), 2, bias=floats(rng, 7))
    with pytest.raises(ValueError, match="masks has the wrong shape"):
        ops.sample(paddle.zeros([1, 65]), masked(uniform_draws([0.5]), np.ones((1, 64), bool), [0]))
    with pytest.raises(ValueError, match="mask_rows has a value out of range"):
        ops.sample(paddle.zeros([1, 64]), masked(uniform_draws([0.5]), np.ones((1, 64), bool), [1]))


@pytest.mark.parametrize("token", [-2, 64])
def test_token_ids_outside_the_vocabulary(ops, rng, token):
    with pytest.raises(ValueError, match="ids has a value out of range"):
        ops.embed(
            drive(ops).pack(weights(rng, 1, 64, 8)), 64, ints([token]), 1.0, paddle.zeros([1, 8])
        )
    with pytest.raises(ValueError, match="penalty_ids has a value out of range"):
        ops.sample(paddle.zeros([1, 64]), uniform_draws([0.5], penalties=[(token, 1, 0)]))


@pytest.mark.parametrize(
    ("position", "blocks", "cause"),
    [(0, [2], "beyond the cache"), (4, [0], "sequence's blocks"), (6, [0, 1], "rotary table")],
)
def test_positions_and_blocks_outside_the_cache(ops, position, blocks, cause):
    sequences = Sequences(ints([0, 1]), ints([position]), ints([0, len(blocks)]), ints(blocks), 4)
    cache, rotation = ops.new_cache(2, 4, 1, 8, "float32"), paddle.zeros([6, 8])
    with pytest.raises(ValueError, match=cause):
        layout = ops.layout(sequences)
        ops.attention(paddle.zeros([1, 24]), rotation, layout, cache, 1.0, paddle.zeros([1, 8]))


def test_an_instruction_set_that_the_processor_lacks_is_refused():
    lacking = "avx2" if "neon" in cpu_modules.instruction_sets() else "neon"
    with pytest.raises(HeadwayError, match=f"cannot run {lacking}"):
        cpu_modules.load(lacking)


def test_kernels_in_this_process_follow_the_variable_as_a_worker_does(monkeypatch):
    monkeypatch.setenv("HEADWAY_CPU_ISA", "portable")
    assert CpuOps(1).isa == "portable" and not cpu_modules.load().FUSED
    assert CpuOps(1, "auto").isa == cpu_modules.instruction_sets()[0]

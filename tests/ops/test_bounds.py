"""A wrong shape or index is an exception, never a stray read or write."""

import paddle
import pytest

from headway.common.errors import HeadwayError
from headway.ops import native
from headway.ops.base import Sequences
from tests.support.ops import draws, ints, weights


def test_wrong_shapes_and_dtypes(ops, rng):
    packed = ops.pack(weights(rng, 1, 64, 8))
    with pytest.raises(ValueError, match="weights has the wrong shape"):
        ops.linear(paddle.zeros([2, 9]), packed, paddle.zeros([2, 64]))
    with pytest.raises(ValueError, match="out has the wrong shape"):
        ops.linear(paddle.zeros([2, 8]), packed, paddle.zeros([1, 64]))
    with pytest.raises(ValueError, match="x has the wrong dtype"):
        ops.linear(paddle.zeros([2, 8], "float64"), packed, paddle.zeros([2, 64]))


@pytest.mark.parametrize("token", [-2, 64])
def test_token_ids_outside_the_vocabulary(ops, rng, token):
    with pytest.raises(ValueError, match="ids has a value out of range"):
        ops.embed(ops.pack(weights(rng, 1, 64, 8)), 64, ints([token]), 1.0, paddle.zeros([1, 8]))
    with pytest.raises(ValueError, match="edit_ids has a value out of range"):
        ops.sample(paddle.zeros([1, 64]), draws([0.5], edits=[(token, 1, 0)]))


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
    lacking = "avx2" if "neon" in native.instruction_sets() else "neon"
    with pytest.raises(HeadwayError, match=f"cannot run {lacking}"):
        native.load(lacking)

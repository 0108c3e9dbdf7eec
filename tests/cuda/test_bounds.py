"""A wrong shape or index is an exception, never a stray read or write."""

import numpy as np
import pytest

from headway.ops.checks.driver import UNTOUCHED
from headway.ops.checks.inputs import (
    delta_rows,
    delta_weights,
    floats,
    ints,
    uniform_draws,
    weights,
)
from headway.ops.delta import DeltaShape
from headway.ops.interface import Sequences


def attend(cuda, position=0, blocks=(0,), size=8, dtype="bfloat16", then=lambda batch: None):
    batch = Sequences(ints([0, 1]), ints([position]), ints([0, len(blocks)]), ints(blocks), 4)
    layout, cache = cuda.ops.layout(batch), cuda.ops.new_cache(2, 4, 1, size, dtype)
    then(batch)
    qkv, rotation, out = cuda.blank(1, 3 * size), cuda.blank(6, size), cuda.blank(1, size)
    cuda.ops.attention(qkv, rotation, layout, cache, 1.0, out)


def test_wrong_shapes_and_dtypes(cuda, rng):
    packed = cuda.pack(weights(rng, 1, 64, 8))
    with pytest.raises(ValueError, match="weights has the wrong shape"):
        cuda.ops.linear(cuda.blank(2, 65), packed, cuda.blank(2, 64))
    with pytest.raises(ValueError, match="out has the wrong shape"):
        cuda.ops.linear(cuda.blank(2, 8), packed, cuda.blank(1, 64))
    with pytest.raises(ValueError, match="x has the wrong dtype"):
        cuda.ops.linear(cuda.blank(2, 8, dtype=np.float64), packed, cuda.blank(2, 64))
    with pytest.raises(ValueError, match="within qkv"):
        cuda.norm_qk(floats(rng, 1, 10), floats(rng, 12), 8, 0)
    with pytest.raises(ValueError, match="top_k must be between"):
        cuda.route(floats(rng, 1, 4), 5)
    with pytest.raises(ValueError, match="masks has the wrong shape"):
        cuda.sample(floats(rng, 2, 33), uniform_draws(rng.random(2), masks=ints([[1]])))


@pytest.mark.parametrize("token", [-2, 64])
def test_token_ids_outside_the_vocabulary(cuda, rng, token):
    with pytest.raises(ValueError, match="ids has a value out of range"):
        cuda.embed(weights(rng, 64, 8), ints([token]))
    with pytest.raises(ValueError, match="penalty_ids has a value out of range"):
        cuda.sample(floats(rng, 1, 64), uniform_draws([0.5], [(token, 1, 0)]))


def test_any_expert_id_that_is_not_the_ranks_own_is_passed_over(cuda, rng):
    ids, stacks = ints([[-1, -(2**31), 2**31 - 1]]), (weights(rng, 2, 8, 8), weights(rng, 2, 8, 4))
    assert (cuda.experts(floats(rng, 1, 8), ids, *stacks, first=1) == UNTOUCHED).all()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"blocks": [2]}, "beyond the cache"),
        ({"position": 4}, "sequence's blocks"),
        ({"position": 6, "blocks": [0, 1]}, "rotary table"),
        ({"size": 258}, "at most 256"),
        ({"dtype": "float32"}, "cache has the wrong dtype"),
    ],
)
def test_attention_outside_its_tensors(cuda, options, cause):
    with pytest.raises(ValueError, match=cause):
        attend(cuda, **options)


def test_a_latent_or_a_delta_key_that_is_too_wide(cuda, rng):
    stacks = weights(rng, 1, 513, 2), weights(rng, 1, 2, 513)
    with pytest.raises(ValueError, match="rank must be at most 512"):
        cuda.latent_attention([floats(rng, 1, 4 + 513 + 2)], *stacks, 4, 1)
    shape = DeltaShape(1, 1, 129, 1, 1)
    with pytest.raises(ValueError, match="at most 128 elements"):
        cuda.gated_delta([delta_rows(rng, shape, 1)], shape, delta_weights(rng, shape), 1)


def test_a_layout_that_was_replaced(cuda):
    with pytest.raises(ValueError, match="newer layout"):
        attend(cuda, then=cuda.ops.layout)


def test_a_launch_that_cuda_refuses_is_an_error_with_its_name(cuda, rng):
    with pytest.raises(
        RuntimeError, match="norm failed: invalid"
    ):  # A grid is at most 65,535 high.
        cuda.norm_qk(floats(rng, 1, 70_000), floats(rng, 70_000), 8, 1)
    assert np.isfinite(cuda.rms_norm(floats(rng, 1, 8), floats(rng, 8))).all()

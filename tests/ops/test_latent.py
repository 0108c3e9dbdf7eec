"""Latent attention, on every instruction set that this machine runs."""

import numpy as np
import paddle
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from headway.ops import bfloat16
from headway.ops.checks.driver import Driver
from headway.ops.checks.inputs import floats, fp8_weights, ints, weights
from headway.ops.cpu import ReferenceOps
from headway.ops.interface import Sequences
from headway.ops.oracle import Oracle
from headway.ops.paddle_backend import PaddleOps
from headway.ops.precision import KV_DTYPES
from tests.support.ops import drive

RANK, PLAIN, ROTARY, VALUE = 26, 10, 6, 16


def layer(rng, heads, draw=weights):
    return draw(rng, heads, RANK, PLAIN), draw(rng, heads, VALUE, RANK)


def rows(rng, count, heads):
    return floats(rng, count, heads * (PLAIN + ROTARY) + RANK + ROTARY)


@pytest.mark.parametrize(("heads", "draw"), [(1, weights), (35, weights), (4, fp8_weights)])
def test_it_is_plain_attention_over_the_keys_and_values_that_the_latents_stand_for(
    ops, rng, heads, draw
):
    own, stacks = rows(rng, 110, heads), layer(rng, heads, draw)
    key_up, value_up = (bfloat16.widen(s) if draw is weights else s.decode() for s in stacks)
    queries, latents, shared = np.split(own, [-RANK - ROTARY, -ROTARY], axis=1)
    queries = np.roll(queries.reshape(110, heads, -1), ROTARY, -1)  # There, the first columns turn.
    keys = np.einsum("kr,hrd->khd", latents, key_up)
    keys = np.concatenate([shared[:, None].repeat(heads, 1), keys], -1)
    values = np.einsum("kr,hdr->khd", latents, value_up)
    qkv = np.concatenate([queries, keys, values], 1).reshape(110, -1)
    oracle = Driver(Oracle(), kv_dtype="float32")
    [expected] = oracle.attention([qkv], heads, heads, 16, 110, rotary_size=ROTARY)
    for driver in (drive(ops), oracle):
        assert_allclose(driver.latent_attention([own], *stacks, 5, 70)[0], expected, atol=1e-5)


@pytest.mark.parametrize("dtype", KV_DTYPES)
def test_prefill_and_decode_give_the_same_bits_in_any_blocks_and_company(ops, rng, dtype):
    own, other, stacks = rows(rng, 110, 19), rows(rng, 31, 19), layer(rng, 19)
    [expected] = drive(ReferenceOps(ops), dtype).latent_attention([own], *stacks, 110, 110)
    assert np.isfinite(expected).all()
    for block_size, chunk in (16, 1), (1, 110), (7, 13):
        found = drive(ops, dtype).latent_attention([other, own], *stacks, block_size, chunk)
        assert_array_equal(found[1], expected)


def test_a_token_that_is_not_finite_spoils_only_the_rows_that_see_it(ops, rng):
    sequences, stacks = [rows(rng, 22, 2), rows(rng, 9, 2)], layer(rng, 2)
    spoiled = sequences[0].copy()
    spoiled[17] = np.nan
    for backend in (ops, PaddleOps()):
        clean = drive(backend).latent_attention(sequences, *stacks, 16, 22)
        own, beside = drive(backend).latent_attention([spoiled, sequences[1]], *stacks, 16, 22)
        assert np.isnan(own[17:]).all() and np.isfinite(np.vstack(clean)).all()
        assert_array_equal(own[:17], clean[0][:17])
        assert_array_equal(beside, clean[1])


def test_a_latent_is_normed_as_queries_with_no_keys(ops, rng):
    latents, gain = floats(rng, 3, RANK + ROTARY), floats(rng, RANK)
    expected = np.hstack([drive(ops).rms_norm(latents[:, :RANK].copy(), gain), latents[:, RANK:]])
    for backend in (ops, PaddleOps()):
        assert_allclose(drive(backend).norm_qk(latents, gain, RANK, 0), expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"block": 2}, "beyond the cache"),
        ({"window": 3}, "has no window"),
        ({"width": RANK}, "cache has the wrong shape"),
        ({"heads": 2}, "weights has the wrong shape"),
    ],
)
def test_arguments_that_do_not_fit(ops, rng, change, cause):
    def attend(block=0, window=0, width=RANK + ROTARY, heads=1):
        batch = Sequences(ints([0, 1]), ints([0]), ints([0, 1]), ints([block]), 4, window)
        inputs = [paddle.zeros([1, size]) for size in (PLAIN + ROTARY, RANK + ROTARY, ROTARY)]
        cache = ops.new_latent_cache(2, 4, width, "float32")
        stacks = drive(ops).pack(layer(rng, 1)[0]), drive(ops).pack(layer(rng, heads)[1])
        ops.latent_attention(
            *inputs, ops.layout(batch), cache, *stacks, 1.0, paddle.zeros([1, VALUE])
        )

    attend()
    with pytest.raises(ValueError, match=cause):
        attend(**change)

"""The float16 cache: how it rounds, and what becomes of numbers beyond its range."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from headway.ops import cpu_modules
from headway.ops.checks.inputs import floats, latent_weights
from headway.ops.cpu import CpuOps
from headway.ops.paddle_backend import PaddleOps
from tests.support.ops import drive

LARGEST = 65504
SIZE = 254  # Of a head: whole vectors, and a part of one.


@pytest.fixture(params=[*cpu_modules.instruction_sets(), "oracle"])
def driver(request):
    return drive(PaddleOps() if request.param == "oracle" else CpuOps(1, request.param), "float16")


def through_the_cache(driver, values):
    """A lone token attends only to itself, so its output is its value as the cache has it."""
    heads = -(-len(values) // SIZE)
    qkv = np.zeros((3, heads * SIZE), np.float32)
    qkv[2, : len(values)] = values
    [out] = driver.attention([qkv.reshape(1, -1)], heads, heads, 1, 1)
    return out[0, : len(values)]


def test_every_number_and_every_tie_rounds_as_in_numpy(driver):
    exact = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (exact[:-1] + exact[1:]) / 2
    sizes = np.concatenate([exact, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
    values = np.concatenate([sizes, -sizes])
    assert_array_equal(through_the_cache(driver, values), values.astype(np.float16))


def test_a_finite_value_beyond_the_range_becomes_the_largest(driver):
    sizes = np.array([65505, 65520, 65536, 1e6, np.finfo(np.float32).max], np.float32)
    values = np.concatenate([sizes, -sizes])
    assert_array_equal(through_the_cache(driver, values), np.sign(values) * LARGEST)


def test_huge_keys_and_latents_give_numbers(driver, rng):
    qkv = floats(rng, 30, 3 * 20)
    qkv[7, 20:] *= 1e6
    [out] = driver.attention([qkv], 1, 1, 16, 30)
    [expected] = drive(PaddleOps(), "float16").attention([qkv], 1, 1, 16, 30)
    assert np.isfinite(out).all()
    assert_allclose(out, expected, rtol=1e-3, atol=1e-3)

    heads, rank, plain, rotary = 2, 18, 6, 4
    rows = floats(rng, 30, heads * (plain + rotary) + rank + rotary)
    rows[7, -(rank + rotary) :] *= 1e6
    [out] = driver.latent_attention([rows], *latent_weights(rng, heads, rank, plain, 5), 16, 30)
    assert np.isfinite(out).all() and abs(out).max() > 1e4

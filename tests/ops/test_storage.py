"""What a back end promises of the weights that it keeps."""

import mmap

import numpy as np
import psutil
import pytest
from numpy.testing import assert_array_equal

from headway.ops.checks.inputs import weights
from headway.ops.cpu import CpuOps
from headway.ops.precision import Precision
from headway.ops.workspace import host_view
from tests.support.ops import drive


@pytest.mark.parametrize(
    ("precision", "rounding"),
    [
        (Precision(None, "bfloat16"), {"bfloat16"}),
        (Precision("int8", "int8"), {"int8"}),
        (Precision("int4", "int8"), {"int8", "int4"}),
        (Precision("int4"), set()),
    ],
)
def test_only_the_precisions_own_formats_round_their_inputs(precision, rounding):
    ops, formats = CpuOps(1, None, precision), ("bfloat16", "int8", "int4", "mxfp4", "fp8")
    assert {one for one in formats if ops.new_stack(1, 8, 32, one).rounds_inputs} == rounding


def test_a_released_matrix_gives_back_its_pages_and_can_be_filled_again(ops, rng):
    stack = weights(rng, 3, 512, 512)
    packed = drive(ops).pack(stack)
    held = host_view(packed.tensor).reshape(3, -1)
    before = held.copy()
    ops.release(packed, 1)
    assert np.count_nonzero(held[1]) * held.itemsize <= 2 * mmap.PAGESIZE  # New pages are zeros.
    ops.pack_into(packed, 1, stack[1:2])
    assert_array_equal(held, before)


@pytest.mark.parametrize(("new", "shape"), [("new_cache", (8, 64)), ("new_latent_cache", (1024,))])
def test_a_new_block_of_a_cache_takes_only_its_own_memory(ops, new, shape):
    caches = [getattr(ops, new)(2048, 16, *shape, "float32") for _ in range(16)]
    before = psutil.Process().memory_info().rss
    for cache in caches:
        host_view(cache).reshape(2048, -1)[1000] = 1
    assert psutil.Process().memory_info().rss - before < 8 << 20  # 32 MiB in huge pages.


def test_another_thread_packs_on_a_pool_of_its_own(ops):
    ops = CpuOps(2, ops.isa, Precision("int8"))
    other = ops.beside()
    assert other.kernels is not ops.kernels
    assert (other.isa, other.precision) == (ops.isa, ops.precision)

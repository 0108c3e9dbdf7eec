"""Rows travel in the width that the next product reads, and that changes no bit of the product."""

import socket
from functools import cache

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from headway.engine.exchange.linked import narrow_rows
from headway.ops import cpu_modules
from headway.ops.checks.driver import Driver
from headway.ops.checks.inputs import floats, weights
from headway.ops.cpu import CpuOps
from headway.ops.precision import PRECISIONS
from headway.ops.weights import INTEGER_GROUP

SETS = cpu_modules.instruction_sets()
FLOAT = np.finfo(np.float32)
COLUMNS = 8
HEADER_BYTES = 24


def around(*values):
    """Each, and the float32 on either side of it."""
    bits = np.array(values, np.float32).view(np.int32)
    return np.concatenate([bits - 1, bits, bits + 1]).view(np.float32)


# Where a rounding changes its rule: the least top of a group with levels, the least bfloat16
# operand, and the least number that becomes infinite as a bfloat16.
EDGES = around(FLOAT.smallest_subnormal, FLOAT.tiny, 1e-30, 2.0**-56, 2.0**127 * (2 - 2.0**-8))
TOPS = np.array([*EDGES, 1e-40, 127e-30, 1e-9, 1, 3, 127, 1e30, FLOAT.max], np.float32)
NOT_FINITE = np.array([0x7F800000, 0x7FC00000, 0x7F800001, 0x7FFFFFFF], np.uint32).view(np.float32)


def group(rng, size):
    """Values that share a scale."""
    top = rng.choice(TOPS) if rng.random() < 0.7 else np.float32(2 ** rng.uniform(-110, 110))
    match rng.integers(5):
        case 0:  # Halfway between two levels.
            values = ((rng.integers(127, size=size) + 0.5) / 127 * float(top)).astype(np.float32)
        case 1:  # Halfway between two bfloat16 numbers.
            bits = (rng.random(size, np.float32) * top).view(np.uint32)
            values = (bits & 0xFFFF0000 | 0x8000).view(np.float32)
        case 2:
            values = rng.choice([np.float32(0), *EDGES[top >= EDGES]], size)
        case 3:
            values = np.zeros(size, np.float32)
        case _:
            values = rng.random(size, np.float32) * top
    values[rng.integers(size)] = top if rng.random() < 0.9 else 0
    return values


def awkward_rows(rng, depth):
    """The first ones have a single group that is not zero, so that no larger one hides it."""
    starts = range(0, depth, INTEGER_GROUP)
    x = np.zeros((24, depth), np.float32)
    for index, row in enumerate(x):
        for start in [rng.choice(starts)] if index < 16 else starts:
            part = row[start : start + INTEGER_GROUP]
            part[:] = group(rng, len(part))
    x[-8:-4] = floats(rng, 4, depth)
    x[range(-4, 0), rng.integers(depth, size=4)] = NOT_FINITE
    return (x.view(np.uint32) ^ rng.integers(2, size=x.shape, dtype=np.uint32) << 31).view(x.dtype)


def link_of(isa, connection):
    """With no pump: every frame here fits in the socket."""
    link = cpu_modules.load(isa).Link(connection.fileno())
    link.set_epoch(1)
    return link


def rows_of(isa, reader):
    return cpu_modules.load(isa).NarrowRows(reader.format, reader.rounds_inputs, reader.depth)


def send(isa, x, reader):
    """Returns the bytes of a dispatch in which every row goes to the peer."""
    near, far = socket.socketpair()
    with near, far, far.makefile("rb") as stream:
        link = link_of(isa, near)
        shape = {"experts": 1, "width": reader.depth, "top_k": 1, "turns": 1}
        dispatch = cpu_modules.load(isa).Dispatch(1, [(link, 1, 0)], 0, own_rows=len(x), **shape)
        dispatch.send(x, np.ones((len(x), 1), np.int32), rows_of(isa, reader))
        link.close()
        return stream.read()


def receive(isa, frame, rows, reader):
    near, far = socket.socketpair()
    with near, far:
        far.sendall(frame)
        far.shutdown(socket.SHUT_WR)
        peers = [(link_of(isa, near), 0, rows)]
        shape = {"experts": 1, "width": reader.depth, "top_k": 1, "turns": 1}
        dispatch = cpu_modules.load(isa).Dispatch(1, peers, 1, own_rows=0, **shape)
        arrived = np.full((rows + 1, reader.depth), 7, np.float32)
        dispatch.gather(None, None, rows_of(isa, reader), arrived[:-1])
    assert (arrived[-1] == 7).all()
    return arrived[:-1]


@cache
def ops_of(isa, precision):
    return CpuOps(1, isa, precision)


def readers(ops, weight):
    """A routed expert's first matrix, a dense one, and one that is spared rounded inputs."""
    dense = Driver(ops).pack_one(weight, False, None)
    return Driver(ops, as_experts=True).pack_one(weight, True, None), dense, dense.sensitive()


def product_bits(ops, x, reader):
    out = np.empty((len(x), reader.columns), np.float32)
    if reader.gated:
        ops.swiglu(x, reader, out)
    else:
        ops.linear(x, reader, out, 1.0, False)
    return out.view(np.uint32)


@pytest.mark.parametrize("receiver", SETS)
@pytest.mark.parametrize("precision", PRECISIONS, ids=str)
@settings(max_examples=15)
@given(depth=st.integers(1, 300), seed=st.integers(0, 2**32))
@example(depth=63, seed=0)
@example(depth=64, seed=0)
@example(depth=65, seed=0)
def test_rows_from_any_instruction_set_give_the_bits_of_unsent_ones(
    precision, receiver, depth, seed
):
    rng, ops = np.random.default_rng(seed), ops_of(receiver, precision)
    x = awkward_rows(rng, depth)
    for reader in readers(ops, weights(rng, 2 * COLUMNS, depth)):
        expected = product_bits(ops, x, reader)
        for sender in SETS:
            arrived = receive(receiver, send(sender, x, reader), len(x), reader)
            assert_array_equal(product_bits(ops, arrived, reader), expected, f"from {sender}")
            assert_array_equal(product_bits(ops, arrived[-5:-4], reader), expected[-5:-4])


@pytest.mark.parametrize("depth", [960, 1000])
@pytest.mark.parametrize("precision", PRECISIONS, ids=str)
def test_rounded_rows_take_a_half_or_about_a_quarter_of_the_bytes(precision, depth):
    rng = np.random.default_rng(0)
    x, weight = floats(rng, 3, depth), weights(rng, 2 * COLUMNS, depth)
    share = {None: 1, "bfloat16": 0.5, "int8": pytest.approx(0.27, abs=0.01)}[precision.activations]
    expert, dense, sensitive = readers(ops_of(SETS[0], precision), weight)
    for reader, expected in (
        (expert, share),
        (dense, share),
        (sensitive, 1 if precision.quantize else share),
    ):
        row_bytes = narrow_rows(reader).row_bytes
        assert row_bytes / (4 * depth) == expected
        for isa in SETS:
            assert len(send(isa, x, reader)) == HEADER_BYTES + len(x) * (4 + row_bytes)

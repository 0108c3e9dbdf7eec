"""Four-bit experts and rounded activations, on each set, with and without its dot products."""

import platform

import numpy as np
import paddle
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from headway.models.loading.source import ModelSource
from headway.ops import bfloat16, cpu_modules
from headway.ops.checks.driver import Driver
from headway.ops.checks.inputs import floats, weights
from headway.ops.cpu import CpuOps, ReferenceOps
from headway.ops.precision import PRECISIONS, Precision
from headway.ops.quantised_oracle import QuantisedOracle
from headway.ops.weights import INT4_BYTES, INTEGER_GROUP
from tests.support.ops import lone_rank, tensor


def has_dots(isa):
    module = cpu_modules.load(isa)
    return module.has_integer_dots() or module.has_bfloat16_dots()


EVERY = [
    pytest.param((isa, precision, dots), id=f"{isa}{' with dots' * dots}, {precision}")
    for isa in cpu_modules.instruction_sets()
    for dots in sorted({False, has_dots(isa)})
    for precision in PRECISIONS
    if precision.activations or precision.quantize == "int4"
]


@pytest.fixture(params=EVERY)
def ops(request):
    isa, precision, dots = request.param
    cpu_modules.load(isa).use_dots(dots)
    yield CpuOps(2, isa, precision)
    cpu_modules.load(isa).use_dots(True)


def drive(ops):
    return Driver(ops, put=tensor, as_experts=True)


def rounded(x, activations):
    if activations == "bfloat16":
        return bfloat16.widen(bfloat16.narrow(x))
    x, most = x.copy(), 127 if activations else 32767
    for start in range(0, x.shape[1], INTEGER_GROUP):
        group = x[:, start : start + INTEGER_GROUP]
        largest = np.abs(group).max(1, keepdims=True)
        group[:] = np.rint(group * (most / largest)) * (largest / most)
    return x


@pytest.mark.parametrize(
    ("rows", "columns", "depth"), [(1, 1, 1), (2, 129, 17), (13, 67, 256), (130, 40, 1030)]
)
def test_products_are_the_oracles_on_rounded_inputs(ops, rng, rows, columns, depth):
    x, weight = floats(rng, rows, depth), weights(rng, 2 * columns, depth)
    oracle = Driver(QuantisedOracle(ops.precision), as_experts=True)
    for product in Driver.linear, Driver.swiglu:
        expected = product(oracle, rounded(x, ops.precision.activations), weight)
        assert_allclose(product(drive(ops), x, weight), expected, atol=1e-5 * abs(expected).max())


def test_a_row_depends_on_neither_its_batch_nor_the_instruction_set(ops, rng):
    x, weight = floats(rng, 100, 301), weights(rng, 166, 301)
    whole = drive(ReferenceOps(ops)).linear(x, weight)
    for rows in [*range(1, 15), 25, 100]:
        assert_array_equal(drive(ops).linear(x[-rows:], weight), whole[-rows:])


@pytest.mark.parametrize("exponents", [(-130, 0), (0, -130), (-63, -63), (-55, -55), (-100, -20)])
def test_tiny_numbers_give_the_same_bits_on_every_set(ops, rng, exponents):
    """The bfloat16 instruction flushes subnormal inputs and sums, and multiply-adds do not."""
    x = np.ldexp(floats(rng, 13, 131), exponents[0])
    weight = bfloat16.narrow(np.ldexp(floats(rng, 40, 131), exponents[1]))
    found = drive(ops).linear(x, weight)
    assert found.tobytes() == drive(ReferenceOps(ops)).linear(x, weight).tobytes()
    if ops.precision.activations == "bfloat16":
        assert found.any() == (min(exponents) > -56)


def test_the_largest_integers_do_not_saturate(ops):
    x = np.array([[1.0] * 128, [-1.0] * 128], np.float32)
    weight = bfloat16.narrow(np.tile(x, (20, 1)))
    assert_allclose(drive(ops).linear(x, weight), 0.75 * x @ bfloat16.widen(weight).T, rtol=1e-6)


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_row_that_is_not_finite_stays_so_and_alone(ops, rng, poison):
    x, weight = floats(rng, 3, 200), weights(rng, 40, 200)
    x[0] = 0
    clean = drive(ops).linear(x, weight)
    x[1, 70] = poison
    out = drive(ops).linear(x, weight)
    assert not np.isfinite(out[1]).any() and not out[0].any()
    assert_array_equal(out[2], clean[2])


def test_precise_weights_keep_their_inputs(ops, rng):
    x, weight = floats(rng, 3, 128), weights(rng, 1, 64, 128)
    outputs = paddle.zeros([3, 64]), paddle.zeros([3, 64])
    for one, out in zip((ops, CpuOps(1, ops.isa)), outputs, strict=True):
        one.linear(tensor(x), Driver(one, precise=True).pack(weight), out)
    assert_array_equal(*(out.numpy() for out in outputs))


def test_int8_activations_spare_the_logits_and_what_attention_reads(tiny_model):
    model, _ = lone_rank(ModelSource(tiny_model), CpuOps(1, None, Precision("int8", "int8")), 8)
    layer, experts = (
        model.weights.parts[name].matrices for name in ("layers.0", "layers.0.experts")
    )
    spared = [model.head, layer["qkv"]]
    rounding = [layer["out"], experts["gate_up"], experts["down"]]
    assert [packed.rounds_inputs for packed in spared + rounding] == [False] * 2 + [True] * 3


def test_four_bits_take_the_planned_memory_and_beat_even_steps(rng):
    ops, weight = CpuOps(1, None, Precision("int4")), bfloat16.narrow(floats(rng, 64, 256))
    assert np.prod(drive(ops).pack_slots(weight[None]).tensor.shape) == weight.size * INT4_BYTES
    true = bfloat16.widen(weight)
    kept = drive(ops).linear(np.eye(256, dtype=np.float32), weight).T / 0.75
    groups = true.reshape(-1, INTEGER_GROUP)
    steps = np.abs(groups).max(1, keepdims=True) / 7.5
    even = (np.floor(groups / steps).clip(-8, 7) + 0.5) * steps
    assert np.linalg.norm(kept - true) < 0.9 * np.linalg.norm(even - groups)


def test_the_identity_keeps_the_words_that_stored_prefixes_are_filed_under():
    for isa in cpu_modules.instruction_sets():
        build = f"cpu/{platform.machine()}/{'unfused' if isa == 'portable' else 'fused'}"
        assert CpuOps(1, isa).identity == f"{build}/bfloat16 weights"
        rounded = CpuOps(1, isa, Precision("int4", "int8"))
        assert rounded.identity == f"{build}/int4 weights and int8 activations"


def test_each_precision_has_a_fingerprint_of_its_own():
    assert len({CpuOps(1, None, one).identity for one in PRECISIONS}) == len(PRECISIONS)

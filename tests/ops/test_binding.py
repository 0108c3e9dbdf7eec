"""How the extension modules take Python's arguments."""

import ast
import inspect
import weakref

import numpy as np
import paddle
import pytest

from headway.ops.checks.inputs import ints, weights
from headway.ops.interface import Kernels
from headway.ops.oracle import Oracle
from tests.support.ops import drive

OPERATIONS = [name for name in vars(Kernels) if not name.startswith("_")]


def parameters(function):
    found = inspect.signature(function).parameters.values()
    return [(one.name, one.kind, one.default) for one in found]


@pytest.mark.parametrize("operation", OPERATIONS)
def test_a_kernel_has_the_arguments_of_the_interface(ops, operation):
    """mypy cannot see into a module. nanobind states the signature as a kernel's docstring."""
    definition = ast.parse(f"def {getattr(ops, operation).__doc__}: ...")
    definition.body[0].returns = None
    for argument in ast.walk(definition):
        argument.annotation = None
    stubs = {}
    exec(compile(definition, operation, "exec"), stubs)
    expected = parameters(getattr(Kernels, operation))
    assert parameters(stubs[operation]) == parameters(getattr(Oracle, operation)) == expected


def test_a_tensor_is_exported_once(ops, monkeypatch):
    exports, detach = [], paddle.Tensor.detach
    x, weight = paddle.zeros([1, 8]), paddle.ones([8])
    monkeypatch.setattr(paddle.Tensor, "detach", lambda one: exports.append(one) or detach(one))
    for _ in range(3):
        ops.rms_norm(x, weight, 0.01, x)
    assert len(exports) == 2


def test_what_a_kernel_has_seen_can_still_be_freed(ops, rng):
    class WithAttributes(np.ndarray):
        """As a memory map is."""

    table, out = drive(ops).pack(weights(rng, 1, 4, 8)), paddle.zeros([1, 8])
    ids = ints([2]).view(WithAttributes)
    ops.embed(table, 4, ids, 1.0, out)
    seen = [weakref.ref(one) for one in (table, table.tensor, ids, out)]
    del table, ids, out
    assert [one() for one in seen] == [None] * 4


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_what_is_no_contiguous_tensor_is_refused(ops, rng):
    x, packed = paddle.zeros([1, 8]), drive(ops).pack(weights(rng, 1, 8, 8))
    ops.linear(x, packed, paddle.zeros([1, 8]))  # Each now keeps what the module made of it.
    for weight in None, packed, "text", np.ones(16, np.float32)[::2]:
        with pytest.raises(TypeError, match="incompatible function arguments"):
            ops.rms_norm(x, weight, 0.01, x)
    with pytest.raises(TypeError, match="incompatible function arguments"):
        ops.linear(x, x, x)

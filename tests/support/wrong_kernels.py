"""Makes a kernel wrong on purpose."""

from functools import partial

import numpy as np

from headway.ops import cpu_modules
from headway.ops.native import NativeOps
from headway.ops.workspace import host_view

BEST, *OTHERS = cpu_modules.instruction_sets()

# The argument that each operation writes.
OUTPUTS = {"embed": 4, "rms_norm": 3, "norm_qk": 0, "linear": 2, "swiglu": 2, "gate": 0}
OUTPUTS |= {"attention": 5, "route": 2, "locate": 0, "experts": 5, "combine": 3}
OUTPUTS |= {"latent_attention": 8, "gated_delta": 7}


def replace_kernel(monkeypatch, operation, wrong):
    """Back ends that are made from now on call `wrong(ops, the right kernel, *arguments)`."""
    bind = NativeOps.__init__

    def bind_wrong(ops, *arguments):
        bind(ops, *arguments)
        setattr(ops, operation, partial(wrong, ops, getattr(ops, operation)))

    monkeypatch.setattr(NativeOps, "__init__", bind_wrong)


def spoil(monkeypatch, operation, change, when=lambda ops, out: ops.isa == BEST):
    """Applies `change` to the first number of the operation's output, on a CPU."""

    def wrong(ops, right, *arguments, **options):
        right(*arguments, **options)
        out = arguments[OUTPUTS[operation]]
        if when(ops, out):
            numbers = host_view(out).view(np.float32).reshape(-1)
            numbers[0] = change(numbers[0])

    replace_kernel(monkeypatch, operation, wrong)


def one_bit(number):
    return np.nextafter(number, np.float32(np.inf))

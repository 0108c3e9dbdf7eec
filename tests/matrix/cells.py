"""The cells of the matrix, from the product's own list of families and its own settings."""

import dataclasses
import itertools
import typing

from headway.common.errors import HeadwayError
from headway.engine.hardware import devices
from headway.engine.settings import Compute
from headway.models.families import FAMILIES
from headway.ops.paddle_backend import PADDLE, PaddleOps
from headway.ops.quantised_oracle import QuantisedOracle
from headway.ops.workspace import HOST_COPIES


class QuantisedPaddleOps(QuantisedOracle):
    copies = HOST_COPIES


class Cell(typing.NamedTuple):
    family: str
    compute: Compute

    def __str__(self):
        return f"{self.family}-{self.compute.kernels}-{self.compute.quantize or '16bit'}"

    @property
    def exact(self):
        return self.compute.kernels != "paddle"

    @property
    def tolerance(self):
        """Of a typical log-probability: a few steps of the coarsest rounding on the way."""
        return 8 * 2.0**-8 if self.exact else 1e-4  # Exact cells round activations.

    def oracle(self):
        precision = self.compute.precision
        return QuantisedPaddleOps(precision, PADDLE) if precision.quantize else PaddleOps()


def columns(device):
    """Each back end with each weight format that a worker takes on this device."""
    found = []
    for kernels, quantize in itertools.product(_choices("kernels"), _choices("quantize")):
        # Paddle's sums vary with the batch. Rounding keys to bfloat16 would magnify that enough
        # to change a token.
        kv_dtype = "float32" if kernels == "paddle" else "auto"
        compute = Compute(device=device, kernels=kernels, quantize=quantize, kv_dtype=kv_dtype)
        try:
            devices.usable_gpus(compute)
        except HeadwayError as refusal:
            if str(refusal) != devices.obstacle():  # The emulator makes up for a missing GPU.
                continue
        found.append(compute)
    return found


def every_cell(device):
    return [_cell(family.model_type, one) for family in FAMILIES for one in columns(device)]


def quick_cells(device):
    """One for each column, with the families in turn."""
    return [
        _cell(family.model_type, compute)
        for family, compute in zip(itertools.cycle(FAMILIES), columns(device))
    ]


def diagonal_cells(device):
    """One for each family, with the columns in turn."""
    return [
        _cell(family.model_type, compute)
        for family, compute in zip(FAMILIES, itertools.cycle(columns(device)))
    ]


def _cell(family, compute):
    """Qwen3.5's tiny models magnify rounded activations beyond the tolerance. test_groups.py takes
    them through the same situations with the defaults."""
    if family.startswith("qwen3_5") and compute.device == "cpu":
        compute = dataclasses.replace(compute, activations="float32")
    return Cell(family, compute)


def _choices(setting):
    """The values of a Literal, and None if the setting may be unset."""
    return _values(typing.get_type_hints(Compute)[setting])


def _values(hint):
    if typing.get_origin(hint) is typing.Literal:
        return list(typing.get_args(hint))
    if hint is type(None):
        return [None]
    return [value for part in typing.get_args(hint) for value in _values(part)]

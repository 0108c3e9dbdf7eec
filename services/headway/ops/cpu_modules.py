"""Loads the CPU extension module for an instruction set."""

import importlib
import os
from types import ModuleType

from headway.common.errors import HeadwayError
from headway.ops.precision import Precision


def instruction_sets() -> list[str]:
    """Those that this processor can run, best first."""
    return list(_module("portable").instruction_sets())


def resolve(isa: str | None = None) -> str:
    """The set that `--cpu-isa` means. Without a value, its environment variable decides."""
    isa = isa or os.environ.get("HEADWAY_CPU_ISA") or "auto"
    usable = instruction_sets()
    if isa != "auto" and isa not in usable:
        raise HeadwayError(f"this processor cannot run {isa} kernels; it has {', '.join(usable)}")
    return usable[0] if isa == "auto" else isa


def load(isa: str | None = None) -> ModuleType:
    return _module(resolve(isa))


def check_precision(precision: Precision) -> None:
    if precision.activations not in (None, precision.fitting_activations):
        raise HeadwayError(
            f"--activations {precision.activations} cannot go with {precision.expert_format} "
            "weights: bfloat16 is for 16-bit weights, and int8 needs --quantize"
        )


def load_reference(*, fused: bool) -> ModuleType:
    """The slow build that gives the right bits. `fused` holds for the process, until changed."""
    module = _module("reference")
    module.set_fused(fused)
    return module


def _module(isa: str) -> ModuleType:
    return importlib.import_module(f"headway.ops._cpu_{isa}")

"""Loads the CPU extension module for an instruction set."""

import importlib
import os
from types import ModuleType

from headway.common.errors import HeadwayError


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


def load_reference(*, fused: bool) -> ModuleType:
    """The slow build that gives the right bits. `fused` holds for the process, until changed."""
    module = _module("reference")
    module.set_fused(fused)
    return module


def _module(isa: str) -> ModuleType:
    return importlib.import_module(f"headway.ops._cpu_{isa}")

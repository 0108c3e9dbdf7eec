"""Loads the CPU extension module for an instruction set."""

import importlib
from types import ModuleType

from headway.common.errors import HeadwayError


def instruction_sets() -> list[str]:
    """Those that this processor can run, best first."""
    return list(_module("portable").instruction_sets())


def load(isa: str = "auto") -> ModuleType:
    usable = instruction_sets()
    if isa != "auto" and isa not in usable:
        raise HeadwayError(f"this processor cannot run {isa} kernels; it has {', '.join(usable)}")
    return _module(usable[0] if isa == "auto" else isa)


def _module(isa: str) -> ModuleType:
    return importlib.import_module(f"headway.ops._cpu_{isa}")

"""No bit of a result changes unless the numerics version does. tests/cuda has the GPU's part."""

from functools import partial

import pytest

from headway.common.model.versions import NUMERICS_VERSION
from headway.ops import cpu_modules
from headway.ops.cpu import CpuOps
from tests.numerics import cases, record

SETS = cpu_modules.instruction_sets()


def record_of(isa):
    return "cpu-fused" if cpu_modules.load(isa).FUSED else "cpu-unfused"


@pytest.mark.parametrize("isa", dict.fromkeys([SETS[0], "portable"]))
def test_every_case_has_its_recorded_bits(isa, tmp_path):
    found = cases.bits(cases.cpu_cases(), partial(CpuOps, 1, isa), tmp_path)
    record.check(record_of(isa), NUMERICS_VERSION, found)


@pytest.mark.thorough
@pytest.mark.parametrize("dots", [False, True])
@pytest.mark.parametrize("isa", [isa for isa in SETS if isa != "portable"])
def test_other_processors_and_threads_give_them_too(isa, dots, tmp_path):
    some = dict([*cases.cpu_cases().items()][::5])
    cpu_modules.load(isa).use_dots(dots)
    try:
        found = cases.bits(some, partial(CpuOps, 2, isa), tmp_path)
    finally:
        cpu_modules.load(isa).use_dots(True)
    record.assert_same(record.read(record_of(isa))["results"], found, found)

"""`headway doctor`, on kernels that are right, and wrong on purpose."""

import pytest

from headway.common.errors import HeadwayError
from headway.doctor import main as doctor
from headway.ops import cpu_modules
from headway.ops.checks.cases import CASES, INVARIANCE
from headway.ops.checks.known_answers import driver_for
from headway.ops.cpu import CpuOps
from headway.ops.precision import PRECISIONS
from tests.support.wrong_kernels import BEST, one_bit, spoil


@pytest.fixture
def on_cpu(monkeypatch):
    monkeypatch.setattr(doctor.devices, "gpu_memories", list)
    monkeypatch.setattr(doctor.devices, "has_extension", lambda: False)


@pytest.fixture
def short_doctor(monkeypatch, on_cpu):
    """One set, and two cases."""
    monkeypatch.setattr(cpu_modules, "instruction_sets", lambda: [BEST])
    monkeypatch.delenv("HEADWAY_CPU_ISA", raising=False)
    names = "experts rows=1 ", "linear rows=140 columns=150 "
    cases = [case for case in doctor.CASES if case.name.startswith(names)]
    monkeypatch.setattr(doctor, "CASES", cases)


@pytest.mark.thorough
def test_the_doctor_tries_every_set_and_format(on_cpu, capsys):
    doctor.run()
    report = capsys.readouterr().out
    for isa in cpu_modules.instruction_sets():
        for precision in PRECISIONS:
            assert f"{isa:<20}{precision}: known answers" in report
    assert report.endswith("All is well.\n")


@pytest.mark.thorough
def test_the_doctor_holds_cpu_experts_to_float32(monkeypatch, short_doctor):
    """The reference build is as wrong, as it would be after a slip in the source."""
    spoil(monkeypatch, "experts", lambda number: number + 0.002, lambda ops, out: True)
    with pytest.raises(HeadwayError, match=r"bfloat16 weights: experts .* \(limit 2e-05\)"):
        doctor.run()


@pytest.mark.thorough
def test_the_doctor_finds_a_kernel_that_depends_on_its_batch(monkeypatch, short_doctor):
    spoil(
        monkeypatch,
        "linear",
        one_bit,
        lambda ops, out: ops.precision.quantize and out.shape[0] == 7,
    )
    with pytest.raises(HeadwayError, match=f"^{BEST} with int8 weights: linear depends on its"):
        doctor.run()


def test_the_doctor_names_a_wrong_kernel_and_a_half_made_install(monkeypatch, short_doctor):
    spoil(monkeypatch, "combine", one_bit)
    monkeypatch.setattr(doctor.devices, "gpu_memories", lambda: [1 << 30])
    with pytest.raises(HeadwayError, match=f"the {BEST} kernel combine fails .*DEVICE=gpu`$"):
        doctor.run()


@pytest.mark.parametrize(("operation", "rows"), [("attention", 140), ("gated_delta", 45)])
def test_a_sequence_that_depends_on_its_chunks_is_found(monkeypatch, operation, rows):
    spoil(monkeypatch, operation, one_bit, lambda ops, out: out.shape[0] == rows)
    cases = [one for one in CASES if one.operation == operation and INVARIANCE in one.checks]
    assert {case.depends_on_batch(driver_for(CpuOps(1))) for case in cases} == {True}

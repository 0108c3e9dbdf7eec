"""tests/ops holds this machine's own fused set to the oracle. The others must give its bits."""

import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from headway.ops import native
from tests.isa import builds

pytestmark = pytest.mark.emulated

OWN = native.instruction_sets()[0]
OTHERS = [isa for isa in builds.FUSED if isa != OWN]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    assert OWN in builds.FUSED, "this processor has no fused instruction set to compare with"
    with ThreadPoolExecutor(len(builds.FUSED)) as pool:
        return {
            isa: pool.submit(builds.outputs, isa, tmp_path_factory.mktemp(isa))
            for isa in builds.FUSED
        }


def test_every_shipped_set_is_covered():
    assert set(builds.shipped()) == {"portable", *builds.FUSED}


def test_every_kernel_gives_numbers(runs):
    """All NaNs count as equal, so outputs full of them would prove nothing."""
    headers = "".join(path.read_text() for path in builds.KERNELS.glob("*.h"))
    outputs = runs[OWN].result()
    kernels = set(re.findall(r"^void (\w+)\(Pool&", headers, re.MULTILINE))
    assert {name.split()[0] for name in outputs} == kernels - {"pack"}  # Products read its result.
    for name, words in outputs.items():
        assert words.any(), name
        if not re.search(r"extreme|stored|ids$", name):
            assert np.isfinite(words.view(">f4")).all(), name


@pytest.mark.parametrize("isa", OTHERS)
def test_a_set_gives_the_same_bits(runs, isa):
    expected, found = runs[OWN].result(), runs[isa].result()
    assert list(found) == list(expected)
    wrong = [
        f"{name}: word {at[0]} is {found[name][at[0]]:08x}, not {words[at[0]]:08x}"
        for name, words in expected.items()
        if len(at := np.flatnonzero(found[name] != words))
    ]
    if wrong:
        kernels = sorted({line.split()[0] for line in wrong})
        head = f"{len(wrong)} of {len(expected)} outputs differ from {OWN}, in {kernels}"
        pytest.fail("\n".join([head, *wrong[:20]]), pytrace=False)

"""Every instruction set, from GCC and from Clang, must give the bits of the reference build."""

import os
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from headway.ops import cpu_modules
from tests.isa import builds
from tests.isa.builds import Build

pytestmark = pytest.mark.emulated

OWN = cpu_modules.instruction_sets()
REFERENCE = Build("reference")
# Each build, and the one whose bits it must give. The portable set does not fuse.
PAIRS = {Build(isa): REFERENCE for isa in builds.FUSED}
PAIRS |= {Build(isa, "clang"): REFERENCE for isa in OWN if isa in builds.FUSED}
PAIRS |= {Build(isa, "clang", ubsan=True): REFERENCE for isa in OWN[:1] if isa in builds.FUSED}
PAIRS[Build("portable", "clang")] = Build("portable", ubsan=True)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        yield {
            build: pool.submit(builds.outputs, build, tmp_path_factory.mktemp(str(build)))
            for build in dict.fromkeys([*PAIRS.values(), *PAIRS])
        }


def test_every_shipped_set_is_covered():
    assert set(builds.shipped()) == {build.isa for build in [*PAIRS, REFERENCE]}


def test_every_kernel_gives_numbers(runs):
    """All NaNs count as equal, so outputs full of them would prove nothing."""
    headers = "".join(path.read_text() for path in builds.KERNELS.glob("*.h"))
    outputs = runs[REFERENCE].result()
    kernels = set(re.findall(r"^void (\w+)\((?:Pool|const Places)&", headers, re.MULTILINE))
    assert {name.split()[0] for name in outputs} == kernels - {"pack"}  # Products read its result.
    for name, words in outputs.items():
        assert words.any(), name
        if not re.search(r"extreme|stored|ids$", name):
            assert np.isfinite(words.view(">f4")).all(), name


@pytest.mark.parametrize("build", PAIRS, ids=str)
def test_a_build_gives_the_same_bits(runs, build):
    expected, found = runs[PAIRS[build]].result(), runs[build].result()
    assert list(found) == list(expected)
    wrong = [
        f"{name}: word {at[0]} is {found[name][at[0]]:08x}, not {words[at[0]]:08x}"
        for name, words in expected.items()
        if len(at := np.flatnonzero(found[name] != words))
    ]
    if wrong:
        kernels = sorted({line.split()[0] for line in wrong})
        head = f"{len(wrong)} of {len(expected)} outputs differ from {PAIRS[build]}, in {kernels}"
        pytest.fail("\n".join([head, *wrong[:20]]), pytrace=False)

"""Ranks that take each other's rows and columns give the bits of one rank."""

import pytest

from tests.support import families, slicing
from tests.support.slicing import SHARING, Group, load, unsliced


@pytest.mark.parametrize("ranks", [2, 3, 4])
@pytest.mark.parametrize("family", families.EXPECTED)
def test_shared(tmp_path, family, ranks):
    folder = families.write(tmp_path, family)
    group = Group([load(folder, rank, ranks, share_rows="always") for rank in range(ranks)])
    slicing.check(group, unsliced(load(folder)), SHARING)

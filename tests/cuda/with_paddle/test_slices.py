"""Slices on the `cuda` back end, whose layouts and parked rows are on the device."""

import pytest

from tests.support import families, slicing


@pytest.mark.parametrize(
    ("family", "ranks"), [("gpt_oss", 1), ("qwen3_5_moe_text", 1), ("deepseek_v3", 3)]
)
def test_slices_give_the_bits_of_none(start_gpu, tmp_path, family, ranks):
    def load(*place):
        return slicing.load(folder, *place, make_ops=lambda: ops.pop(), kv_dtype="bfloat16")

    ops = [start_gpu() for _ in range(ranks + 1)]
    folder = families.write(tmp_path, family)
    alone = load()
    engines = [alone] if ranks == 1 else [load(rank, ranks) for rank in range(ranks)]
    slicing.check(slicing.Group(engines), slicing.unsliced(alone))

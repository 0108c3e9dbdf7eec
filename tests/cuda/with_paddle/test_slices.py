"""Slices and shared rows on the `cuda` back end, whose layouts and rows are on the device."""

import pytest

from tests.support import families, slicing


@pytest.mark.parametrize(
    ("family", "ranks"), [("gpt_oss", 2), ("qwen3_5_moe_text", 1), ("deepseek_v3", 3)]
)
def test_slices_give_the_bits_of_none(start_gpu, tmp_path, family, ranks):
    def load(*place):
        return slicing.load(
            folder, *place, make_ops=lambda: ops.pop(), kv_dtype="bfloat16", share_rows="always"
        )

    ops = [start_gpu() for _ in range(ranks + 1)]
    folder = families.write(tmp_path, family)
    alone = load()
    engines = [alone] if ranks == 1 else [load(rank, ranks) for rank in range(ranks)]
    group, expected = slicing.Group(engines), slicing.unsliced(alone)
    slicing.check(group, expected)
    if ranks > 1:
        slicing.check_a_lone_prompt(group, expected, owner=1)

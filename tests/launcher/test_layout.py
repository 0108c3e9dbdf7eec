"""The groups and ranks that `serve` starts on described hosts."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from headway.common.errors import HeadwayError
from headway.engine.memory import plan_memory
from headway.engine.settings import Compute
from headway.launcher.layout import Host, check_shape, plan_layout
from headway.launcher.settings import Shape
from headway.models.loading.source import ModelConfig
from tests.support import families

GIB = 1 << 30
SMALL, LARGE, DENSE = "Qwen3-30B-A3B", "Mixtral-8x7B", "Llama-3.1-8B"


@pytest.fixture(scope="module")
def specs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("configs")
    return {
        name: ModelConfig(families.write_full_size(folder / name, name)).spec
        for name in families.FULL_SIZE
    }


def cards(*gibibytes):
    return Host(64, [32, 32], [size * GIB for size in gibibytes])


def sizes(spec, host, shape=None, compute=None, max_model_len=None):
    layout = plan_layout(shape or Shape(), host, spec, compute or Compute(), max_model_len)
    return [group.size for group in layout.groups]


@pytest.mark.parametrize(
    ("model", "host", "expected"),
    [
        (SMALL, cards(80), [1]),
        (SMALL, cards(*[80] * 8), [1] * 8),
        (LARGE, cards(*[80] * 8), [2] * 4),
        (LARGE, cards(*[80] * 5), [2] * 2),
        (LARGE, cards(*[140] * 4), [1] * 4),
        (LARGE, cards(140, 80), [2]),
        (DENSE, cards(40, 40), [1, 1]),
        (DENSE, cards(8, 8), [1, 1]),  # More ranks would not help it to fit.
        ("DeepSeek-V3", cards(80, 80), [2]),  # The refusal is then that of the largest group.
    ],
)
def test_gpus_get_the_smallest_groups_that_hold_the_model(specs, model, host, expected):
    assert sizes(specs[model], host) == expected


def test_weights_that_leave_little_for_the_kv_pool_do_not_fit(specs):
    spec, host = specs[SMALL], cards(62, 62)
    assert 0 < plan_memory(spec, 1, Compute(), 62 * GIB).kv_blocks * 16 < 32_768
    assert sizes(spec, host) == [2]
    assert sizes(spec, host, max_model_len=1024) == [1, 1]
    assert sizes(spec, host, compute=Compute(kv_blocks=64)) == [1, 1]
    assert sizes(spec, cards(80, 80), compute=Compute(memory_mib=50_000)) == [2]


@given(st.sampled_from(sorted(families.FULL_SIZE)), st.integers(1, 16), st.integers(8, 192))
def test_no_gpu_is_shared_and_more_memory_never_makes_a_group_larger(specs, model, count, size):
    groups = sizes(specs[model], cards(*[size] * count))
    assert count - groups[0] < sum(groups) <= count
    assert sizes(specs[model], cards(*[2 * size] * count))[0] <= groups[0]


@pytest.mark.parametrize(
    ("model", "cpus", "nodes", "expected"),
    [
        (SMALL, 16, [16], [1]),
        (SMALL, 64, [16] * 4, [4]),
        (DENSE, 64, [16] * 4, [1] * 4),
        (SMALL, 4, [32, 32], [1]),  # A container's quota, which one node has room for.
        (SMALL, 9, [8, 1], [1]),  # An affinity mask: the second rank would hold up the first.
        (SMALL, 3, [2] * 4, [1]),
    ],
)
def test_cpus_get_a_rank_for_each_numa_node_that_brings_an_equal_share(
    specs, model, cpus, nodes, expected
):
    assert sizes(specs[model], Host(cpus, nodes, [])) == expected


@pytest.mark.parametrize("host", [cards(*[80] * 4), Host(4, [1] * 4, [])], ids=["GPUs", "nodes"])
@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        (Shape(groups=1), [4]),
        (Shape(groups=2), [2, 2]),
        (Shape(groups=5), [1] * 5),
        (Shape(ranks=2), [2]),
        (Shape(ranks=3, groups=2), [3, 3]),
        (Shape(prefill_ranks=1, decode_ranks=2), [1, 2]),
        (Shape(prefill_ranks=1, decode_ranks=2, groups=2), [1, 2, 1, 2]),
    ],
)
def test_flags_decide_alone(specs, host, shape, expected):
    assert sizes(specs[SMALL], host, shape) == expected


@pytest.mark.parametrize(
    "shape", [Shape(decode_ranks=1), Shape(prefill_ranks=1, decode_ranks=1, ranks=1)]
)
def test_roles_come_in_pairs_and_without_ranks(shape):
    with pytest.raises(HeadwayError, match="go together"):
        check_shape(shape)

"""The table of weights: its slots, their formats, and filling them again."""

import json

import numpy as np
import psutil
import pytest
from numpy.testing import assert_array_equal

from headway.models.loading.source import ModelSource
from headway.ops.cpu import CpuOps
from headway.ops.precision import Precision
from tests.support import families, tiny
from tests.support.ops import lone_rank, one_pass


def logits(model, exchange):
    return np.array(one_pass(model, exchange, range(100, 120), (3, 19)))


def test_each_slot_has_a_name_and_the_format_of_its_role():
    source = ModelSource(families.DATA / "qwen2_moe")
    model, _ = lone_rank(source, CpuOps(1, precision=Precision("int8")), 8)
    layer, experts = model.weights.parts["layers.0"], model.weights.parts["layers.0.experts"]
    assert layer.floats.keys() == {"attention_norm", "mlp_norm"}
    assert {name: one.format for name, one in layer.matrices.items()} == {
        **dict.fromkeys(["qkv", "out", "gate_up", "down"], "int8"),
        **dict.fromkeys(["router", "mlp_gate"], "bfloat16"),
    }
    assert [one.format for one in experts.matrices.values()] == ["int8", "int8"]
    assert model.weights.formats == {"bfloat16", "float32", "int8"}


@pytest.mark.parametrize("family", families.EXPECTED)
def test_a_model_whose_slots_are_filled_again_is_as_a_fresh_one(family):
    ops, source = CpuOps(1), ModelSource(families.DATA / family)
    model, exchange = lone_rank(source, ops, 20)
    expected = logits(model, exchange)
    table = model.weights
    for tensors in (ModelSource(families.DATA / family, "dummy").tensors, source.tensors):
        table.tensors = tensors
        table.fill(ops, "layers.1", source.layout.layer(1))
        assert np.array_equal(logits(model, exchange), expected) == (tensors is source.tensors)


def test_an_expert_gives_the_same_bits_in_any_slot():
    ops, source = CpuOps(1), ModelSource(families.DATA / "gpt_oss")
    model, exchange = lone_rank(source, ops, 20)
    expected, experts = logits(model, exchange), range(source.config.spec.experts)
    for layer in model.spec.sparse_layers:
        for slot, expert in enumerate(reversed(experts)):
            model.release_expert(ops, layer, slot)
            model.load_expert(ops, layer, slot, expert)
    copies = [[(0, slot)] for slot in reversed(experts)]
    model.expert_map.place([copies] * len(model.spec.sparse_layers))
    assert_array_equal(logits(model, exchange), expected)


def test_a_released_expert_gives_its_memory_back(tmp_path):
    shape = {"num_hidden_layers": 1, "hidden_size": 1024, "intermediate_size": 4096}
    shape |= {"num_local_experts": 2, "num_experts_per_tok": 1, "num_attention_heads": 8}
    (tmp_path / "config.json").write_text(json.dumps(tiny.CONFIG | shape))
    ops, process = CpuOps(1), psutil.Process()
    model, _ = lone_rank(ModelSource(tmp_path, "dummy"), ops, 8)
    before = process.memory_info().rss
    model.release_expert(ops, 0, 1)
    assert before - process.memory_info().rss > 0.75 * 3 * 1024 * 4096 * 2

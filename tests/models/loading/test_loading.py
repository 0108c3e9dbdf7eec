import json

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from headway.common.errors import HeadwayError
from headway.common.model.model_files import end_token_ids
from headway.models.loading.source import ModelConfig, ModelSource
from headway.ops.cpu import CpuOps
from headway.ops.paddle_backend import PaddleOps
from tests.support import tiny
from tests.support.ops import logits, lone_rank

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def test_the_whole_pass_matches_the_oracle(tiny_model):
    assert_allclose(logits(tiny_model), logits(tiny_model, PaddleOps()), atol=1e-4)


def test_every_way_to_store_the_same_weights_loads_the_same(tiny_model, tmp_path):
    expected, weights = logits(tiny_model), tiny.tensors()
    both = weights | {HEAD: weights[EMBEDDING]}
    head_only = {name: values for name, values in both.items() if name != EMBEDDING}
    newer = {"rope_theta": None, "rope_parameters": {"rope_type": "default", "rope_theta": 10000}}
    for index, how in enumerate(
        [
            {"shards": 3},
            {"weights": both},
            {"weights": head_only},
            {"weights": both, "tie_word_embeddings": False},
            {"dtype": "F32"},
            newer,
        ]
    ):
        assert_array_equal(logits(tiny.write(tmp_path / str(index), **how)), expected)
    tied, _ = lone_rank(ModelSource(tmp_path / "1"), CpuOps(1), 8)
    assert tied.weights.parts["ends"].matrices.keys() == {"embedding"}
    assert_allclose(logits(tiny.write(tmp_path / "half", dtype="F16")), expected, atol=1e-2)


def test_a_head_of_its_own_is_used(tiny_model, tmp_path):
    weights = tiny.tensors()
    weights[HEAD] = -weights[EMBEDDING]
    folder = tiny.write(tmp_path, weights=weights, tie_word_embeddings=False)
    assert_array_equal(logits(folder), -logits(tiny_model))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "unsupported arch.*GPT2"),
        ({"architectures": ["GraniteMoeModel"]}, "unsupported arch.*GraniteMoeModel"),
        ({"rope_scaling": {"rope_type": "yarn"}}, "rope_scaling.factor is missing"),
        ({"rope_scaling": {"rope_type": "dynamic"}}, 'rope_scaling.rope_type is "dynamic"'),
        ({"rope_scaling": {"type": "yarn", "factor": 0.5}}, "rope_scaling.factor is 0.5"),
        ({"rope_scaling": {"type": "yarn", "factor": 2, "beta_fast": 0.5}}, "beta_fast is 0.5"),
        ({"rope_scaling": {"type": "yarn", "factor": 2, "novel": 1}}, "rope_scaling.novel is 1"),
        ({"rope_scaling": {"type": "llama3", "factor": 8}}, "low_freq_factor is missing"),
        ({"rope_scaling": "yarn"}, "rope_scaling.*must be an object"),
        ({"rope_theta": 1}, "rope_theta is 1"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "layer_types is"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers is 1000000000"),
        ({"num_local_experts": 10**9}, "num_local_experts is 1000000000"),
        ({"rope_scaling": {"type": "linear"}}, 'rope_scaling.type is "linear"'),
        ({"rope_parameters": {"factor": 2}}, "rope_parameters.factor is 2"),
        ({"attention_bias": True}, "attention_bias is true"),
        ({"hidden_act": "gelu"}, 'hidden_act is "gelu"'),
        ({"sliding_window": 128}, "sliding_window is 128"),
        ({"quantization_config": {"quant_method": "fp8"}}, "weight_block_size is missing"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"hidden_size": "72"}, "hidden_size.*whole number"),
        ({"logits_scaling": 0}, "logits_scaling is 0"),
        ({"num_key_value_heads": 4}, "6 attention heads cannot share 4"),
        ({"num_experts_per_tok": 33}, "33 experts for each token"),
        ({"intermediate_size": 24}, r"input_linear.weight has shape \[32, 40, 72\]"),
        ({"num_hidden_layers": 3}, "lacks the tensor model.layers.2"),
        ({"num_hidden_layers": 1}, "has 'model.layers.1.*does not use"),
        ({"tie_word_embeddings": False}, "lacks the tensor lm_head.weight"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused_by_name(tmp_path, change, cause):
    with pytest.raises(HeadwayError, match=cause):
        ModelSource(tiny.write(tmp_path, weights=tiny.tensors(), **change))


def test_what_is_ignored_or_rounded_is_said(tiny_model, tmp_path):
    assert ModelSource(tiny_model).warnings() == []
    unknown, rounded = ModelSource(tiny.write(tmp_path, dtype="F16", novelty=3)).warnings()
    assert "novelty" in unknown
    assert "F16" in rounded


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("model-1.safetensors", lambda data: data[:-1], "model-1.safetensors is truncated"),
        ("model-1.safetensors", lambda data: b"", "model-1.safetensors is truncated"),
        ("model-1.safetensors", None, "model-1.safetensors is missing"),
        ("model.safetensors.index.json", None, "neither model.safetensors nor"),
        ("model.safetensors.index.json", lambda d: d.replace(b"model-", b"../m"), "same folder"),
        ("config.json", None, "config.json is missing"),
        ("config.json", lambda data: data[:-1], "cannot read .*config.json"),
        ("config.json", lambda data: b"[]", "must hold a JSON object"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, name, damage, cause):
    path = tiny.write(tmp_path, shards=2) / name
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    with pytest.raises(HeadwayError, match=cause):
        ModelSource(tmp_path)


def test_an_unsupported_dtype_is_named(tmp_path):
    with pytest.raises(HeadwayError, match="is I8; supported"):
        ModelSource(tiny.write(tmp_path, dtype="I8"))


CONFIGS = pytest.mark.parametrize("name", ["config.json", "generation_config.json"])


def with_end_tokens(folder, name, value):
    (folder / "config.json").write_text(json.dumps(tiny.CONFIG | {"eos_token_id": None}))
    (folder / name).write_text(json.dumps(tiny.CONFIG | {"eos_token_id": value}))
    return folder


@CONFIGS
@pytest.mark.parametrize(("value", "ids"), [(257.0, [257]), ([258, 0.0, 258.0], [0, 258])])
def test_an_end_token_written_as_a_float_is_used(tmp_path, name, value, ids):
    assert repr(end_token_ids(with_end_tokens(tmp_path, name, value))) == repr(ids)


@CONFIGS
@pytest.mark.parametrize(
    "value", ["258", 257.5, True, -1, tiny.VOCAB, [256, "x"], [[256]], [None], {}, float("nan")]
)
def test_an_end_token_that_is_no_token_id_is_refused_by_name(tmp_path, name, value):
    with pytest.raises(HeadwayError, match=f"/{name}: eos_token_id has .* from 0 to 258"):
        ModelConfig(with_end_tokens(tmp_path, name, value))


def test_generation_settings_that_are_not_applied_are_said(tmp_path):
    path = tiny.write(tmp_path) / "generation_config.json"
    path.write_text('{"eos_token_id": 257, "pad_token_id": 0, "temperature": 0.6, "num_beams": 2}')
    assert ModelSource(tmp_path).warnings() == [
        "generation_config.json has fields that are not applied: ['num_beams']"
    ]
    path.unlink()
    path.symlink_to("gone")
    with pytest.raises(HeadwayError, match=r"generation_config\.json is missing"):
        ModelSource(tmp_path)


def test_a_config_saved_by_another_editor_is_the_same_config(tiny_model, tmp_path):
    text = json.dumps(dict(reversed(tiny.CONFIG.items())), indent=1).replace("\n", "\r\n")
    (tmp_path / "config.json").write_bytes(text.encode("utf-8-sig"))
    assert ModelConfig(tmp_path).digest == ModelConfig(tiny_model).digest


@pytest.mark.parametrize("ranks", [1, 3, 5, 32])
def test_expert_shares_differ_by_at_most_one(tiny_model, ranks):
    shares = ModelConfig(tiny_model).spec.expert_shares(ranks)
    assert [expert for share in shares for expert in share] == list(range(32))
    assert len(shares) == ranks
    assert np.ptp([len(share) for share in shares]) <= 1

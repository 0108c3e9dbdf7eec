"""Each family in process: against transformers, in each spelling, and what it refuses."""

import json
import math
import re
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from headway.common.errors import HeadwayError
from headway.models.families import FAMILIES, qwen3_5
from headway.models.loading.layout import Layout
from headway.models.loading.source import ModelConfig, ModelSource
from headway.ops import bfloat16
from headway.ops.cpu import CpuOps
from headway.ops.paddle_backend import PaddleOps
from headway.ops.precision import Precision
from headway.ops.weights import Mxfp4
from headway.weights.sources.checkpoint import Checkpoint
from tests.support import families, tiny
from tests.support.families import DATA, EXPECTED, TOLERANCE, WITHOUT, tensors
from tests.support.ops import logits, lone_rank

FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
MXFP4 = {"quant_method": "mxfp4"}
each_family = pytest.mark.parametrize(
    "family", sorted({*EXPECTED, *(f.model_type for f in FAMILIES)})
)
each_but_fp8 = pytest.mark.parametrize("family", [f for f in EXPECTED if not f.endswith("fp8")])


def full_size(folder, name, **changes):
    return ModelConfig(families.write_full_size(folder, name, **changes))


@pytest.mark.parametrize(
    ("family", "variant"), [(name, case) for name in EXPECTED for case in EXPECTED[name]["cases"]]
)
def test_log_probabilities_are_those_of_transformers(tmp_path, family, variant):
    case = EXPECTED[family]["cases"][variant]
    tokens = EXPECTED[family]["prompt"] + case["token_ids"]
    folder, rows = families.write(tmp_path, family, **case["changes"]), range(len(tokens) - 1)
    ours = logits(folder, tokens=tokens, wanted=rows).astype(np.float64)
    logprobs = ours[rows, tokens[1:]] - np.log(np.exp(ours).sum(1))
    print(f"largest difference: {np.abs(logprobs - case['logprobs']).max():.1e}")
    assert_allclose(logprobs, case["logprobs"], rtol=0, atol=TOLERANCE)
    rounded = ["the checkpoint's F32 weights are rounded to bfloat16"]  # If it was saved again.
    assert ModelSource(folder).warnings() == (rounded if WITHOUT in case["changes"] else [])
    if variant != "saved" and family != "mixtral":  # The variant is one that matters.
        assert np.abs(logprobs - EXPECTED[family]["cases"]["saved"]["logprobs"])[:47].max() > 0.01


@each_family
def test_the_oracle_agrees(family):
    assert_allclose(logits(DATA / family), logits(DATA / family, PaddleOps()), atol=1e-4)


@each_but_fp8
def test_experts_saved_as_transformers_5_holds_them(tmp_path, family):
    weights = {}
    renames = {
        r"\.w1\.": ".gate_proj.",
        r"\.w2\.": ".down_proj.",
        r"\.w3\.": ".up_proj.",
        r"block_sparse_moe(?=\.gate|\.experts)": "mlp",
        r"moe_statics": "gate.moe_statics",
        r"router\.layer": "router",
        r"input_linear\.weight": "experts.gate_up_proj",
        r"output_linear\.weight": "experts.down_proj",
    }
    for name, values in tensors(family).items():
        for old, new in renames.items():
            name = re.sub(old, new, name)
        weights[name] = values
    changes = {}
    for name in [name.removesuffix("_blocks") for name in weights if name.endswith("_blocks")]:
        packed = Mxfp4(weights.pop(f"{name}_blocks"), weights.pop(f"{name}_scales"))
        weights[name] = bfloat16.widen(packed.decode()).swapaxes(1, 2)
        changes = {"quantization_config": None}
    experts = range(ModelConfig(DATA / family).spec.experts)
    for block in [name[:-19] for name in weights if name.endswith("experts.0.gate_proj.weight")]:
        gate, up, down = (
            np.stack([weights.pop(f"{block}.{index}.{part}_proj.weight") for index in experts])
            for part in ("gate", "up", "down")
        )
        weights |= {f"{block}.gate_up_proj": np.hstack([gate, up]), f"{block}.down_proj": down}
    assert {name: [*v.shape] for name, v in weights.items()} == EXPECTED[family]["stacked"]
    ours = logits(families.write(tmp_path, family, weights, **changes))
    assert_allclose(ours, logits(DATA / family), rtol=0, atol=1e-5 if changes else 0)


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("ernie4_5_moe", "model.mtp_block.0.mlp.up_proj.weight"),
        ("ernie4_5_moe", "model.mtp_linear_proj.0.weight"),
        ("llama", "model.layers.0.self_attn.rotary_emb.inv_freq"),
    ],
)
def test_tensors_that_only_this_family_may_leave_unused(tmp_path, family, name):
    extra = {name: np.ones(4, np.float32)}
    folder = families.write(tmp_path / "own", family, tensors(family) | extra)
    assert_array_equal(logits(folder), logits(DATA / family))
    with pytest.raises(HeadwayError, match=f"has '{name}'"):
        ModelSource(families.write(tmp_path / "other", "olmoe", tensors("olmoe") | extra))


def test_a_prediction_layer_is_passed_over_even_if_its_file_was_not_downloaded(tmp_path):
    weights = tensors("glm4_moe")
    last = {name: v for name, v in weights.items() if name.startswith("model.layers.2.")}
    layer = {name.replace("layers.2.", "layers.3."): v for name, v in last.items()}
    with pytest.raises(HeadwayError, match=r"has 'model\.layers\.3\."):
        ModelSource(families.write(tmp_path, "glm4_moe", weights | layer))
    layer["model.layers.3.eh_proj.weight"] = np.ones((24, 48), np.float32)
    expected = logits(DATA / "glm4_moe")
    assert_array_equal(logits(families.write(tmp_path, "glm4_moe", weights | layer)), expected)

    (tmp_path / "model.safetensors").unlink()
    first = layer.popitem()  # The mark is in the file that is missing, and some of the rest is not.
    tiny.save(tmp_path / "model-1.safetensors", weights | layer, "F32")
    files = dict.fromkeys(weights | layer, "model-1.safetensors") | {first[0]: "mtp.safetensors"}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    assert_array_equal(logits(tmp_path), expected)


@pytest.mark.parametrize("family", [one for one in FAMILIES if one.multimodal], ids=lambda f: f[0])
def test_the_text_part_of_a_multimodal_checkpoint(tmp_path, family):
    families.write_multimodal(tmp_path, family)
    assert_array_equal(logits(tmp_path), logits(DATA / family.model_type))
    config = ModelConfig(tmp_path)
    assert (config.unread, config.end_ids) == (["text_config.novel"], [tiny.END])


def multimodal(folder, text=None, **changes):
    path = families.write_multimodal(folder, qwen3_5.MOE) / "config.json"
    whole = json.loads(path.read_text())
    whole["text_config"] |= text or {}
    path.write_text(json.dumps(whole | changes))
    return folder


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("rope_scaling", {"rope_type": "yarn", "factor": 4.0}),
        ("num_experts_per_tok", 3),
        ("num_hidden_layers", 2),
    ],
)
def test_a_field_that_belongs_in_the_text_part_is_not_passed_over(tmp_path, name, value):
    with pytest.raises(HeadwayError, match=f"json: {name} is .* belongs in text_config"):
        ModelConfig(multimodal(tmp_path, **{name: value}))


def test_outer_fields_that_change_nothing_are_only_named(tmp_path):
    config = ModelConfig(multimodal(tmp_path, hidden_size=24, model_name="tuned"))
    assert config.unread == ["hidden_size", "model_name", "text_config.novel"]


@pytest.mark.parametrize(("outer", "inner"), [(FP8, None), (None, FP8), (FP8, FP8)])
def test_either_part_of_a_multimodal_config_can_say_that_it_is_quantised(tmp_path, outer, inner):
    folder = multimodal(tmp_path, {"quantization_config": inner}, quantization_config=outer)
    config = ModelConfig(folder)
    assert (config.spec.fp8, config.unread) == (True, ["text_config.novel"])


def test_a_fine_tune_may_name_either_architecture_of_its_family(tmp_path):
    whole = multimodal(tmp_path / "whole", architectures=["Qwen3_5MoeForCausalLM"])
    names = ["Qwen3_5MoeForConditionalGeneration"]
    text = families.write(tmp_path / "text", "qwen3_5_moe_text", architectures=names)
    assert ModelSource(whole).config.spec == ModelSource(text).config.spec
    with pytest.raises(HeadwayError, match="unsupported architecture"):
        ModelConfig(multimodal(tmp_path, architectures=["Qwen3_5ForCausalLM"]))


def test_a_vision_tower_that_was_saved_inside_the_text_part(tmp_path):
    weights = tensors(multimodal(tmp_path))
    moved = {n.replace("model.visual", "model.language_model.visual"): weights[n] for n in weights}
    tiny.save(tmp_path / "model.safetensors", moved, "F32")
    assert_array_equal(logits(tmp_path), logits(DATA / "qwen3_5_moe_text"))


@pytest.mark.parametrize(
    ("family", "change", "cause"),
    [
        ("gpt_oss", {"sliding_window": None}, "sliding_window is missing"),
        ("gpt_oss", {"layer_types": ["sliding_attention"] * 3}, "one layer must have full"),
        ("gpt_oss", {"layer_types": ["full_attention"] * 2}, "layer_types is .* must be 3"),
        ("gpt_oss", {"layer_types": ["linear_attention"] * 3}, "layer_types is .* each must"),
        ("gpt_oss", {"experts_per_token": 4}, "experts_per_token is 4"),
        ("gpt_oss", {"hidden_size": 48}, "MXFP4 .* hidden_size is 48"),
        ("gpt_oss", {"quantization_config": {"quant_method": "fp8"}}, 'quant_method is "fp8"'),
        ("gpt_oss", {"quantization_config": MXFP4 | {"group": 16}}, r"config\.group is 16"),
        ("gpt_oss", {"quantization_config": None}, "lacks the tensor .*gate_up_proj$"),
        ("mixtral", {"quantization_config": MXFP4}, 'quant_method is "mxfp4"'),
        ("qwen2", {"layer_types": ["sliding_attention"] * 3}, "needs a sliding_window"),
        ("deepseek_v3", {"attention_bias": True}, "attention_bias is true"),
        ("deepseek_v3", {"num_key_value_heads": 1}, "num_key_value_heads is 1"),
        ("deepseek_v3", {"head_dim": 14}, "head_dim is 14"),
        ("deepseek_v3", {"topk_method": "greedy"}, 'topk_method is "greedy"'),
        ("deepseek_v3", {"q_lora_rank": None}, "lacks .*self_attn.q_proj.weight"),
        ("deepseek_v3", {"model_type": "deepseek_v32"}, "unsupported architecture"),
        ("deepseek_v3-fp8", {"v_head_dim": 32}, "with FP8, each head's keys"),
        ("deepseek_v3-fp8", {"quantization_config": None}, "is F8_E4M3; supported: BF16"),
        ("glm4_moe", {"n_group": 5}, "n_group is 5: it must split 12"),
        ("glm4_moe", {"n_group": 12}, "n_group is 12"),
        ("glm4_moe", {"topk_group": 5}, "topk_group is 5"),
        ("glm4_moe", {"n_group": 6, "topk_group": 1}, "topk_group is 1: .* fewer than 3"),
        ("glm4_moe", {"scoring_func": "softmax"}, 'scoring_func is "softmax"'),
        ("glm4_moe", {"rope_parameters": {"partial_rotary_factor": 2}}, "rotary_factor is 2"),
        ("glm4_moe", {"rope_parameters": {"partial_rotary_factor": 0.4}}, "leaves 3 columns"),
        ("glm4_moe", {"sliding_window": 16}, "sliding_window is 16"),
        ("glm4_moe", {"use_qk_norm": False}, "has '.*k_norm"),
        ("qwen2", {"use_mrope": True}, "use_mrope is true"),
        ("qwen2", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "rotary_factor is 0.5"),
        ("qwen2_moe", {"shared_expert_intermediate_size": 8}, "shared_expert.gate_proj.* shape"),
        ("qwen3", {"head_dim": "(absent)"}, r"q_proj.weight has shape \[32, 24\]"),
        ("qwen3_moe", {"attention_bias": True}, "lacks .*q_proj.bias"),
        (
            "qwen3_moe",
            {
                "use_sliding_window": True,
                "sliding_window": "(absent)",
                "max_position_embeddings": 9999,
            },
            "sliding_window is 4096",
        ),
        ("qwen3_5_text", {"layer_types": ["linear_attention"] * 4}, "one layer must have full"),
        ("qwen3_5_text", {"layer_types": ["sliding_attention"] * 4}, "layer_types is .* each must"),
        ("qwen3_5_text", {"attn_output_gate": False}, "attn_output_gate is false"),
        ("qwen3_5_text", {"linear_num_key_heads": 3}, "linear_num_key_heads is 3"),
        ("qwen3_5_text", {"linear_conv_kernel_dim": 4}, "conv1d.weight has shape"),
        ("qwen3_5_moe_text", {"norm_topk_prob": False}, "norm_topk_prob is false"),
        ("qwen3", {"rope_parameters": {"mrope_section": [2, 1, 1]}}, "mrope_section is"),
        ("qwen3", {"text_config": {"hidden_size": 8}}, "text_config is"),
        ("ernie4_5_moe", {"use_bias": True}, "use_bias is true"),
        ("ernie4_5_moe", {"moe_gate_act": "sigmoid"}, 'moe_gate_act is "sigmoid"'),
        ("ernie4_5_moe", {"moe_num_experts": [5, 5]}, r"moe_num_experts is \[5, 5\]"),
        ("ernie4_5_moe", {"moe_num_shared_experts": 0}, "has '.*shared_experts"),
        ("ernie4_5_moe", {"moe_layer_start_index": 0}, "lacks .*layers.0.mlp.gate.weight"),
        ("llama", {"mlp_bias": True}, "mlp_bias is true"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved is true"),
        ("llama", {"architectures": ["MixtralForCausalLM"]}, "unsupported architecture"),
        ("mixtral", {"sliding_window": 255}, "sliding_window is 255.* 256 tokens"),
        ("mixtral", {"num_local_experts": 5}, r"gate.weight has shape \[4, 24\]"),
        ("olmoe", {"clip_qkv": 8.0}, "clip_qkv is 8.0"),
        ("qwen3_moe", {"use_sliding_window": True, "sliding_window": 64}, "sliding_window is 64"),
        ("qwen3_moe", {"mlp_only_layers": "3"}, "mlp_only_layers.*list"),
        ("qwen3_moe", {"quantization_config": {"quant_method": "awq"}}, 'quant_method is "awq"'),
    ],
)
def test_what_a_family_cannot_honour_is_refused_by_name(tmp_path, family, change, cause):
    with pytest.raises(HeadwayError, match=cause):
        ModelSource(families.write(tmp_path, family, **change))


def test_mxfp4_halves_must_be_bytes(tmp_path):
    weights, name = tensors("gpt_oss"), "model.layers.1.mlp.experts.down_proj_scales"
    weights[name] = weights[name].astype(np.float32)
    with pytest.raises(HeadwayError, match=f"{name} is F32; supported: U8"):
        ModelSource(families.write(tmp_path, "gpt_oss", weights))


@pytest.mark.parametrize("int8", [False, True])
def test_mxfp4_experts_stay_four_bits_in_memory(tmp_path, int8):
    source = ModelSource(families.write(tmp_path, "gpt_oss", hidden_size=64), "dummy")
    model, _ = lone_rank(source, CpuOps(1, precision=Precision("int8" if int8 else None)), 8)
    layers = map(model.expert_slots, model.spec.sparse_layers)
    stacks = [one for slots in layers for one in slots.matrices.values()]
    held = [one.tensor for one in stacks if one.format == "mxfp4"]
    weights = 3 * 5 * 3 * 64 * 64  # Layers, experts, matrices, and their shape.
    assert sum(math.prod(one.shape) * one.element_size() for one in held) == weights * 17 // 32


def test_a_missing_expert_is_named(tmp_path):
    weights, name = tensors("mixtral"), "model.layers.1.block_sparse_moe.experts.3.w2.weight"
    del weights[name]
    with pytest.raises(HeadwayError, match=f"lacks the tensor {name}"):
        ModelSource(families.write(tmp_path, "mixtral", weights))


def test_a_missing_tensor_is_named_as_the_checkpoint_would_name_it(tmp_path):
    weights = tensors(families.write_multimodal(tmp_path, qwen3_5.DENSE))
    name = "model.language_model.layers.0.input_layernorm.weight"
    del weights[name]
    tiny.save(tmp_path / "model.safetensors", weights, "F32")
    with pytest.raises(HeadwayError, match=f"lacks the tensor {name}"):
        ModelSource(tmp_path)


def test_a_missing_stack_of_experts_is_named(tmp_path):
    weights, block = tensors("qwen3_5_moe_text"), "model.layers.0.mlp.experts"
    weights = {name: v for name, v in weights.items() if not name.startswith(block)}
    weights[f"{block}.down_proj"] = np.ones((5, 24, 6), np.float32)
    with pytest.raises(HeadwayError, match=f"lacks the tensor {block}.gate_up_proj"):
        ModelSource(families.write(tmp_path, "qwen3_5_moe_text", weights))


@each_but_fp8
def test_the_memory_figure_counts_every_matrix(family):
    spec, entries = ModelConfig(DATA / family).spec, Checkpoint(DATA / family).entries
    small = re.compile("norm|bias|sinks|conv1d|A_log")
    matrices = [entry for name, entry in entries.items() if not small.search(name)]
    sizes = [math.prod(one.shape) * (1 if one.dtype == "U8" else 2) for one in matrices]
    assert spec.weight_bytes(spec.experts) == sum(sizes)


@pytest.mark.parametrize(
    ("name", "billions", "active"),
    [
        ("ERNIE-4.5-21B-A3B-PT", 21.8, 3.1),
        ("Qwen3-30B-A3B", 30.5, 2.7),
        ("Mixtral-8x7B", 46.7, 12.6),
        ("OLMoE-1B-7B", 6.9, 1.1),
        ("Llama-3.1-8B", 8.0, 7.0),
        ("Qwen2-0.5B", 0.5, 0.4),
        ("Qwen3-0.6B", 0.6, 0.4),
        ("Qwen2-57B-A14B", 57.4, 13.2),
        ("GLM-4.5-Air", 106.9, 12.2),
        ("gpt-oss-20b", 20.9, 3.0),
        ("gpt-oss-120b", 116.8, 4.6),
        ("DeepSeek-V3", 671.0, 35.7),
        ("Kimi-K2-Instruct", 1026.4, 30.5),
        ("Qwen3.5-0.8B", 0.8, 0.5),
        ("Qwen3.5-35B-A3B", 34.7, 2.4),
    ],
)
def test_a_full_size_config_gives_the_models_size(tmp_path, name, billions, active):
    """`active` leaves the embedding and the head out."""
    config = full_size(tmp_path, name)
    assert config.unread == []
    assert (
        round(
            replace(config.spec, expert_format=None, fp8=False).weight_bytes(config.spec.experts)
            / 2e9,
            1,
        )
        == billions
    )
    assert round(config.spec.layer_weights(config.spec.top_k) / 1e9, 1) == active


def test_gpt_oss_20b_has_the_tensors_of_the_published_checkpoint(tmp_path):
    config = full_size(tmp_path, "gpt-oss-20b")
    shapes = {
        name: one.shape for name, one in Layout(config.spec, config.family).layer_needs(0).items()
    }
    assert {name.removeprefix("model.layers.0."): shape for name, shape in shapes.items()} == {
        "input_layernorm.weight": (2880,),
        "mlp.experts.down_proj_bias": (32, 2880),
        "mlp.experts.down_proj_blocks": (32, 2880, 90, 16),
        "mlp.experts.down_proj_scales": (32, 2880, 90),
        "mlp.experts.gate_up_proj_bias": (32, 5760),
        "mlp.experts.gate_up_proj_blocks": (32, 5760, 90, 16),
        "mlp.experts.gate_up_proj_scales": (32, 5760, 90),
        "mlp.router.bias": (32,),
        "mlp.router.weight": (32, 2880),
        "post_attention_layernorm.weight": (2880,),
        "self_attn.k_proj.bias": (512,),
        "self_attn.k_proj.weight": (512, 2880),
        "self_attn.o_proj.bias": (2880,),
        "self_attn.o_proj.weight": (2880, 4096),
        "self_attn.q_proj.bias": (4096,),
        "self_attn.q_proj.weight": (4096, 2880),
        "self_attn.sinks": (64,),
        "self_attn.v_proj.bias": (512,),
        "self_attn.v_proj.weight": (512, 2880),
    }


def test_deepseek_v3_has_the_attention_tensors_of_the_published_checkpoint(tmp_path):
    config = full_size(tmp_path, "DeepSeek-V3")
    shapes = {
        name: one.shape for name, one in Layout(config.spec, config.family).layer_needs(0).items()
    }
    published = {
        "kv_a_layernorm.weight": (512,),
        "kv_a_proj_with_mqa.weight": (576, 7168),
        "kv_a_proj_with_mqa.weight_scale_inv": (5, 56),
        "kv_b_proj.weight": (32768, 512),
        "kv_b_proj.weight_scale_inv": (256, 4),
        "o_proj.weight": (7168, 16384),
        "o_proj.weight_scale_inv": (56, 128),
        "q_a_layernorm.weight": (1536,),
        "q_a_proj.weight": (1536, 7168),
        "q_a_proj.weight_scale_inv": (12, 56),
    }
    assert {name: shapes[f"model.layers.0.self_attn.{name}"] for name in published} == published
    assert config.spec.kv_bytes_per_token("bfloat16") == 61 * 576 * 2


def test_which_ernie_layers_have_experts(tmp_path):
    changes = {"moe_layer_start_index": 3, "moe_layer_end_index": 9, "moe_layer_interval": 2}
    assert full_size(tmp_path, "ERNIE-4.5-21B-A3B-PT", **changes).spec.sparse_layers == {3, 5, 7, 9}


def test_yarn_lengthens_the_context_and_a_window_that_is_off_does_not_matter(tmp_path):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
    config = full_size(tmp_path, "Qwen3-30B-A3B", rope_scaling=yarn, sliding_window=4096)
    assert config.spec.context_length == 131072

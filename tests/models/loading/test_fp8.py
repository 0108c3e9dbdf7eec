"""Block-scaled FP8 checkpoints of each family, against the same weights in bfloat16."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

from headway.common.errors import HeadwayError
from headway.models.families import FAMILIES
from headway.models.loading.source import ModelConfig, ModelSource
from headway.ops.cpu import CpuOps
from headway.ops.precision import Precision
from tests.support import families, tiny
from tests.support.ops import logits, lone_rank

FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128], "activation_scheme": "dynamic"}
# Matrices of several blocks, the last of them partial.
WIDE = {"hidden_size": 200, "intermediate_size": 150, "moe_intermediate_size": 70}
LATENT = {"kv_lora_rank": 140, "q_lora_rank": 130, "qk_nope_head_dim": 48, "v_head_dim": 80}


def checkpoints(folder, family, fp8=FP8):
    """The same weights both ways. Scales are powers of two, so bfloat16 holds the products."""
    changes = WIDE | (LATENT | {"qk_head_dim": None} if family == "deepseek_v3" else {})
    config = ModelConfig(families.write(folder / "fp8", family, quantization_config=fp8, **changes))
    stored = tiny.draw(config.spec, config.family, head=not config.spec.tied_head)
    plain, rng = dict(stored), np.random.default_rng(1)
    for name in [name for name in stored if f"{name}_scale_inv" in stored]:
        shape = stored[name].shape
        sign, exponent, fraction = (rng.integers(*ends, shape) for ends in ((0, 2), (4, 8), (0, 8)))
        scales = 2.0 ** rng.integers(-5, -2, plain.pop(f"{name}_scale_inv").shape)
        each = scales.repeat(128, -2).repeat(128, -1)[..., : shape[-2], : shape[-1]]
        stored[name] = (sign << 7 | exponent << 3 | fraction).astype(np.uint8)
        stored[f"{name}_scale_inv"] = scales
        plain[name] = (-1) ** sign * 2.0 ** (exponent - 7) * (1 + fraction / 8) * each
    return (
        families.write(folder / "fp8", family, stored, quantization_config=fp8, **changes),
        families.write(folder / "plain", family, plain, **changes),
    )


@pytest.mark.parametrize("family", [f.model_type for f in FAMILIES if f.quantization == "fp8"])
def test_it_gives_what_its_dequantised_weights_give(tmp_path, family):
    fp8, plain = checkpoints(tmp_path, family)
    assert_allclose(logits(fp8), logits(plain), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "left_out", "routed_only"),
    [
        ("qwen3_5_moe_text", "model.layers.0.linear_attn.out_proj", True),
        ("deepseek_v3", "model.layers.*.self_attn", True),
        ("qwen3_5_moe_text", "model.layers.0.linear_attn.in_proj_a", False),
        ("qwen3_5_moe_text", "mtp.layers.0.self_attn.o_proj", False),
    ],
)
def test_attention_can_be_left_out_with_all_else_but_the_routed_experts(
    tmp_path, family, left_out, routed_only
):
    fp8, plain = checkpoints(tmp_path, family, FP8 | {"modules_to_not_convert": [left_out]})
    scaled = [name for name in ModelSource(fp8).tensors.entries if name.endswith("_scale_inv")]
    assert scaled
    assert all(".mlp.experts." in name for name in scaled) == routed_only
    assert_allclose(logits(fp8), logits(plain), rtol=0, atol=1e-4)


def test_the_fields_that_transformers_saves(tmp_path):
    saved = FP8 | {"dequantize": False, "scale_fmt": "float", "expert_dtype": "fp8"}
    saved |= {"modules_to_not_convert": None, "modules_to_convert": None}
    assert ModelConfig(families.write(tmp_path, "llama", quantization_config=saved)).spec.fp8


def test_what_is_left_out_counts_as_sixteen_bits(tmp_path):
    name, left_out = "Qwen3-30B-A3B", {"ignored_layers": ["model.layers.0.self_attn.o_proj"]}
    plain, whole, routed = (
        ModelConfig(families.write_full_size(tmp_path, name, quantization_config=one)).spec
        for one in (None, FP8, FP8 | left_out)
    )
    experts = whole.weight_bytes(8) - whole.weight_bytes(0)
    assert routed.weight_bytes(8) == plain.weight_bytes(0) + experts


@pytest.mark.parametrize("int8", [False, True])
def test_it_stays_eight_bits_in_memory(tmp_path, int8):
    shape = {"num_hidden_layers": 1, "num_experts": 8, "vocab_size": 64, "eos_token_id": 0}
    families.write_full_size(tmp_path, "Qwen3-30B-A3B", quantization_config=FP8, **shape)
    source = ModelSource(tmp_path, "dummy")
    model, _ = lone_rank(source, CpuOps(1, precision=Precision("int8" if int8 else None)), 8)
    held = sum(
        math.prod(one.shape) * one.element_size()
        for slots in model.weights.parts.values()
        for one in [*slots.floats.values(), *(stack.tensor for stack in slots.matrices.values())]
    )
    assert held == pytest.approx(source.config.spec.weight_bytes(8), rel=0.01)
    assert held < 1.1 * source.config.spec.layer_weights(8)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({}, "q_proj.weight is BF16; supported: F8_E4M3"),
        ({"weight_block_size": [1, 32]}, r"weight_block_size is \[1, 32\]"),
        ({"activation_scheme": "static"}, 'activation_scheme is "static"'),
        ({"fmt": "e5m2"}, 'fmt is "e5m2"'),
        ({"modules_to_not_convert": "lm_head"}, "modules_to_not_convert is .* a list"),
        ({"expert_dtype": "fp4"}, 'expert_dtype is "fp4"'),
        ({"novel": 1}, "quantization_config.novel is 1"),
    ],
)
def test_another_kind_is_refused_by_name(tmp_path, change, cause):
    with pytest.raises(HeadwayError, match=cause):
        ModelSource(families.write(tmp_path, "llama", quantization_config=FP8 | change))

"""Qwen3.5, dense and MoE: a gated DeltaNet in most layers, and gated attention in the others."""

from dataclasses import replace

from headway.models.families.config import Config
from headway.models.families.family import (
    PUBLISHED,
    STACKED,
    Family,
    Multimodal,
    add_experts,
    layers_of_type,
    read_dense,
)
from headway.models.spec import ModelSpec
from headway.ops.delta import DeltaShape

# The prediction head, and the vision tower, which some trainers save inside the text part.
_UNUSED = r"(mtp|model(\.language_model)?\.visual)\..*"
_VISION_FIELDS = (
    "image_token_id",
    "language_model_only",
    "video_token_id",
    "vision_config",
    "vision_end_token_id",
    "vision_start_token_id",
)


def read_qwen3_5(config: Config) -> ModelSpec:
    config.assume(num_key_value_heads=4, head_dim=256, partial_rotary_factor=0.25)
    config.ignore("mtp_num_hidden_layers", "mtp_use_dedicated_embeddings")
    config.ignore("mamba_ssm_dtype")  # States are float32, as in transformers.
    config.expect("attn_output_gate", True)
    config.expect("output_gate_type", "swish", "silu")
    config.expect("mlp_only_layers", [])
    own = ["attention_bias", "layer_types"]
    spec = read_dense(
        config, epsilon=1e-6, theta=1e4, partial_rotary=True, multimodal=True, own=own
    )
    interval = config.count("full_attention_interval", 4)
    usual = (layer for layer in range(spec.layers) if (layer + 1) % interval)
    recurrent = layers_of_type(config, spec, "linear_attention", usual)
    if len(recurrent) == spec.layers:
        name = config.present_name("layer_types", "full_attention_interval")
        raise config.refuse(name, "at least one layer must have full attention")
    biased = config.switch("attention_bias", False)
    return replace(
        spec,
        qk_norm="head",
        qkv_bias=biased,
        out_bias=biased,
        attention_gate=True,
        zero_centred_norms=True,
        delta=_read_delta(config),
        recurrent_layers=recurrent,
    )


def read_qwen3_5_moe(config: Config) -> ModelSpec:
    config.assume(num_key_value_heads=2)
    config.expect("decoder_sparse_step", 1)
    config.expect("norm_topk_prob", True)
    expert_size = config.count("moe_intermediate_size")
    config.fill("intermediate_size", expert_size)  # No layer is dense.
    return replace(
        add_experts(config, read_qwen3_5(config), "num_experts", expert_size),
        shared_size=config.count("shared_expert_intermediate_size"),
        shared_gate=True,
    )


def _read_delta(config: Config) -> DeltaShape:
    shape = DeltaShape(
        key_heads=config.count("linear_num_key_heads", 16),
        value_heads=config.count("linear_num_value_heads", 32),
        key_size=config.count("linear_key_head_dim", 128),
        value_size=config.count("linear_value_head_dim", 128),
        taps=config.count("linear_conv_kernel_dim", 4),
    )
    if shape.value_heads % shape.key_heads:
        rule = f"it must divide the {shape.value_heads} value heads"
        raise config.refuse("linear_num_key_heads", rule)
    return shape


DENSE = Family(
    "qwen3_5_text",
    "Qwen3_5ForCausalLM",
    read_qwen3_5,
    unused=_UNUSED,
    multimodal=Multimodal("qwen3_5", "Qwen3_5ForConditionalGeneration", _VISION_FIELDS),
)
MOE = Family(
    "qwen3_5_moe_text",
    "Qwen3_5MoeForCausalLM",
    read_qwen3_5_moe,
    tuple(names._replace(shared="mlp.shared_expert") for names in (PUBLISHED, STACKED)),
    unused=_UNUSED,
    multimodal=Multimodal("qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration", _VISION_FIELDS),
)

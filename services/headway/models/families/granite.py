"""IBM Granite MoE: four multipliers, and experts that are published as stacks."""

from dataclasses import replace

from headway.models.families.config import Config
from headway.models.families.family import Family, TensorNames, add_experts, read_dense
from headway.models.spec import ModelSpec


def read_spec(config: Config) -> ModelSpec:
    dense = read_dense(config, epsilon=1e-6, theta=1e4)
    return replace(
        add_experts(config, dense, "num_local_experts", dense.dense_size),
        attention_scale=config.number("attention_multiplier", 1.0),
        embedding_scale=config.number("embedding_multiplier", 1.0),
        residual_scale=config.number("residual_multiplier", 1.0),
        logit_scale=1 / config.number("logits_scaling", 1.0),
    )


FAMILY = Family(
    "granitemoe",
    "GraniteMoeForCausalLM",
    read_spec,
    (
        TensorNames(
            "block_sparse_moe.router.layer.weight",
            ("block_sparse_moe.input_linear.weight", "block_sparse_moe.output_linear.weight"),
        ),
        TensorNames(
            "block_sparse_moe.router.weight",
            ("block_sparse_moe.experts.gate_up_proj", "block_sparse_moe.experts.down_proj"),
        ),
    ),
)

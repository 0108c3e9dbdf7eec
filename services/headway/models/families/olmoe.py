"""OLMoE: one norm over all query heads and one over all key heads."""

from dataclasses import replace

from headway.models.families.config import Config
from headway.models.families.family import Family, add_experts, read_dense
from headway.models.spec import ModelSpec


def read_spec(config: Config) -> ModelSpec:
    config.expect("clip_qkv")
    dense = read_dense(config, epsilon=1e-5, theta=1e4)
    return replace(
        add_experts(config, dense, "num_experts", dense.dense_size),
        qk_norm="whole",
        normalise=config.switch("norm_topk_prob", False),
    )


FAMILY = Family("olmoe", "OlmoeForCausalLM", read_spec)

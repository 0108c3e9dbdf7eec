"""Mixtral: experts in every layer, under names of its own."""

from headway.models.families.config import Config
from headway.models.families.family import STACKED, Family, TensorNames, add_experts, read_dense
from headway.models.spec import ModelSpec


def read_spec(config: Config) -> ModelSpec:
    config.ignore("router_jitter_noise")  # Training only.
    dense = read_dense(config, epsilon=1e-5, theta=1e6)
    return add_experts(config, dense, "num_local_experts", dense.dense_size)


_PUBLISHED = TensorNames(
    "block_sparse_moe.gate.weight",
    tuple(f"block_sparse_moe.experts.{{}}.{part}.weight" for part in ("w1", "w3", "w2")),
)
FAMILY = Family("mixtral", "MixtralForCausalLM", read_spec, (_PUBLISHED, STACKED))

"""gpt-oss: a window in every other layer, attention sinks, biases throughout, a clamped SwiGLU,
and experts in MXFP4."""

from dataclasses import replace

from headway.models.families.config import Config
from headway.models.families.family import STACKED, Family, add_experts, add_windows, read_dense
from headway.models.spec import ModelSpec
from headway.ops.interface import Clamp

_YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


def read_spec(config: Config) -> ModelSpec:
    config.assume(head_dim=64, num_key_value_heads=8, sliding_window=128)
    if config.get("rope_parameters") is None and not config.get("rope_scaling"):
        config.fill("rope_parameters", _YARN)
    own = ["attention_bias", "sliding_window", "layer_types"]
    dense = read_dense(config, epsilon=1e-5, theta=1.5e5, own=own)
    window = config.count("sliding_window")
    spec = add_experts(config, dense, "num_local_experts", dense.dense_size)
    # Two fields of OpenAI's own format, which repeat others.
    config.expect("experts_per_token", spec.top_k)
    config.ignore("initial_context_length")
    biased = config.switch("attention_bias", True)
    return replace(
        add_windows(config, spec, window, range(0, spec.layers, 2)),
        qkv_bias=biased,
        out_bias=biased,
        sinks=True,
        expert_bias=True,
        expert_clamp=Clamp(
            config.number("swiglu_limit", 7.0), config.number("swiglu_alpha", 1.702)
        ),
    )


FAMILY = Family(
    "gpt_oss",
    "GptOssForCausalLM",
    read_spec,
    (STACKED._replace(router="mlp.router.weight", interleaved=True),),
    quantization="mxfp4",
)

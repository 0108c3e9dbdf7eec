"""IBM Granite MoE: its config fields, its four multipliers and its tensor names."""

import numpy as np

from headway.models.checkpoint import Checkpoint
from headway.models.config import Config
from headway.models.spec import LayerWeights, ModelSpec

MODEL_TYPE = "granitemoe"
ARCHITECTURE = "GraniteMoeForCausalLM"


def read_spec(config: Config) -> ModelSpec:
    config.expect("hidden_act", "silu")
    config.expect("attention_bias", False)
    config.expect("sliding_window")
    hidden_size, heads = config.count("hidden_size"), config.count("num_attention_heads")
    return ModelSpec(
        vocab_size=config.count("vocab_size"),
        context_length=config.count("max_position_embeddings"),
        layers=config.count("num_hidden_layers"),
        hidden_size=hidden_size,
        heads=heads,
        kv_heads=config.count("num_key_value_heads", heads),
        head_size=config.count("head_dim", hidden_size // heads),
        experts=config.count("num_local_experts"),
        top_k=config.count("num_experts_per_tok"),
        expert_size=config.count("intermediate_size"),
        norm_epsilon=config.number("rms_norm_eps", 1e-6),
        rope_theta=config.rope_theta(10_000.0),
        tied_head=config.switch("tie_word_embeddings", False),
        attention_scale=config.number("attention_multiplier", 1.0),
        embedding_scale=config.number("embedding_multiplier", 1.0),
        residual_scale=config.number("residual_multiplier", 1.0),
        logit_scale=1 / config.number("logits_scaling", 1.0),
    )


def layer_shapes(spec: ModelSpec, layer: int) -> dict[str, tuple[int, ...]]:
    hidden = spec.hidden_size
    queries, keys = spec.heads * spec.head_size, spec.kv_heads * spec.head_size
    shapes = {
        "input_layernorm": (hidden,),
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "post_attention_layernorm": (hidden,),
        "block_sparse_moe.router.layer": (spec.experts, hidden),
        "block_sparse_moe.input_linear": (spec.experts, 2 * spec.expert_size, hidden),
        "block_sparse_moe.output_linear": (spec.experts, hidden, spec.expert_size),
    }
    return {_name(layer, part): shape for part, shape in shapes.items()}


def read_layer(checkpoint: Checkpoint, layer: int, experts: range) -> LayerWeights:
    matrix, vector = checkpoint.matrix, checkpoint.vector
    return LayerWeights(
        attention_norm=vector(_name(layer, "input_layernorm")),
        qkv=np.concatenate([matrix(_name(layer, f"self_attn.{part}_proj")) for part in "qkv"]),
        attention_out=matrix(_name(layer, "self_attn.o_proj")),
        expert_norm=vector(_name(layer, "post_attention_layernorm")),
        router=matrix(_name(layer, "block_sparse_moe.router.layer")),
        gate_up=matrix(_name(layer, "block_sparse_moe.input_linear"), experts),
        down=matrix(_name(layer, "block_sparse_moe.output_linear"), experts),
    )


def _name(layer: int, part: str) -> str:
    return f"model.layers.{layer}.{part}.weight"

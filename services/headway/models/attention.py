"""The attention half of a layer."""

from typing import Any

import paddle
from paddle import Tensor

from headway.models.activations import Activations
from headway.models.loading.attention_weights import AttentionWeights, LatentWeights
from headway.models.spec import ModelSpec
from headway.ops.interface import Ops

LATENT_NORM_EPSILON = 1e-6  # Whatever rms_norm_eps says.


class Attention:
    """Its cache has keys and values."""

    def __init__(self, spec: ModelSpec, ops: Ops, weights: AttentionWeights) -> None:
        self.spec = spec
        self.ops = ops
        self.qkv = ops.pack(weights.qkv, bias=weights.qkv_bias).sensitive()
        self.qk_norm = None if weights.qk_norm is None else paddle.to_tensor(weights.qk_norm)
        self.sinks = None if weights.sinks is None else paddle.to_tensor(weights.sinks)
        self.out = ops.pack(weights.out, bias=weights.out_bias)
        self.gate = None if weights.gate is None else ops.pack(weights.gate, bias=weights.gate_bias)

    def forward(self, act: Activations, rotation: Tensor, layout: Any, cache: Tensor) -> None:
        spec, ops = self.spec, self.ops
        qkv, attended = act.get("qkv", self.qkv.rows), act.get("attended", self.out.depth)
        ops.linear(act.normed, self.qkv, qkv)
        if self.qk_norm is not None:
            widths = spec.query_width, spec.key_width
            ops.norm_qk(qkv, self.qk_norm, *widths, spec.qk_group, spec.norm_epsilon)
        ops.attention(
            qkv, rotation, layout, cache, spec.attention_scale, attended, sinks=self.sinks
        )
        if self.gate is not None:
            scores = act.get("attention gate", self.gate.rows)
            ops.linear(act.normed, self.gate, scores)
            ops.gate(attended, scores)
        ops.linear(attended, self.out, act.hidden, spec.residual_scale, accumulate=True)


class LatentAttention:
    """Its cache has only latents. Queries are brought to those, in prefill and decode alike."""

    def __init__(self, spec: ModelSpec, ops: Ops, weights: LatentWeights) -> None:
        self.spec = spec
        self.ops = ops
        self.query_down = (
            None if weights.query_down is None else ops.pack(weights.query_down).sensitive()
        )
        self.query_norm = (
            None if weights.query_norm is None else paddle.to_tensor(weights.query_norm)
        )
        self.queries = ops.pack(weights.queries).sensitive()
        self.latents = ops.pack(weights.latents).sensitive()
        self.latent_norm = paddle.to_tensor(weights.latent_norm)
        self.key_up = ops.pack(weights.key_up)
        self.value_up = ops.pack(weights.value_up)
        self.out = ops.pack(weights.out)

    def forward(self, act: Activations, rotation: Tensor, layout: Any, cache: Tensor) -> None:
        spec, ops = self.spec, self.ops
        queries, latents = (
            act.get("queries", self.queries.rows),
            act.get("latents", self.latents.rows),
        )
        attended = act.get("attended", self.out.depth)
        ops.linear(self._query_input(act), self.queries, queries)
        ops.linear(act.normed, self.latents, latents)
        ops.norm_qk(latents, self.latent_norm, self.value_up.depth, 0, 0, LATENT_NORM_EPSILON)
        up = self.key_up, self.value_up
        ops.latent_attention(
            queries, latents, rotation, layout, cache, *up, spec.attention_scale, attended
        )
        ops.linear(attended, self.out, act.hidden, spec.residual_scale, accumulate=True)

    def _query_input(self, act: Activations) -> Tensor:
        if self.query_down is None or self.query_norm is None:
            return act.normed
        rank = self.query_down.rows
        small, normed = act.get("query latent", rank), act.get("normed query latent", rank)
        self.ops.linear(act.normed, self.query_down, small)
        self.ops.rms_norm(small, self.query_norm, LATENT_NORM_EPSILON, normed)
        return normed

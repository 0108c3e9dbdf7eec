"""A gated DeltaNet, which some layers have in place of attention."""

from typing import Any

import paddle
from paddle import Tensor

from headway.models.activations import Activations
from headway.models.loading.delta_weights import GatedDeltaWeights
from headway.models.spec import ModelSpec
from headway.ops.delta import DeltaShape, DeltaWeights
from headway.ops.interface import Ops


class GatedDelta:
    """Its cache has one recurrent state in each slot."""

    def __init__(
        self, spec: ModelSpec, shape: DeltaShape, ops: Ops, weights: GatedDeltaWeights
    ) -> None:
        self.spec = spec
        self.shape = shape
        self.ops = ops
        self.qkvz = ops.pack(weights.qkvz).sensitive()
        self.ba = ops.pack(weights.ba, precise=True)  # An error in a decay adds up over tokens.
        self.convolution = paddle.to_tensor(weights.convolution)
        self.a_log = paddle.to_tensor(weights.a_log)
        self.dt_bias = paddle.to_tensor(weights.dt_bias)
        self.norm = paddle.to_tensor(weights.norm)
        self.out = ops.pack(weights.out)

    def forward(self, act: Activations, layout: Any, states: Tensor) -> None:
        spec, ops = self.spec, self.ops
        qkvz, ba = act.get("qkvz", self.qkvz.rows), act.get("ba", self.ba.rows)
        recalled = act.get("recalled", self.out.depth)
        ops.linear(act.normed, self.qkvz, qkvz)
        ops.linear(act.normed, self.ba, ba)
        weights = DeltaWeights(self.convolution, self.a_log, self.dt_bias, self.norm)
        ops.gated_delta(qkvz, ba, self.shape, weights, layout, states, spec.norm_epsilon, recalled)
        ops.linear(recalled, self.out, act.hidden, spec.residual_scale, accumulate=True)

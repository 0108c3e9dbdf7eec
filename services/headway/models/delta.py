"""A gated DeltaNet, which some layers have in place of attention."""

from typing import Any

from paddle import Tensor

from headway.models.activations import Activations
from headway.models.spec import ModelSpec
from headway.ops.delta import DeltaShape, DeltaWeights
from headway.ops.interface import Ops
from headway.weights.table import Slots


class GatedDelta:
    """Its cache has one recurrent state in each slot."""

    def __init__(self, spec: ModelSpec, shape: DeltaShape, ops: Ops, slots: Slots) -> None:
        self.spec = spec
        self.shape = shape
        self.ops = ops
        self.qkvz = slots.matrices["qkvz"]
        self.ba = slots.matrices["ba"]
        floats = slots.floats
        self.weights = DeltaWeights(
            floats["convolution"], floats["a_log"], floats["dt_bias"], floats["gated_norm"]
        )
        self.out = slots.matrices["out"]
        self.wide = self.qkvz, self.out

    def forward(self, act: Activations, layout: Any, states: Tensor) -> None:
        spec, ops, weights = self.spec, self.ops, self.weights
        qkvz, ba = act.get("qkvz", self.qkvz.rows), act.get("ba", self.ba.rows)
        recalled = act.get("recalled", self.out.depth)
        act.products.linear(act.normed, self.qkvz, qkvz)
        ops.linear(act.normed, self.ba, ba)
        ops.gated_delta(qkvz, ba, self.shape, weights, layout, states, spec.norm_epsilon, recalled)
        act.products.linear(recalled, self.out, act.hidden, spec.residual_scale, accumulate=True)

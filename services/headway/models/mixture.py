"""The MLP half of a layer: a mixture of experts, or one dense MLP."""

from headway.models.activations import Activations
from headway.models.exchange import Exchange, Products, Tokens
from headway.models.experts import ExpertMap
from headway.models.spec import ModelSpec
from headway.ops.interface import Ops
from headway.weights.table import Slots


class Mlp:
    """A dense layer's MLP, or a layer's shared experts. Every rank holds all of it."""

    def __init__(self, spec: ModelSpec, ops: Ops, slots: Slots) -> None:
        self.spec = spec
        self.ops = ops
        self.gate_up = slots.matrices["gate_up"]
        self.down = slots.matrices["down"]
        self.gate = slots.matrices.get("mlp_gate")  # Its product's sigmoid scales a token's output.
        self.size = self.down.depth
        self.wide = self.gate_up, self.down

    def forward(self, act: Activations, products: Products | Ops) -> None:
        inner = act.get(f"inner {self.size}", self.size)
        products.swiglu(act.normed, self.gate_up, inner)
        if self.gate is not None:
            scores = act.get("gate", 1)
            self.ops.linear(act.normed, self.gate, scores)
            self.ops.gate(inner, scores)
        products.linear(inner, self.down, act.hidden, self.spec.residual_scale, accumulate=True)


class Mixture:
    """A layer's gate, which checkpoints call a router, and this rank's share of its experts."""

    def __init__(
        self, spec: ModelSpec, ops: Ops, slots: Slots, experts: Slots, expert_map: ExpertMap
    ) -> None:
        self.spec = spec
        self.ops = ops
        self.router = slots.matrices["router"]
        self.router_rest = slots.matrices.get("router_rest")
        self.bias = slots.floats.get("choice_bias")
        self.gate_up = experts.matrices["gate_up"]
        self.down = experts.matrices["down"]
        self.expert_map = expert_map
        self.shared = Mlp(spec, ops, slots) if spec.shared_size else None

    def forward(self, act: Activations, layer: int, exchange: Exchange) -> None:
        spec, ops = self.spec, self.ops
        own = act.routed
        ops.linear(own.x, self.router, act.scores)
        if self.router_rest is not None:
            ops.linear(own.x, self.router_rest, act.scores, accumulate=True)
        routing = spec.routing
        ops.route(
            act.scores,
            own.ids,
            act.shares,
            normalise=spec.normalise,
            bias=self.bias,
            sigmoid=routing.sigmoid,
            groups=routing.groups,
            top_groups=routing.top_groups,
            scale=routing.scale,
        )
        self.expert_map.locate(layer, own.ids)
        exchange.send(self.gate_up, own)
        self.run_experts(exchange, own)
        if self.shared is not None:  # While the peers' results are on their way.
            self.shared.forward(act, ops)
        ops.combine(exchange.collect(own), act.shares, spec.residual_scale, act.hidden)

    def run_experts(self, exchange: Exchange, own: Tokens | None) -> None:
        """Runs this rank's experts on the tokens of the whole group."""
        gate_up, down, first = self.gate_up, self.down, self.expert_map.first_place
        clamp = self.spec.expert_clamp
        for turn in exchange.turns:
            tokens = exchange.gather(gate_up, turn, own)
            if tokens is not None:
                self.ops.experts(
                    tokens.x, tokens.ids, gate_up, down, first, tokens.out, clamp=clamp
                )
            exchange.give_back(turn)

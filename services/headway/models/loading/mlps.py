"""The weights of MLPs, experts included, and of what chooses among experts."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from headway.models.families.family import TensorNames
from headway.models.loading import stored
from headway.models.spec import ModelSpec
from headway.ops import bfloat16
from headway.ops.bfloat16 import Bits
from headway.ops.draws import Floats
from headway.ops.weights import Stack
from headway.weights.codecs import plain
from headway.weights.recipes import (
    Matrix,
    Recipe,
    Recipes,
    Role,
    combine,
    floats,
    join_rows,
    rearrange,
)


def mlp(spec: ModelSpec, block: str, size: int) -> Recipes:
    parts = [f"{block}.{part}_proj.weight" for part in ("gate", "up", "down")]
    gate_up, down = _from_three_matrices(spec, parts, size)
    return {"gate_up": Matrix(gate_up, gated=True), "down": Matrix(down)}


def mixture(spec: ModelSpec, names: TensorNames, layer: int) -> Recipes:
    """All but its routed experts."""
    prefix = names.of_layer(layer)
    router = floats(prefix + names.router, (spec.experts, spec.hidden_size))
    router_bias = stored.bias(prefix + names.router.removesuffix("weight") + "bias", spec.experts)
    rounded = combine(lambda values: bfloat16.narrow(values)[None], router)
    recipes: Recipes = {
        "router": Matrix(rounded, "precise", router_bias if spec.expert_bias else None),
        "router_rest": Matrix(combine(_lost_in_rounding, router), "precise"),
    }
    if names.bias:  # Added to the probabilities, only to choose experts.
        shape = (1, spec.experts) if names.bias_is_row else (spec.experts,)
        recipes["choice_bias"] = combine(np.ravel, floats(prefix + names.bias, shape))
    if spec.shared_size:
        recipes |= mlp(spec, prefix + names.shared, spec.shared_size)
    if spec.shared_gate:
        gate = plain.stack(f"{prefix}mlp.shared_expert_gate.weight", (1, spec.hidden_size))
        recipes["mlp_gate"] = Matrix(gate, "precise")
    return recipes


def routed_expert(spec: ModelSpec, names: TensorNames, layer: int, expert: int) -> Recipes:
    parts = [names.of_layer(layer, part) for part in names.of_expert(expert)]
    hidden, size = spec.hidden_size, spec.expert_size
    gate_up_bias = down_bias = None

    def from_stack(name: str, rows: int, depth: int) -> Recipe[Stack]:
        if names.interleaved and not spec.expert_format:
            transposed = plain.stack(name, (spec.experts, depth, rows), expert)
            return combine(lambda values: values.swapaxes(1, 2), transposed)
        return stored.stack(spec, name, (spec.experts, rows, depth), expert, routed=True)

    if names.stacked:
        gate_up, down = from_stack(parts[0], 2 * size, hidden), from_stack(parts[1], hidden, size)
    else:
        gate_up, down = _from_three_matrices(spec, parts, size, routed=True)
    if spec.expert_bias:
        gate_up_bias = floats(f"{parts[0]}_bias", (spec.experts, 2 * size), expert)
        down_bias = floats(f"{parts[1]}_bias", (spec.experts, hidden), expert)
    if names.interleaved:
        gate_up = rearrange(_evens_first, gate_up)
        gate_up_bias = gate_up_bias and rearrange(_evens_first, gate_up_bias)
    role: Role = "sensitive expert" if layer in spec.sensitive_layers else "expert"
    return {
        "gate_up": Matrix(gate_up, role, gate_up_bias, gated=True),
        "down": Matrix(down, role, down_bias),
    }


def _from_three_matrices(
    spec: ModelSpec, parts: list[str], size: int, *, routed: bool = False
) -> tuple[Recipe[Stack], Recipe[Stack]]:
    hidden = spec.hidden_size
    gate, up = (stored.stack(spec, part, (size, hidden), routed=routed) for part in parts[:2])
    return join_rows(gate, up), stored.stack(spec, parts[2], (hidden, size), routed=routed)


def _evens_first(rows: NDArray[Any]) -> NDArray[Any]:
    return np.concatenate([rows[:, 0::2], rows[:, 1::2]], axis=1)


def _lost_in_rounding(router: Floats) -> Bits | None:
    """Rounding a float32 router would change which experts are chosen, so the rest is kept too."""
    rest = bfloat16.narrow(router - bfloat16.widen(bfloat16.narrow(router)))
    return rest[None] if rest.any() else None

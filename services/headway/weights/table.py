"""Every weight that a rank holds, in named slots."""

from collections import defaultdict
from dataclasses import dataclass, field, replace

import paddle
from paddle import Tensor

from headway.ops.interface import Ops
from headway.ops.weights import Packed, Stack, WeightFormat, format_of
from headway.weights.recipes import Matrix, Recipes
from headway.weights.tensors import Tensors


@dataclass
class Slots:
    """Those of one part of a model, such as a layer, by name."""

    matrices: dict[str, Packed] = field(default_factory=dict)
    floats: dict[str, Tensor] = field(default_factory=dict)


class WeightTable:
    """A slot is made when it is first filled, and never moves. So a layer looks its slots up once,
    and sees whatever they are filled with later."""

    def __init__(self, tensors: Tensors) -> None:
        self.tensors = tensors
        self.parts = defaultdict[str, Slots](Slots)

    def fill(self, ops: Ops, part: str, recipes: Recipes, index: int = 0, room: int = 1) -> Slots:
        """Reads weights into the slots of a part, one at a time. Raises HeadwayError if it cannot.

        A slot of experts has `room` for several. A step may use the others while `index` is filled.
        """
        slots = self.parts[part]
        for name, recipe in recipes.items():
            if not isinstance(recipe, Matrix):
                values = recipe.read(self.tensors)
                if name not in slots.floats:
                    slots.floats[name] = paddle.empty(values.shape, "float32")
                ops.copies.write(slots.floats[name], values)
            elif (stack := recipe.stack.read(self.tensors)) is not None:
                bias = recipe.bias.read(self.tensors) if recipe.bias else None
                if name not in slots.matrices:
                    slots.matrices[name] = _new_slot(ops, recipe, stack, room)
                ops.pack_into(slots.matrices[name], index, stack, bias=bias)
                del stack  # Or two would be in memory while the next is read.
        return slots

    @property
    def formats(self) -> set[str]:
        matrices = (one for slots in self.parts.values() for one in slots.matrices.values())
        return {"float32", *(one.format for one in matrices)}


def _new_slot(ops: Ops, recipe: Matrix, stack: Stack, room: int) -> Packed:
    by_role: dict[str, WeightFormat] = {
        "precise": "bfloat16",
        "expert": ops.precision.expert_format,
        "sensitive expert": ops.precision.sensitive_expert_format,
    }
    format = format_of(stack, by_role.get(recipe.role, ops.precision.weight_format))
    count, rows, depth = stack.shape
    slot = ops.new_stack(
        room * count, rows, depth, gated=recipe.gated, format=format, biased=bool(recipe.bias)
    )
    if recipe.role == "precise":
        return replace(slot, rounds_inputs=False)
    return slot.sensitive() if recipe.role == "sensitive" else slot

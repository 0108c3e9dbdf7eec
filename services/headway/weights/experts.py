"""The part of the table that changes while a rank serves."""

from collections.abc import Callable

from headway.ops.interface import Ops
from headway.weights.recipes import Recipes
from headway.weights.table import WeightTable


class ExpertSlots:
    """Room for some experts of one layer. On a CPU, a slot takes memory only once it is filled."""

    def __init__(
        self, table: WeightTable, part: str, recipes_of: Callable[[int], Recipes], room: int
    ) -> None:
        self._table = table
        self._part = part
        self._recipes_of = recipes_of
        self._room = room
        self.matrices = table.parts[part].matrices

    def load(self, ops: Ops, slot: int, expert: int) -> None:
        self._table.fill(ops, self._part, self._recipes_of(expert), slot, self._room)

    def release(self, ops: Ops, slot: int) -> None:
        for stack in self.matrices.values():
            ops.release(stack, slot)

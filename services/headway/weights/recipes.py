"""A recipe says which of a source's tensors a weight is made from, and how.

So one description serves to check a checkpoint, before anything is read, and later to read it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, Literal, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from headway.ops.bfloat16 import Bits
from headway.ops.draws import Floats
from headway.ops.weights import Stack
from headway.weights.tensors import Shape, Stored, Tensors

T_co = TypeVar("T_co", covariant=True)
# What `--quantize` does with a matrix depends on this. It rounds neither a precise one nor its
# inputs. For the sensitive ones, see `Packed.sensitive` and `Precision`.
Role = Literal["usual", "precise", "sensitive", "expert", "sensitive expert"]


@dataclass(frozen=True)
class Recipe(Generic[T_co]):
    needs: dict[str, Stored]  # By their names in the source.
    read: Callable[[Tensors], T_co]


class Matrix(NamedTuple):
    """The recipe of what a product multiplies by."""

    stack: Recipe[Stack | None]  # None: the values show that the model can do without it.
    role: Role = "usual"
    bias: Recipe[Floats] | None = None  # [count, rows]
    gated: bool = False  # Whether it has an MLP's gate rows, and then as many up rows.

    @property
    def needs(self) -> dict[str, Stored]:
        return self.stack.needs | (self.bias.needs if self.bias else {})


Recipes = dict[str, Matrix | Recipe[Floats]]  # By the names of the slots that they fill.


def bits(name: str, shape: Shape, index: int | None = None) -> Recipe[Bits]:
    """A tensor, or the part at this index of its first axis, as bfloat16."""
    needs = {name: Stored(shape, rounded=True)}
    return Recipe(needs, lambda tensors: tensors.matrix(name, _rows(index)))


def floats(name: str, shape: Shape, index: int | None = None) -> Recipe[Floats]:
    return Recipe({name: Stored(shape)}, lambda tensors: tensors.floats(name, _rows(index)))


def octets(name: str, shape: Shape, dtype: str, index: int | None) -> Recipe[NDArray[np.uint8]]:
    needs = {name: Stored(shape, (dtype,))}
    return Recipe(needs, lambda tensors: tensors.octets(name, _rows(index)))


def combine(make: Callable[..., T_co], *parts: Recipe[Any]) -> Recipe[T_co]:
    """What `make` makes of the parts' values."""
    needs = {name: stored for part in parts for name, stored in part.needs.items()}
    return Recipe(needs, lambda tensors: make(*(part.read(tensors) for part in parts)))


def rearrange(change: Callable[..., NDArray[Any]], *parts: Recipe[T_co]) -> Recipe[T_co]:
    """Changes the first two axes of biases, or of stacks of one format and of their scales."""

    def apply(*stacks: Any) -> Any:
        if isinstance(stacks[0], np.ndarray):
            return change(*stacks)
        return type(stacks[0])(*map(change, *stacks))

    return combine(apply, *parts)


def join_rows(*parts: Recipe[T_co]) -> Recipe[T_co]:
    return rearrange(lambda *arrays: np.concatenate(arrays, axis=1), *parts)


def _rows(index: int | None) -> range | None:
    return None if index is None else range(index, index + 1)

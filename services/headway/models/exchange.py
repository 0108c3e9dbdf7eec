"""What the decoder asks of expert parallelism, whatever carries the tokens."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from paddle import Tensor


class Tokens(NamedTuple):
    x: Tensor  # [rows, hidden]
    ids: Tensor  # [rows, top_k]
    out: Tensor  # [rows, top_k, hidden]


# Takes the fields of `Tokens`, and fills the slots of `out` that name one of this rank's experts.
OwnExperts = Callable[[Tensor, Tensor, Tensor], None]


class Exchange(Protocol):
    """One step's traffic. In every layer that has experts, a rank with tokens calls `dispatch`,
    `serve` and `collect`, in that order; a rank with an empty batch calls only `serve`."""

    def dispatch(self, layer: int, x: Tensor, ids: Tensor) -> Any:
        """Starts sending tokens to their experts' owners. Returns a handle for `collect`."""

    def serve(self, layer: int, experts: OwnExperts, own: Tokens | None) -> None:
        """Runs this rank's experts on its `own` tokens and the others', and sends theirs back."""

    def collect(self, handle: Any, out: Tensor) -> None:
        """Fills the slots of `out` [rows, top_k, hidden] that name other ranks' experts."""

"""What the decoder asks of expert parallelism, whatever carries the tokens."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple, Protocol

from paddle import Tensor

OWN_TURN, PEERS_TURN = 0, 1  # Of an exchange that takes a rank's own tokens before its peers'.


class Tokens(NamedTuple):
    x: Tensor  # [rows, hidden]
    ids: Tensor  # [rows, top_k]: each choice's place (see experts.py), or -1 for none.
    out: Tensor  # [rows, top_k, hidden]: a slot for each choice of expert.


class Exchange(Protocol):
    """One step's traffic. After `enter`, in every layer that has experts, a rank does this:

        send(own)
        for turn in turns:
            tokens = gather(turn)
            run this rank's experts on those tokens, if there are any
            give_back(turn)
        collect(own)

    A rank with no rows in the layer has no `own`, and leaves out `send` and `collect`.
    """

    @property
    def turns(self) -> Iterable[int]:
        """They are the same until the next `enter`."""

    def enter(self, token_counts: Mapping[int, int]) -> None:
        """Every rank calls it before the same layers: in those, each has at most so many rows."""

    def send(self, layer: int, own: Tokens) -> None:
        """Starts sending this rank's tokens to the ranks that hold their experts."""

    def gather(self, layer: int, turn: int, own: Tokens | None) -> Tokens | None:
        """Waits for the tokens of this turn, which may be the rank's own, its peers' or both."""

    def give_back(self, layer: int, turn: int, own: Tokens | None) -> None:
        """Sends the results of the tokens that `gather` gave to where those came from."""

    def collect(self, layer: int, own: Tokens) -> Tensor:
        """Waits until every slot of the rank's tokens is filled, and gives those slots."""

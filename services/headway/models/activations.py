"""The tensors that a forward pass works in."""

from paddle import Tensor

from headway.models.exchange import Products, Tokens
from headway.models.spec import ModelSpec
from headway.ops.workspace import Workspace


class Activations:
    """The tensors of some layers that have the same rows. Each layer uses them in turn."""

    def __init__(
        self, spec: ModelSpec, hidden: Tensor, space: Workspace, products: Products
    ) -> None:
        self.hidden = hidden
        self.products = products
        self._space = space
        self._rows = hidden.shape[0]
        self._tensors: dict[str, Tensor] = {}
        self.normed = self.get("normed", spec.hidden_size)
        if spec.sparse_layers:
            self.scores = self.get("scores", spec.experts)
            self.shares = self.get("shares", spec.top_k)
            ids = self.get("expert_ids", spec.top_k, dtype="int32")
            self.routed = Tokens(self.normed, ids, self.get("out", spec.top_k, spec.hidden_size))

    def get(self, name: str, *shape: int, dtype: str = "float32") -> Tensor:
        """[rows, *shape], with undefined content. A name has one shape."""
        if name not in self._tensors:
            self._tensors[name] = self._space.get(name, self._rows, *shape, dtype=dtype)
        return self._tensors[name]

"""What the decoder needs to know of a model, whatever its family."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from headway.common.errors import HeadwayError
from headway.models.checkpoint import Checkpoint
from headway.models.config import Config
from headway.ops.bfloat16 import Bits
from headway.ops.draws import Floats

# These names are the same in every family.
EMBEDDING = "model.embed_tokens.weight"
FINAL_NORM = "model.norm.weight"
HEAD = "lm_head.weight"


@dataclass(frozen=True)
class ModelSpec:
    vocab_size: int
    context_length: int
    layers: int
    hidden_size: int
    heads: int
    kv_heads: int
    head_size: int
    experts: int
    top_k: int  # Experts for each token.
    expert_size: int  # The width inside an expert.
    norm_epsilon: float
    rope_theta: float
    tied_head: bool
    attention_scale: float
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise HeadwayError(
                f"config.json: {self.heads} attention heads cannot share {self.kv_heads} KV heads"
            )
        if self.head_size % 2 or not self.head_size:
            raise HeadwayError(f"config.json: the head size is {self.head_size}; it must be even")
        if self.top_k > self.experts:
            raise HeadwayError(
                f"config.json: {self.top_k} experts for each token, but only {self.experts} exist"
            )

    def expert_shares(self, ranks: int) -> list[range]:
        """The experts of each rank. Shares differ by at most one."""
        if ranks > self.experts:
            raise HeadwayError(
                f"{ranks} ranks are too many: the model has {self.experts} experts, "
                "and each rank needs at least one"
            )
        edges = [rank * self.experts // ranks for rank in range(ranks + 1)]
        return [range(edges[rank], edges[rank + 1]) for rank in range(ranks)]

    def weight_bytes(self, experts: int) -> int:
        """The memory of a rank that holds this many experts of each layer."""
        attention = 2 * (self.heads + self.kv_heads) * self.head_size
        layer = attention + self.experts + 3 * experts * self.expert_size
        tables = self.vocab_size * (1 if self.tied_head else 2)
        return 2 * self.hidden_size * (self.layers * layer + tables)

    def kv_bytes_per_token(self, dtype: str) -> int:
        return self.layers * 2 * self.kv_heads * self.head_size * (4 if dtype == "float32" else 2)


class LayerWeights(NamedTuple):
    """One layer as a rank holds it. Matrices are [out, in]."""

    attention_norm: Floats
    qkv: Bits  # Queries, keys, values.
    attention_out: Bits
    expert_norm: Floats
    router: Bits
    gate_up: Bits  # [own experts, 2 * expert_size, hidden_size], gate rows first.
    down: Bits  # [own experts, hidden_size, expert_size]


class Family(Protocol):
    """A module that knows one architecture's config fields and tensor names."""

    def read_spec(self, config: Config) -> ModelSpec: ...

    def layer_shapes(self, spec: ModelSpec, layer: int) -> dict[str, tuple[int, ...]]: ...

    def read_layer(self, checkpoint: Checkpoint, layer: int, experts: range) -> LayerWeights: ...

from dataclasses import dataclass
from typing import Literal

from headway.common.errors import HeadwayError
from headway.common.options import Role, option
from headway.common.steps.cost import StepCost
from headway.common.steps.deals import Sizes, Terms
from headway.v1.batch_pb2 import Capacity

DEFAULT_RANKS = 8
MAX_RANKS = 256  # In all groups together.


@dataclass(frozen=True)
class Simulating(StepCost):
    """The simulated mesh, what its work costs, and what to find out."""

    ranks: int | None = option(
        None, f"Ranks in each group. Default: {DEFAULT_RANKS}.", min=1, max=MAX_RANKS
    )
    groups: int = option(1, "Independent groups behind the router.", min=1, max=64)
    prefill_ranks: int | None = option(
        None, "In place of each group, a prefill group of this size.", min=1, max=MAX_RANKS
    )
    decode_ranks: int | None = option(
        None, "And a decode group of this size.", min=1, max=MAX_RANKS
    )
    routing: Literal["balanced", "round-robin"] = option("balanced", "The router's policy.")
    kv_blocks: int = option(8192, "KV blocks for each rank.", min=1, max=65_536)
    block_size: int = option(16, "Tokens in a KV block.", min=1, max=1024)
    layers: int = option(48, "The model's layers, by which slices are cut.", min=1, max=1024)

    transfer_us: float = option(
        5.0, "Cost: of each token's keys and values, from another rank.", min=0, max=1e7
    )
    disk_blocks: int = option(
        0, "KV blocks in a store on disk that all ranks share. 0: none.", min=0, max=1 << 24
    )
    disk_us: float = option(
        20.0, "Cost: of each token's keys and values, from the disk.", min=0, max=1e7
    )
    message_ms: float = option(0.2, "Cost: of a message between two services.", min=0, max=1e4)
    link_gbits: float | None = option(
        None,
        "Idle ranks take rows of a prompt, if that pays over links of this speed. "
        "Default: they take none.",
        min=0.001,
        max=1e6,
    )
    link_us: float = option(
        50.0, "With --link-gbits: the cost of a round of messages.", min=0, max=1e7
    )
    kv_bytes: int = option(
        2048, "With --link-gbits: a token's keys and values in one layer.", min=1, max=1 << 24
    )
    row_bytes: int = option(
        8192, "With --link-gbits: a token's hidden state, in float32.", min=1, max=1 << 24
    )

    experts: int = option(256, "With a skew or a loss: the experts of a layer.", min=1, max=4096)
    expert_skew: float = option(
        0.0, "Expert n is chosen in proportion to 1 / n to this power.", min=0, max=4
    )
    expert_load_ms: float = option(
        100.0, "Cost: of loading one expert, in all its layers.", min=0, max=1e6
    )
    redundant_experts: int = option(0, "Spare copies of experts in a group.", min=0, max=1 << 16)
    rebalance_seconds: float = option(
        60.0, "How often a group looks at its experts' load. 0: never.", min=0, max=86_400
    )
    lose_at: float | None = option(
        None, "The last rank dies, this many seconds into the run.", min=0, max=1e6
    )
    return_at: float | None = option(None, "That rank is back at this time.", min=0, max=1e6)

    load: float | None = option(
        None,
        "In place of --rate: prompt tokens offered, as a share of what full steps can compute.",
        min=0.001,
        max=10,
    )
    compare: bool = option(False, "Show what each of late batches, routing and slices buys.")
    split: bool = option(False, "Try ways to divide --ranks into prefill and decode ranks.")
    fit: str | None = option(
        None,
        "Find the costs that reproduce this `headway bench --json` of a mesh of the given shape.",
        metavar="FILE",
    )
    replay: str | None = option(
        None,
        "Take the traffic from this `headway bench --json`, and compare with what it measured.",
        metavar="FILE",
    )

    def __post_init__(self) -> None:
        parts = (self.prefill_ranks, self.decode_ranks)
        if any(parts) and (self.ranks or not all(parts)):
            raise HeadwayError(
                "--prefill-ranks and --decode-ranks go together, in place of --ranks"
            )
        if (total := sum(size for _, size in self.shape)) > MAX_RANKS:
            raise HeadwayError(f"the mesh has {total} ranks; at most {MAX_RANKS} can be simulated")
        if self.lose_at is not None and (any(parts) or self.ranks == 1):
            raise HeadwayError("--lose-at needs groups of at least 2 ranks, with no roles")
        if self.return_at is not None and (self.lose_at is None or self.return_at <= self.lose_at):
            raise HeadwayError("--return-at must be later than a --lose-at")
        largest = max(size for _, size in self.shape)
        if (self.expert_skew or self.lose_at is not None) and self.experts < largest:
            raise HeadwayError(f"--experts must be at least the {largest} ranks of a group")

    @property
    def capacity(self) -> Capacity:
        """Of each rank."""
        return Capacity(
            kv_blocks=self.kv_blocks, layers=self.layers, expert_share=self.expert_share
        )

    @property
    def sharing(self) -> tuple[Terms, Sizes] | None:
        """What a group's ranks would agree on, if they share rows."""
        if self.link_gbits is None:
            return None
        sizes = Sizes(self.block_size, self.row_bytes, [(self.kv_bytes, 0)] * self.layers)
        return Terms(self.link_us / 1e6, 8e-9 / self.link_gbits), sizes

    @property
    def shape(self) -> list[tuple[Role, int]]:
        """Each group's role and size. The first takes prompts."""
        groups: list[tuple[Role, int]] = [("mixed", self.ranks or DEFAULT_RANKS)]
        if self.prefill_ranks and self.decode_ranks:
            groups = [("prefill", self.prefill_ranks), ("decode", self.decode_ranks)]
        return groups * self.groups

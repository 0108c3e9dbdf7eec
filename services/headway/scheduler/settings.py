from dataclasses import dataclass
from typing import Literal

from headway.common.network.addresses import LOOPBACK
from headway.common.options import Role, option
from headway.common.steps.limits import MAX_STEP_TOKENS


@dataclass(frozen=True)
class SchedulerPlace:
    """Where a scheduler listens, and where its worker is. It knows of no other rank."""

    rank: int = option(0, "This rank's label in logs and metrics.", min=0, max=65535)
    group: str = option("0", "Its group's label in logs and metrics.")
    role: Role | None = option(
        None, "What routers send its group. Default: as its worker says, or else mixed."
    )
    worker: str = option("127.0.0.1:50200", "This rank's worker.", metavar="HOST:PORT")
    host: str = option(LOOPBACK, "The address to listen on.")
    grpc_port: int = option(50100, "The port to listen on.", min=1, max=65535)
    http_port: int = option(
        0, "The port for probes and metrics; 0 picks a free one.", min=0, max=65535
    )


@dataclass(frozen=True)
class Scheduling:
    """Which requests join a batch."""

    max_model_len: int | None = option(
        None,
        "The most tokens of one request, prompt and output together. "
        "Default: the model's context, or the KV pool if that is smaller.",
        min=2,
    )
    max_step_tokens: int | None = option(
        None,
        "Pins the token budget of a batch. Default: the one that gives the lowest mean TTFT.",
        min=1,
        max=MAX_STEP_TOKENS,
    )
    target_step_ms: int | None = option(
        None, "Sets the budget so that a full step takes this long, unless it is pinned.", min=1
    )
    max_step_ms: int = option(
        1000, "The longest step that the default budget plans, which bounds token gaps.", min=1
    )
    slice_ms: float | None = option(
        None,
        "The time that a long prompt gets in each step, for a few layers. 0: no slices. "
        "Default: a little less than a short prompt takes.",
        min=0,
        max=1e6,
    )
    max_queue: int = option(1024, "The most requests waiting at one rank.", min=1)
    max_running: int = option(
        256, "The most requests holding KV blocks at one rank.", min=1, max=4096
    )
    min_priority: int = option(
        -100,
        "A lower, more urgent, priority counts as this. With 0, no client can jump the queue.",
        min=-100,
        max=100,
    )
    overdue_seconds: float = option(
        10.0,
        "A request that has been in no batch for this long goes first, whatever its priority.",
        min=0.001,
        max=86_400,
    )
    lease_seconds: float = option(
        120.0, "How long a prefill rank keeps blocks for a decode rank.", min=0.001, max=3600
    )
    no_prefix_cache: bool = option(False, "Compute every prompt in full.")
    prefix_fetch: Literal["auto", "always", "never"] = option(
        "auto",
        "When to fetch a prefix from a peer or the disk. auto does while that has been quicker "
        "than computing it.",
    )
    speculate: Literal["lookup", "off"] = option(
        "lookup",
        "lookup guesses tokens from a request's own text, and checks several in one step where "
        "that pays. It changes no result.",
    )
    dispatch: Literal["forward-complete", "eager"] = option(
        "forward-complete", "When a batch's new requests are chosen. eager is a baseline."
    )

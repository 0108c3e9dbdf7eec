from dataclasses import dataclass

from headway.common.network.addresses import LOOPBACK
from headway.common.options import Role, option
from headway.common.steps.limits import MAX_RANKS


@dataclass(frozen=True)
class WorkerPlace:
    """Where a worker listens, and which member of which group it is."""

    rank: int = option(0, "This worker's rank, from 0.", min=0, max=MAX_RANKS - 1)
    peers: str = option(
        "",
        "Every worker of the group, this one included, in order of rank. Default: a group of one.",
        metavar="HOST:PORT,...",
    )
    ranks: int | None = option(
        None,
        "The group's size. The last of --peers then stands for every further rank, "
        "with the number in place of {rank}.",
        min=1,
        max=MAX_RANKS,
    )
    group: str = option("0", "Its group's label in logs and metrics.")
    role: Role | None = option(None, "What its group does. Default: as its scheduler says.")
    cpus: str | None = option(
        None, "Keeps the worker on these CPUs, and so its memory near them.", metavar="0-3,8"
    )
    host: str = option(LOOPBACK, "The address to listen on.")
    grpc_port: int | None = option(
        None, "The port to listen on. Default: its own in --peers, or 50200.", min=1, max=65535
    )
    http_port: int = option(
        0, "The port for probes and metrics; 0 picks a free one.", min=0, max=65535
    )


@dataclass(frozen=True)
class Storing:
    """The store of prefixes on disk."""

    kv_cache_dir: str | None = option(
        None,
        "Keeps the KV blocks of prompts in this folder, which reveals those prompts. "
        "The workers of a host can share it. Default: none are kept.",
        metavar="FILE",
    )
    kv_cache_gib: float = option(
        16.0, "The most that the store takes, for all its workers together.", min=0.004, max=65_536
    )

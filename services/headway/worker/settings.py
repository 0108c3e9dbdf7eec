import socket
from dataclasses import dataclass

from headway.common.errors import HeadwayError
from headway.common.network.addresses import LOOPBACK, join_address, split_addresses
from headway.common.options import Role, option
from headway.common.steps.limits import MAX_RANKS

DEFAULT_PORT = 50200
EXCHANGE_PORT_OFFSET = 100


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
    exchange_port: int | None = option(
        None,
        "The port for the network carrier's rows and KV blocks. "
        f"Default: the gRPC port + {EXCHANGE_PORT_OFFSET}, or on loopback a free one.",
        min=1,
        max=65535,
    )
    http_port: int = option(
        0, "The port for probes and metrics; 0 picks a free one.", min=0, max=65535
    )

    def addresses(self) -> list[str]:
        """Of the group's workers, in order of rank."""
        addresses = split_addresses(self.peers, "--peers")
        if self.ranks is not None and addresses and "{rank}" in addresses[-1]:
            *fixed, pattern = addresses
            further = range(len(fixed), self.ranks)
            addresses = fixed + [pattern.replace("{rank}", str(rank)) for rank in further]
        if self.ranks not in (None, len(addresses) or 1) or "{rank}" in "".join(addresses):
            raise HeadwayError("--peers must name every worker, or end with a {rank} for --ranks")
        if not addresses:  # Decode workers dial this address, so it cannot be a wildcard.
            host = socket.gethostname() if self.host in ("0.0.0.0", "::") else self.host
            addresses = [join_address(host, self.grpc_port or DEFAULT_PORT)]
        if len(addresses) > MAX_RANKS:
            raise HeadwayError(f"--peers names {len(addresses)} workers; the limit is {MAX_RANKS}")
        if self.rank >= len(addresses):
            raise HeadwayError(
                f"--rank {self.rank} is outside a group of {len(addresses)}: "
                "--peers must list every worker, this one included"
            )
        return addresses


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

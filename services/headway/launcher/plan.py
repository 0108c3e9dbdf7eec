"""Works out the processes of a mesh: their ports, their shares of the host, their command lines."""

import dataclasses
import socket
from dataclasses import dataclass, field
from pathlib import Path

from headway.common.net import LOOPBACK, join_address, reserve
from headway.common.options import to_arguments
from headway.common.resources import available_memory, cpu_quota, cpu_sockets
from headway.launcher.settings import Shape
from headway.models.spec import ModelSpec
from headway.router.settings import Listening, Routing
from headway.scheduler.settings import Scheduling
from headway.worker.memory import plan_kv_blocks
from headway.worker.settings import Compute


@dataclass(frozen=True)
class Service:
    name: str  # As messages call it: "worker of rank 1".
    arguments: list[str]  # After `headway`.


@dataclass
class Ports:
    """Holds ports, so that no other program takes one before its service listens."""

    _held: list[socket.socket] = field(default_factory=list)

    def take(self, host: str = LOOPBACK, port: int = 0) -> int:
        self._held.append(reserve(host, port))
        return int(self._held[-1].getsockname()[1])


def group_sizes(shape: Shape) -> list[int]:
    return [shape.ranks or cpu_sockets()] * shape.groups


def share_host(spec: ModelSpec, sizes: list[int], compute: Compute) -> Compute:
    """Gives every worker the same share of the CPUs and the memory, and the same KV pool."""
    workers = sum(sizes)
    compute = dataclasses.replace(
        compute,
        threads=compute.threads or max(1, cpu_quota() // workers),
        memory_mib=compute.memory_mib or max(1, available_memory() // workers >> 20),
    )
    most_experts = max(len(share) for size in sizes for share in spec.expert_shares(size))
    return dataclasses.replace(compute, kv_blocks=plan_kv_blocks(spec, most_experts, compute))


def plan_services(
    folder: Path,
    sizes: list[int],
    listening: Listening,
    scheduling: Scheduling,
    compute: Compute,
    ports: Ports,
) -> list[Service]:
    services, schedulers, model = [], [], str(folder.absolute())
    for group, size in enumerate(sizes):
        workers = [join_address(LOOPBACK, ports.take()) for _ in range(size)]
        for rank, worker in enumerate(workers):
            port = ports.take()
            schedulers.append(join_address(LOOPBACK, port))
            label = f"rank {rank}" + (f" of group {group}" if len(sizes) > 1 else "")
            work = ["worker", "--rank", str(rank), "--peers", ",".join(workers)]
            schedule = ["scheduler", "--rank", str(rank), "--group", str(group)]
            schedule += ["--worker", worker, "--grpc-port", str(port)]
            services += [
                Service(f"worker of {label}", [*work, *to_arguments(compute), model]),
                Service(f"scheduler of {label}", [*schedule, *to_arguments(scheduling)]),
            ]
    routing = Routing(schedulers=",".join(schedulers))
    return [*services, Service("router", ["router", *to_arguments(listening, routing), model])]

"""Works out the processes of a mesh: their ports, their shares of the host, their command lines."""

import dataclasses
import socket
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from headway.common.host import numa
from headway.common.host.resources import available_memory, cpu_quota
from headway.common.network.addresses import LOOPBACK, join_address, reserve
from headway.common.options import to_arguments
from headway.engine.hardware import devices
from headway.engine.memory import plan_memory
from headway.engine.settings import Compute
from headway.launcher.layout import GroupPlan, Host
from headway.launcher.settings import Settings
from headway.models.spec import ModelSpec
from headway.router.settings import Discovery


class Service(NamedTuple):
    name: str  # As messages call it: "worker of rank 1".
    arguments: list[str]  # After `headway`.


@dataclass
class Ports:
    """Holds ports, so that no other program takes one before its service listens."""

    _held: list[socket.socket] = field(default_factory=list)

    def take(self, host: str = LOOPBACK, port: int = 0) -> int:
        self._held.append(reserve(host, port))
        return int(self._held[-1].getsockname()[1])


def survey(compute: Compute) -> Host:
    """What this machine offers. It refuses flags that the device cannot follow."""
    gpus = [devices.gpu_memories()[gpu] for gpu in devices.usable_gpus(compute)]
    return Host(cpu_quota(), [len(node) for node in numa.nodes()], gpus)


def share_host(spec: ModelSpec, sizes: list[int], compute: Compute) -> Compute:
    """Gives every worker the same share of the CPUs and the memory, and the same KV pool."""
    if compute.device == "emulated":
        return compute
    workers = sum(sizes)
    threads = compute.threads or max(1, cpu_quota() // workers)
    compute = dataclasses.replace(compute, threads=threads)
    if devices.usable_gpus(compute):  # Each worker sizes its pool from what is free on its card.
        return devices.share_gpus(workers, compute)
    memory_mib = compute.memory_mib or max(1, available_memory() // workers >> 20)
    compute = dataclasses.replace(compute, memory_mib=memory_mib)
    spec.expert_shares(max(sizes))  # It refuses too many ranks.
    return dataclasses.replace(compute, kv_blocks=plan_memory(spec, min(sizes), compute).kv_blocks)


def plan_services(
    folder: Path, tokenizer: Path | None, groups: list[GroupPlan], settings: Settings, ports: Ports
) -> list[Service]:
    """The router comes last."""
    shared = to_arguments(settings.links, settings.observing)
    services = []
    schedulers = []
    model = [str(folder.absolute())]
    model += ["--tokenizer", str(tokenizer)] if tokenizer else []
    count = sum(group.size for group in groups)
    on_cpus = not devices.usable_gpus(settings.compute) and settings.compute.device != "emulated"
    placements = numa.place(count, numa.nodes()) if on_cpus else [None] * count
    for group in groups:
        workers = [join_address(LOOPBACK, ports.take()) for _ in range(group.size)]
        for rank, worker in enumerate(workers):
            port = ports.take()
            schedulers.append(join_address(LOOPBACK, port))
            label = f"rank {rank}" + (f" of group {group.label}" if len(groups) > 1 else "")
            place = ["--rank", str(rank), "--role", group.role, "--group", group.label]
            work = ["worker", *place, "--peers", ",".join(workers)]
            work += to_arguments(devices.take_turn(settings.compute, len(schedulers) - 1))
            work += to_arguments(settings.storing, settings.cost) + shared
            if cpus := placements[len(schedulers) - 1]:
                work += ["--cpus", ",".join(map(str, cpus))]
            schedule = ["scheduler", *place, "--worker", worker]
            schedule += ["--grpc-port", str(port)]
            schedule += to_arguments(settings.scheduling) + shared
            services += [
                Service(f"worker of {label}", [*work, *model]),
                Service(f"scheduler of {label}", schedule),
            ]
    discovery = Discovery(schedulers=",".join(schedulers))
    route = to_arguments(settings.listening, settings.presenting, discovery)
    route += to_arguments(settings.routing) + shared
    return [*services, Service("router", ["router", *route, *model])]

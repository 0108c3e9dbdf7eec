"""What this machine offers to a mesh."""

from typing import NamedTuple

from headway.common.host import numa
from headway.common.host.resources import cpu_quota
from headway.engine.hardware import devices
from headway.engine.settings import Compute


class Host(NamedTuple):
    cpus: int  # Within the affinity mask and any cgroup's quota. A hyperthread counts as one.
    nodes: list[int]  # The CPUs of each NUMA node that are in the affinity mask.
    gpus: list[int]  # The bytes of each GPU that workers would take.


def survey(compute: Compute) -> Host:
    """It refuses flags that the device cannot follow."""
    gpus = [devices.gpu_memories()[gpu] for gpu in devices.usable_gpus(compute)]
    return Host(cpu_quota(), [len(node) for node in numa.nodes()], gpus)

"""What this machine offers to a mesh."""

from typing import NamedTuple

from headway.common import numa
from headway.common.resources import cpu_quota
from headway.ops import cuda_driver
from headway.worker import devices
from headway.worker.settings import Compute


class Host(NamedTuple):
    cpus: int  # Within the affinity mask and any cgroup's quota. A hyperthread counts as one.
    nodes: list[int]  # The CPUs of each NUMA node that are in the affinity mask.
    gpus: list[int]  # The bytes of each GPU that workers would take.


def survey(compute: Compute) -> Host:
    """It refuses flags that the device cannot follow."""
    gpus = [cuda_driver.gpu_memories()[gpu] for gpu in devices.usable_gpus(compute)]
    return Host(cpu_quota(), [len(node) for node in numa.nodes()], gpus)

"""Decides how many groups `serve` starts, and of how many ranks. It only reads a `Host`."""

from typing import NamedTuple

from headway.common.errors import HeadwayError
from headway.engine.memory import plan_memory
from headway.engine.settings import Compute
from headway.launcher.settings import Shape
from headway.models.spec import ModelSpec

USEFUL_POOL_TOKENS = 32_768  # A model fits on GPUs only beside this many, or its whole context.


class Host(NamedTuple):
    cpus: int  # Within the affinity mask and any cgroup's quota. A hyperthread counts as one.
    nodes: list[int]  # The CPUs of each NUMA node that are in the affinity mask.
    gpus: list[int]  # The bytes of each GPU that workers would take.


class GroupPlan(NamedTuple):
    label: str
    role: str
    size: int


class Layout(NamedTuple):
    groups: list[GroupPlan]
    reason: str


def check_shape(shape: Shape) -> None:
    roles = [shape.prefill_ranks, shape.decode_ranks]
    if any(roles) and (not all(roles) or shape.ranks):
        raise HeadwayError("--prefill-ranks and --decode-ranks go together, in place of --ranks")


def plan_layout(
    shape: Shape, host: Host, spec: ModelSpec, compute: Compute, max_model_len: int | None = None
) -> Layout:
    groups = shape.groups or 1
    also = " and --groups" if shape.groups else ""
    if shape.prefill_ranks and shape.decode_ranks:
        plans = [
            GroupPlan(role if groups == 1 else f"{role}-{index}", role, size)
            for index in range(groups)
            for role, size in (("prefill", shape.prefill_ranks), ("decode", shape.decode_ranks))
        ]
        return Layout(plans, f"set by --prefill-ranks, --decode-ranks{also}")
    if shape.ranks:
        return _mixed(groups, shape.ranks, f"set by --ranks{also}")
    if shape.groups:
        units, name = (host.gpus, "GPUs") if host.gpus else (host.nodes, "NUMA nodes")
        reason = f"set by --groups, which divides the host's {name} ({len(units)})"
        return _mixed(groups, max(1, len(units) // groups), reason)
    if host.gpus:
        tokens = min(spec.context_length, max_model_len or USEFUL_POOL_TOKENS)
        return _on_gpus(host.gpus, spec, compute, tokens)
    return _on_cpus(host, spec)


def _on_gpus(gpus: list[int], spec: ModelSpec, compute: Compute, tokens: int) -> Layout:
    """The smallest groups, since an exchange between GPUs costs more than it brings."""
    pool = "--kv-blocks" if compute.kv_blocks else f"a KV pool of {tokens:,} tokens"
    most = min(len(gpus), spec.experts) if spec.sparse_layers else 1
    sizes = range(1, most + 1)
    fewest = next((ranks for ranks in sizes if _fits(spec, ranks, compute, min(gpus), tokens)), 0)
    if fewest == 1:
        reason = f"because the model fits on one GPU with {pool}"
    elif fewest:
        reason = f"because the model needs {fewest} GPUs to fit with {pool}"
    else:
        reason = f"because no size of group leaves room for {pool}, and this one comes nearest"
    groups, idle = divmod(len(gpus), fewest or most)
    return _mixed(groups, fewest or most, reason + (f" (idle GPUs: {idle})" if idle else ""))


def _fits(spec: ModelSpec, ranks: int, compute: Compute, memory: int, tokens: int) -> bool:
    try:
        blocks = plan_memory(spec, ranks, compute, memory).kv_blocks
    except HeadwayError:
        return False
    return bool(compute.kv_blocks) or blocks * compute.block_size >= tokens


def _on_cpus(host: Host, spec: ModelSpec) -> Layout:
    """A second rank pays only if it brings memory of its own."""
    nodes = len(host.nodes)
    if host.cpus <= max(host.nodes):
        return _mixed(1, 1, "because one rank is the fastest on the CPUs of one NUMA node")
    if len(set(host.nodes)) > 1 or host.cpus < nodes:
        return _mixed(1, 1, "because the usable CPUs do not divide evenly among the NUMA nodes")
    reason = f"because the host has {nodes} NUMA nodes"
    if not spec.sparse_layers or spec.experts < nodes:
        return _mixed(nodes, 1, f"{reason}, and the model has no experts for each")
    return _mixed(1, nodes, reason)


def _mixed(groups: int, ranks: int, reason: str) -> Layout:
    return Layout([GroupPlan(str(index), "mixed", ranks) for index in range(groups)], reason)

"""The first lines of `serve`: what it picked, and why."""

from collections.abc import Iterator

from headway.common.options import flag
from headway.engine.hardware import devices
from headway.engine.settings import Compute
from headway.launcher.layout import Host, Layout
from headway.models.spec import ModelSpec
from headway.ops import cpu_modules
from headway.scheduler.settings import Scheduling


def explain(
    host: Host,
    layout: Layout,
    spec: ModelSpec,
    asked: Compute,
    shared: Compute,
    scheduling: Scheduling,
) -> Iterator[str]:
    """`asked` is as the flags give it, and `shared` has each worker's share of the host."""
    if asked.device == "emulated":
        yield "Device: emulated, set by --device"
        yield f"Ranks: {_groups(layout)}, {layout.reason}"
        yield "Speculation: off, because an emulated device checks no guesses"
        return

    def why(name: str, cause: str) -> str:
        is_set = getattr(asked, name) != getattr(Compute(), name)
        return f"set by {flag(name)}" if is_set else f"because {cause}"

    if host.gpus:
        device = _count(len(host.gpus), "GPU")
        reason = why("device", "the machine and the install allow it")
        yield f"Device: {device}, {reason if asked.gpu is None else 'set by --gpu'}"
    else:
        yield f"Device: the CPU, {why('device', devices.mismatch() or 'no GPU is visible')}"
    if asked.kernels == "paddle":
        yield "Kernels: Paddle's, set by --kernels"
    elif not host.gpus:
        isa = cpu_modules.resolve(asked.cpu_isa)
        yield f"Instruction set: {isa}, {why('cpu_isa', 'the processor has no better one')}"
    yield f"Ranks: {_groups(layout)}, {layout.reason}"
    limit = "a cgroup's quota allows" if host.cpus < sum(host.nodes) else "this process may use"
    cpus = f"{limit} {_count(host.cpus, 'CPU')}"
    yield f"Threads: {shared.threads} for each rank, {why('threads', cpus)}"
    yield f"Weights: {_weights(spec, asked)}, {why('quantize', 'no --quantize is given')}"

    picked = devices.resolve(asked)
    rounded = asked.kernels == "native"
    activations: str = picked.activations
    if (kept := _kept_format(spec)) and activations != "float32" and not host.gpus:
        activations += f" (float32 for {kept} weights)"
    cause = "dot-product instructions are faster with it, and CPUs without them give the same bits"
    if host.gpus or not rounded:
        cause = "the GPU kernels take no other" if rounded else "Paddle rounds none"
    yield f"Activations: {activations}, {why('activations', cause)}"
    cause = "it is the more accurate 16-bit type"
    if picked.kv_dtype != "float16":
        cause = (
            "the GPU kernels read no other" if host.gpus and rounded else "activations are float32"
        )
    yield f"KV type: {picked.kv_dtype}, {why('kv_dtype', cause)}"
    if shared.kv_blocks:
        pool = f"{shared.kv_blocks * shared.block_size:,} tokens for each rank"
        cause = "it takes up to half of the memory that the weights leave"
    else:
        pool, cause = "sized by each worker", "only a worker can tell what is free on its GPU"
    yield f"KV pool: {pool}, {why('kv_blocks', cause)}"
    if scheduling.speculate == "off":
        yield "Speculation: off, set by --speculate"
    else:
        yield "Speculation: lookup, because it changes no result, and runs only where it pays"


def _groups(layout: Layout) -> str:
    kinds = [(group.role, group.size) for group in layout.groups]
    return " and ".join(
        f"{_count(kinds.count((role, size)), f'{role} group'.removeprefix('mixed '))} of {size}"
        for role, size in dict.fromkeys(kinds)
    )


def _weights(spec: ModelSpec, compute: Compute) -> str:
    rest = {None: "bfloat16", "int8": "int8", "int4": "int8 with int4 experts"}[compute.quantize]
    precision = compute.precision
    if spec.sensitive_layers and precision.sensitive_expert_format != precision.expert_format:
        rest += " in all but two layers"
    kept = _kept_format(spec)
    return f"the checkpoint's {kept}, and otherwise {rest}" if kept else rest


def _kept_format(spec: ModelSpec) -> str | None:
    return "fp8" if spec.fp8 else spec.expert_format


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"

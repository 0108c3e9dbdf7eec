"""One rank against the machine's ceilings, and two ranks against one."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

from headway.common.resources import cpu_quota
from headway.figures.ceilings import Machine
from headway.figures.report import show
from headway.figures.served import Served, random_prompt, served, token_times
from headway.models.spec import ModelSpec

ROUNDS = 7


def ceilings(model: str, spec: ModelSpec) -> None:
    """Machines drift, so each round measures the ceilings again and takes its own ratios."""
    machine, rng, rounds = Machine(cpu_quota()), random.Random(0), []
    with served(model, "--ranks", "1") as mesh:
        token_times(mesh.client, random_prompt(rng, 512, spec.vocab_size), 4)
        for _ in range(ROUNDS):
            rates = machine.measure()
            prefill = 256 / token_times(mesh.client, random_prompt(rng, 256, spec.vocab_size), 1)[0]
            times = token_times(mesh.client, random_prompt(rng, 8, spec.vocab_size), 65)
            rounds.append((rates, prefill, 64 / (times[-1] - times[0])))
    show("Multiply-add ceiling", [rates.flops / 1e9 for rates, _, _ in rounds], "GFLOP/s")
    show("Memory read ceiling", [rates.bytes / 1e9 for rates, _, _ in rounds], "GB/s")
    show("Prefill, 256 tokens", [prefill for _, prefill, _ in rounds], "tokens/s")
    show("  of its ceiling", [100 * got / rates.prefill(spec) for rates, got, _ in rounds], "%")
    show("Decode, one stream", [decode for _, _, decode in rounds], "tokens/s")
    show("  of its ceiling", [100 * got / rates.decode(spec) for rates, _, got in rounds], "%")


def clients(model: str, spec: ModelSpec) -> None:
    """Both meshes stay up and take turns; the idle one uses no CPU."""
    rng, memory = random.Random(0), ("--kv-blocks", "256")
    with (
        served(model, "--ranks", "1", *memory) as one,
        served(model, "--ranks", "2", *memory) as two,
    ):
        rounds = [[_throughput(mesh, spec, rng) for mesh in (one, two)] for _ in range(4)][1:]
    show("16 clients, 32 in and 32 out, one rank", [pair[0] for pair in rounds], "tokens/s")
    show("16 clients, 32 in and 32 out, two ranks", [pair[1] for pair in rounds], "tokens/s")
    show("  two ranks against one", [pair[1] / pair[0] for pair in rounds], "x", 2)


def _throughput(mesh: Served, spec: ModelSpec, rng: random.Random) -> float:
    prompts = [random_prompt(rng, 32, spec.vocab_size) for _ in range(16)]
    started = time.perf_counter()
    with ThreadPoolExecutor(len(prompts)) as pool:
        streams = list(pool.map(lambda prompt: token_times(mesh.client, prompt, 32), prompts))
    return sum(map(len, streams)) / (time.perf_counter() - started)

"""Published models with dummy weights on two ranks: speed against the ceilings, and memory."""

import random
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from headway.common.host.resources import cpu_quota
from headway.common.model.model_files import text_config
from headway.common.options import to_arguments
from headway.engine.settings import Compute
from headway.models.loading.source import ModelConfig
from headway.models.spec import ModelSpec
from tests.figures.ceilings import Machine, Rates
from tests.figures.footprint import peak_bytes
from tests.figures.report import AtLeast, AtMost, Figure, Figures
from tests.figures.served import Served, random_prompt, served, token_times
from tests.support import tiny
from tests.support.families import FULL_SIZE, write_full_size

# The layers that fit in 12 GB. A model that loses layers also gets a small vocabulary, or its head
# would be most of what a decode step reads.
LAYERS = {
    "Qwen2-0.5B": 24,
    "Qwen3-0.6B": 28,
    "Qwen2-57B-A14B": 2,
    "Qwen3-30B-A3B": 6,
    "GLM-4.5-Air": 3,
    "gpt-oss-20b": 12,
    "DeepSeek-V3": 4,
    "Qwen3.5-0.8B": 24,
    "Qwen3.5-35B-A3B": 4,
}
# One layer of all its 256 experts would take 12 GB.
FURTHER_CUTS = {"DeepSeek-V3": {"n_routed_experts": 64, "first_k_dense_replace": 1}}
SMALL_VOCABULARY = {"vocab_size": 16_384, "eos_token_id": tiny.END}
# Formats differ in what they round, so only float32 gives all families one arithmetic ceiling.
COMPUTE = Compute(load_format="dummy", kv_blocks=512, activations="float32")
FLAGS = ("--ranks", "2", *to_arguments(COMPUTE))
PROMPT_TOKENS, OUTPUT_TOKENS, ROUNDS = 512, 32, 5


def families(default_model: str, default_spec: ModelSpec) -> Figures:
    machine = Machine(cpu_quota())
    for name, layers in LAYERS.items():
        with tempfile.TemporaryDirectory() as folder:
            spec = write(Path(folder), name, layers)
            with served(folder, *FLAGS) as mesh:
                workers = mesh.services("headway worker")
                kept = [worker.memory_info().rss for worker in workers]
                peaks = [peak_bytes(one) / rss for one, rss in zip(workers, kept, strict=True)]
                prefill, prefill_share, decode, decode_share = map(
                    list, zip(*_rounds(mesh, spec, machine), strict=True)
                )
        yield Figure(f"{name}, {layers} layers: prefill", prefill, "tokens/s")
        yield Figure("  of the ceiling", prefill_share, "%", target=AtLeast(50))
        yield Figure("  decode, one stream", decode, "tokens/s", 1)
        yield Figure("  of the ceiling", decode_share, "%", target=AtLeast(75))
        yield Figure("  memory of a worker", [rss / 1e9 for rss in kept], "GB", 2)
        yield Figure("  peak while loading, over that", peaks, "x", 2, AtMost(1.15))


def write(folder: Path, name: str, layers: int) -> ModelSpec:
    config = text_config(FULL_SIZE[name])
    changes = {"num_hidden_layers": layers} | FURTHER_CUTS.get(name, {})
    if layers < config["num_hidden_layers"]:
        changes |= SMALL_VOCABULARY
    if "layer_types" in config:
        changes["layer_types"] = config["layer_types"][:layers]
    tiny.write_tokenizer(write_full_size(folder, name, **changes))
    return ModelConfig(folder).spec


def _rounds(mesh: Served, spec: ModelSpec, machine: Machine) -> Iterator[tuple[float, ...]]:
    """The first one warms up, and is left out."""
    rng = random.Random(0)
    for index in range(1 + ROUNDS):
        rates = [machine.measure()]
        [first] = token_times(mesh.client, random_prompt(rng, PROMPT_TOKENS, spec.vocab_size), 1)
        times = token_times(mesh.client, random_prompt(rng, 8, spec.vocab_size), OUTPUT_TOKENS)
        rates.append(machine.measure())
        prefill, decode = PROMPT_TOKENS / first, (len(times) - 1) / (times[-1] - times[0])
        if index:
            yield (
                *(prefill, 100 * prefill / fmean(_prefill_ceiling(spec, one) for one in rates)),
                *(decode, 100 * decode / fmean(one.decode(spec, COMPUTE) for one in rates)),
            )


def _prefill_ceiling(spec: ModelSpec, rates: Rates) -> float:
    """A prompt skips the last layer's MLP, which is much of a model that has few layers."""
    last = spec.layers - 1
    whole_layers = replace(spec, layers=last, sparse_layers=spec.sparse_layers - {last})
    weights = whole_layers.layer_weights(spec.top_k) + spec.attention_weights(last)
    return rates.flops / (2 * weights)

"""Measures the figures in docs/performance.md, and exits with 1 if any misses its target."""

import argparse
import os
import sys
from collections.abc import Callable, Collection, Mapping
from functools import partial
from pathlib import Path

from headway.common.errors import HeadwayError
from headway.common.model import model_files
from headway.common.options import variable
from headway.models.loading.source import ModelConfig
from headway.models.spec import ModelSpec
from tests.figures import (
    behind,
    defaults,
    divergence,
    fairness,
    families,
    footprint,
    formats,
    hosts,
    instruction_sets,
    long_prompts,
    mesh,
    prediction,
    prefixes,
    ranks,
    relay,
    scheduling,
    simulated,
    speculation,
    survival,
    targets,
)
from tests.figures.peer import BITS, SLOTS, Peer, find_peer
from tests.figures.report import Figures, report

# Each flag's weights, and the slots that its server needs.
PEER_FLAGS = {
    "peer": ("F16", SLOTS),
    "bfloat16-peer": ("BF16", SLOTS),
    "int8-peer": ("Q8_0", SLOTS),
    "int4-peer": ("Q4_K_M", SLOTS),
    "long-peer": ("F16", 1),
}


def benchmarks(
    peers: Mapping[str, Peer],
    logits: Mapping[str, Path],
    rounds: int | None = None,
    only: Collection[str] = (),
) -> dict[str, Callable[[str, ModelSpec], Figures]]:
    """`peers` are by their flags, and `logits` by the peer's weights."""
    by_weights = {PEER_FLAGS[flag][0]: peer for flag, peer in peers.items() if flag != "long-peer"}

    def contest(format: formats.Format) -> Callable[[str, ModelSpec], Figures]:
        return partial(targets.contest, format=format, peers=by_weights, rounds=rounds)

    return {
        "defaults": partial(defaults.defaults, rounds=rounds),
        "ceilings": partial(targets.ceilings, rounds=rounds),
        "16-bit": contest(formats.AGAINST_F16 if "F16" in by_weights else formats.UNQUANTISED),
        "int8": contest(formats.INT8),
        "int4": contest(formats.INT4),
        "long": partial(long_prompts.long, peer=peers.get("long-peer")),
        "divergence": partial(divergence.divergence, files=logits),
        "layer": instruction_sets.layer,
        "families": families.families,
        "ranks": partial(ranks.ranks, only=only),
        "hosts": partial(hosts.hosts, only=only, rounds=rounds),
        "behind": partial(behind.behind, only=only, rounds=rounds),
        "fairness": fairness.fairness,
        "grid": partial(simulated.grid, rounds=rounds),
        "parts": partial(simulated.parts, rounds=rounds),
        "budget": simulated.budget,
        "prediction": prediction.prediction,
        "footprint": footprint.footprint,
        "gap": scheduling.gap,
        "queue": scheduling.queue,
        "prefix": scheduling.prefix,
        "fetch": prefixes.fetch,
        "together": prefixes.together,
        "store": prefixes.store,
        "speculation": speculation.speculation,
        "routing": mesh.routing,
        "recovery": mesh.recovery,
        "survival": survival.survival,
        "rebalancing": survival.rebalancing,
        "relay": relay.relay,
    }


def _logits_file(text: str) -> tuple[str, Path]:
    weights, _, path = text.partition("=")
    if weights not in BITS or not path:
        raise argparse.ArgumentTypeError(f"give one of {', '.join(BITS)}, then = and a file")
    return weights, Path(path)


def main() -> None:
    names = benchmarks({}, {})
    parser = argparse.ArgumentParser(prog="python -m tests.figures", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(names)}; default: all")
    parser.add_argument("--model", default=model_files.DEFAULT_MODEL)
    parser.add_argument("--cpu-isa", metavar="SET", help="of every server, as in headway serve")
    parser.add_argument(
        "--rounds",
        type=int,
        choices=range(1, 100),
        metavar="N",
        help="of defaults, ceilings, the formats, hosts and behind; the seeds of grid and parts",
    )
    parser.add_argument(
        "--only",
        nargs="+",
        default=[],
        choices=sorted({word for words in (*behind.CHOICES, *hosts.CHOICES) for word in words}),
        help="these weights, sizes, parts, links or carriers of behind, ranks and hosts",
    )
    for flag, (weights, slots) in PEER_FLAGS.items():
        purpose = f"a llama-server with the model in {weights}, and --parallel {slots}"
        parser.add_argument(f"--{flag}", dest=flag, metavar="URL", help=purpose)
    parser.add_argument(
        "--peer-logits",
        action="append",
        default=[],
        type=_logits_file,
        metavar="WEIGHTS=FILE",
        help="what llama-perplexity --kl-divergence-base wrote; once for each format",
    )
    arguments = parser.parse_args()
    for name in set(arguments.names) - names.keys():
        parser.error(f"no benchmark is called {name!r}")
    if arguments.peer and getattr(arguments, "bfloat16-peer"):
        parser.error("16-bit has one peer: give --peer or --bfloat16-peer, whichever is faster")
    if arguments.cpu_isa:
        os.environ[variable("cpu_isa")] = arguments.cpu_isa
    try:
        peers = {}
        for flag, needs in PEER_FLAGS.items():
            if url := getattr(arguments, flag):
                peers[flag] = find_peer(url, *needs)
                print(f"--{flag}: {peers[flag]}")
        known = benchmarks(peers, dict(arguments.peer_logits), arguments.rounds, arguments.only)
        spec = ModelConfig(model_files.fetch(arguments.model, weights=False)).spec
        report((name, known[name](arguments.model, spec)) for name in arguments.names or known)
    except HeadwayError as error:
        sys.exit(f"headway: {error}")


if __name__ == "__main__":
    main()

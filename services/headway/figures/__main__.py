"""Measures the figures in docs/performance.md."""

import argparse
import sys

from headway.common import model_files
from headway.common.errors import HeadwayError
from headway.figures import footprint, mesh, relay, scheduling, speed
from headway.models.source import ModelConfig

BENCHMARKS = {
    benchmark.__name__: benchmark
    for benchmark in (
        speed.ceilings,
        speed.clients,
        footprint.footprint,
        scheduling.gap,
        scheduling.queue,
        scheduling.prefix,
        mesh.routing,
        mesh.recovery,
        relay.relay,
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m headway.figures", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(BENCHMARKS)}; default: all")
    parser.add_argument("--model", default=model_files.DEFAULT_MODEL)
    arguments = parser.parse_args()
    for name in set(arguments.names) - BENCHMARKS.keys():
        parser.error(f"no benchmark is called {name!r}")
    try:
        spec = ModelConfig(model_files.fetch(arguments.model, weights=False)).spec
        for name in arguments.names or BENCHMARKS:
            BENCHMARKS[name](arguments.model, spec)
    except HeadwayError as error:
        sys.exit(f"headway: {error}")


main()

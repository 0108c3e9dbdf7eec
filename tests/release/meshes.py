"""The servers that the guard observes."""

import json
import os
import platform

from tests.release.facts import FOLDER
from tests.support.cluster import HTTP, wait_until

# A tiny random Granite MoE, whose token i is byte i. It is stored, because NumPy may change its
# random numbers and other tests their model. The seeded results of every release depend on it.
MODEL = FOLDER / "model"
MODEL_NAME = "tiny"
API_KEY = "key-of-the-guard"

_COMMON = ("--device", "cpu", "--ranks", 1, "--threads", 1, "--kv-blocks", 1024)
_COMMON += ("--activations", "float32")  # The seeded results were recorded so.
if os.environ.get("HEADWAY_CPU_ISA") == "portable":  # Its bits are not the recorded ones.
    _COMMON += ("--cpu-isa", "auto")
_NARROW = ("--max-running", 1, "--max-queue", 1)
# int8 leaves out AVX-512, whose results were wrong in release 76baf71.
_INT8_ISA = "neon" if platform.machine() in ("aarch64", "arm64") else "avx2"


def with_store(cluster, folder, *flags):
    return cluster.serve(MODEL, *_COMMON, "--kv-cache-dir", folder, *flags).wait_ready()


class Meshes:
    """All start at once. Whoever uses one waits for it."""

    def __init__(self, cluster):
        self._cluster = cluster
        named = os.environ | {"HEADWAY_SERVED_MODEL_NAME": MODEL_NAME}
        self._default = cluster.serve(MODEL, *_COMMON, env=named)
        self._variants = {
            "int8": cluster.serve(MODEL, *_COMMON, "--quantize", "int8", "--cpu-isa", _INT8_ISA),
            "float32 KV": cluster.serve(MODEL, *_COMMON, "--kv-dtype", "float32", *_NARROW),
        }
        nobody = int(cluster.address().rpartition(":")[2])  # A port that is held, and not served.
        keyed = named | {"HEADWAY_API_KEY": API_KEY}
        self._locked = cluster.router(MODEL, [nobody], "--hold-seconds", 0, env=keyed)

    def default(self):
        return self._default.wait_ready()

    def variants(self):
        """Other number formats, by name."""
        return {name: front.wait_ready() for name, front in self._variants.items()}

    def narrow(self):
        """It has room for one request that runs and one that waits."""
        return self._variants["float32 KV"].wait_ready()

    def locked(self):
        """A router with an API key and no rank."""

        def answers():
            assert self._locked.service.process.poll() is None, self._locked.service.output
            return self._locked.get("/health")[0] is not None

        wait_until(answers, "the router to listen")
        return self._locked

    def spare_router(self):
        """Another router before the default ranks. SIGTERM ends its streams at once."""
        schedulers = self.default().schedulers
        return self._cluster.router(MODEL, schedulers, "--drain-seconds", 0).wait_ready()

    def rank_urls(self):
        """The HTTP ports of the default rank, found as Prometheus finds them."""

        def targets():
            found = json.loads(self.default().get("/metrics/targets")[1])
            addresses = [address for entry in found for address in entry["targets"]]
            return addresses if len(addresses) == 2 else None

        urls = {}
        for address in wait_until(targets, "a scheduler and a worker in /metrics/targets"):
            page = HTTP.get(f"http://{address}/metrics").text
            urls["worker" if "headway_worker_" in page else "scheduler"] = f"http://{address}"
        return urls

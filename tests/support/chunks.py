"""For meshes whose chunks go through one layer a step, with proof of what befell those."""

import re
from collections import Counter

from headway import RequestError
from tests.support import tiny
from tests.support.cluster import HTTP
from tests.support.group import POISONED
from tests.support.workload import REFERENCE, alone

SLICED = ("--slice-ms", 0.001)


def deep_model(cluster, requests):
    """One whose chunks have five slices, and what the requests get of it with no slices."""
    model = tiny.write(cluster.folder / "deep", num_hidden_layers=5)
    reference = cluster.serve(model, *REFERENCE).wait_ready()
    expected = alone(reference.client, requests)
    reference.service.kill()
    return model, expected


def give_up_early(client, prompt, rng, **options):
    """Sends a request whose deadline passes at about the time that its prompt is computed."""
    try:
        client.complete(prompt, timeout=rng.uniform(0.005, 0.1), **options)
    except RequestError as error:
        assert "DEADLINE_EXCEEDED" in str(error)


def slices_run(worker):
    """By one that was given an --http-port."""
    text = HTTP.get(f"http://127.0.0.1:{worker.flag('--http-port')}/metrics").text
    return float(re.search(r"^headway_worker_slices_total\S* (\S+)", text, re.MULTILINE)[1])


class ChunkLog:
    """Workers that have `env` write the events of tests/support/poisoned/chunk_events.py to it."""

    def __init__(self, cluster):
        self._file = cluster.folder / f"chunks-{id(self)}"
        self._file.touch()
        self.added_env = {"CHUNK_LOG": str(self._file)}
        self.env = POISONED | self.added_env

    def events(self):
        return Counter(self._file.read_text().split())

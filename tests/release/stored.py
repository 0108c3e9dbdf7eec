"""The files that users keep: results of `headway bench --json`, traces, and stores of prefixes."""

import json
import sqlite3
import subprocess
import tempfile
from contextlib import closing
from pathlib import Path

from headway.worker.kv.store import Store
from tests.release import facts
from tests.release.meshes import with_store
from tests.support.cluster import HEADWAY, PATIENCE

# Out of order, on a clock of its own, with a blank line and every field. No prompt fills a block,
# since `headway simulate --replay` refuses a trace's run that had cache hits.
TRACE = """\
{"arrival": 1000.125, "prompt": [12, 45, 90]}
{"arrival": 1000, "prompt": "To Lomé", "max_tokens": 8}

{"arrival": 1000.25, "prompt_tokens": 11, "max_tokens": 5}
"""
PROMPT = "a prompt that is long enough to be kept. " * 2
TRAFFIC = {
    "bench-trace.json": ("--trace", "trace.jsonl"),
    "bench-chat.json": (
        *("--workload", "chat", "--rate", "50,100", "--requests", "4", "--turns", "2"),
        *("--think-seconds", "0.01", "--prompt-tokens", "20", "--system-tokens", "16"),
    ),
}


def store(folder, meshes):
    """Writes what a user of this version would have kept."""
    (folder / "trace.jsonl").write_text(TRACE, encoding="utf-8")
    for name, traffic in TRAFFIC.items():
        _bench(folder, meshes, *traffic, "--json", name)


def store_prefixes(folder, cluster):
    front = with_store(cluster, folder)
    front.client.complete(PROMPT, max_tokens=1)
    front.wait_idle()


def prefixes(file):
    """The values in a store, by key, as docs/prefixes.md says to read version 1."""
    with closing(sqlite3.connect(f"{file.as_uri()}?immutable=1", uri=True)) as database:
        return dict(database.execute("SELECT key, value FROM entries"))


def read_prefixes(folder, keys):
    """What this version finds in a store."""
    store = Store(folder, 1 << 30)
    assert store.present(keys) == set(keys)
    return dict(zip(keys, store.read(keys), strict=True))


def bench_fields(meshes):
    """Scripts read the file too, so a new one must have the old fields."""
    found = facts.new()
    with tempfile.TemporaryDirectory() as folder:
        store(Path(folder), meshes)
        for path in Path(folder).glob("*.json"):
            facts.add_json(found, "bench --json", _read(path), {"format"})
    return found


def read_back(results, folder):
    """The runs of a stored file, as this version reads them. A replay writes them out again."""
    _headway(folder, "simulate", "--ranks", "1", "--replay", results, "--json", "replay.json")
    return [
        run | {"name": run["name"].removeprefix("recorded: ")}
        for run in runs(folder / "replay.json")
        if run["name"].startswith("recorded: ")
    ]


def send_trace(trace, folder, meshes):
    """The runs that this version makes of a stored trace."""
    _bench(folder, meshes, "--trace", trace, "--json", "sent.json")
    return runs(folder / "sent.json")


def runs(path):
    return _read(path)["runs"]


def _read(path):
    return json.loads(path.read_text(encoding="utf-8"))


def _bench(folder, meshes, *flags):
    target = ("--address", meshes.default().address, "--label", "tiny")
    lengths = ("--token-ids", "0-255", "--output-tokens", "3")
    objective = ("--ttft-objective", "600")  # Even a loaded machine then has a sustained rate.
    _headway(folder, "bench", *target, *lengths, *objective, *flags)


def _headway(folder, *arguments):
    command = [*HEADWAY, *arguments]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=PATIENCE)
    assert result.returncode == 0, f"headway {arguments[0]} failed: {result.stderr}"

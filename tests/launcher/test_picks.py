"""What `serve` picks with no flag, and its first lines, which say so."""

from dataclasses import replace

import pytest

from headway.common.host.resources import cpu_quota
from headway.engine.hardware import devices
from headway.engine.settings import Compute
from headway.launcher import main
from headway.launcher.settings import Settings, Shape
from headway.ops import cpu_modules
from headway.router.settings import Listening
from headway.scheduler.settings import Scheduling
from tests.support.cluster import wait_until


@pytest.fixture
def planned(monkeypatch, capsys, tiny_model):
    """Runs the launcher up to the start of its children. Gives its lines, and their arguments."""

    def plan(shape=None, speculate="lookup", **compute):
        services = []

        async def run(self, router, ranks):
            services.extend(child.service.arguments for child in ranks)

        monkeypatch.setattr(main.Supervisor, "run", run)
        kinds = Settings.__annotations__.items()
        settings = Settings(**{name: kind() for name, kind in kinds})
        settings = replace(
            settings,
            listening=Listening(grpc_port=0, http_port=0),
            compute=Compute(**compute),
            scheduling=Scheduling(speculate=speculate),
        )
        main.serve(str(tiny_model), None, shape or Shape(), settings)
        lines = dict(line.split(": ", 1) for line in capsys.readouterr().err.splitlines())
        return lines, [words for words in services if words[0] == "worker"]

    return plan


def test_the_first_lines_tell_what_the_workers_then_do(cluster, tiny_model):
    front = cluster.serve(tiny_model, "--ranks", 1).wait_ready()
    wait_until(lambda: "Ctrl-C" in front.service.output)
    lines = dict(line.split(": ", 1) for line in front.service.output.splitlines()[:9])
    assert lines.pop("Ranks") == "1 group of 1, set by --ranks"
    assert {name: line.split(", because ")[:-1] for name, line in lines.items()} == {
        "Device": ["the CPU"],
        "Instruction set": [cpu_modules.resolve()],
        "Threads": [f"{cpu_quota()} for each rank"],
        "Weights": ["bfloat16"],
        "Activations": ["bfloat16"],
        "KV type": ["float16"],
        "KV pool": [f"{16 * int(front.total('kv_blocks')):,} tokens for each rank"],
        "Speculation": ["lookup"],
    }


def test_each_flag_is_named(planned):
    flags = {"device": "cpu", "cpu_isa": "portable", "threads": 3, "quantize": "int8"}
    flags |= {"activations": "float32", "kv_dtype": "float32", "kv_blocks": 100}
    lines, _ = planned(Shape(prefill_ranks=1, decode_ranks=2, groups=2), "off", **flags)
    assert lines == {
        "Device": "the CPU, set by --device",
        "Instruction set": "portable, set by --cpu-isa",
        "Ranks": "2 prefill groups of 1 and 2 decode groups of 2, "
        "set by --prefill-ranks, --decode-ranks and --groups",
        "Threads": "3 for each rank, set by --threads",
        "Weights": "int8, set by --quantize",
        "Activations": "float32, set by --activations",
        "KV type": "float32, set by --kv-dtype",
        "KV pool": "1,600 tokens for each rank, set by --kv-blocks",
        "Speculation": "off, set by --speculate",
    }


def test_an_emulated_device_claims_no_speculation(planned):
    lines, _ = planned(device="emulated")
    assert list(lines) == ["Device", "Ranks", "Speculation"]
    assert lines["Speculation"].startswith("off, because")


def test_each_pretended_gpu_gets_a_group(planned, monkeypatch):
    monkeypatch.setattr(devices, "gpu_memories", lambda: [80 << 30] * 3)
    monkeypatch.setattr(devices, "obstacle", lambda: None)
    lines, workers = planned()
    places = [[words[words.index(flag) + 1] for flag in ("--group", "--gpu")] for words in workers]
    assert places == [["0", "0"], ["1", "1"], ["2", "2"]]
    assert lines["Device"].startswith("3 GPUs, because")
    assert lines["Ranks"].startswith("3 groups of 1, because the model fits on one GPU")
    assert lines["KV type"].startswith("bfloat16, because")
    assert "Instruction set" not in lines


def test_a_gpu_that_cannot_be_used_is_the_reason_for_the_cpu(planned, monkeypatch):
    monkeypatch.setattr(devices, "gpu_memories", lambda: [80 << 30])
    monkeypatch.setattr(devices, "has_extension", lambda: False)
    lines, _ = planned()
    assert lines["Device"].startswith("the CPU, because there is a GPU, but this install lacks")

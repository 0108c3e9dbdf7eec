"""Runs the overlays' containers as local processes. test_image.py runs them in the real image."""

import json
import re
import sys
from pathlib import Path

import pytest

from headway.common.model.model_files import DEFAULT_MODEL, fetch
from headway.engine.memory import losses_outlived, plan_memory
from headway.engine.settings import Compute
from headway.models.loading.source import ModelConfig
from tests.support.manifests import DEPLOY, OVERLAYS, pod_template, render
from tests.support.pods import serve_and_check

pytestmark = [pytest.mark.interop, pytest.mark.conda]


@pytest.mark.parametrize(
    ("overlay", "tenants"),
    [
        *((name, False) for name in ("cpu", "cpu-host", "disaggregated", "leaderworkerset")),
        *((name, True) for name in ("cpu", "cpu-host")),
    ],
)
def test_the_containers_start_pass_their_probes_generate_and_drain(
    cluster, tiny_model, reference, overlay, tenants, tmp_path
):
    def launch(name, command, env):
        return cluster.run(name, *command, env=env | {"PATH": str(Path(sys.executable).parent)})

    services = serve_and_check(overlay, tiny_model, reference, launch, tmp_path, tenants=tenants)
    if overlay == "cpu-host":
        assert all("exchange uses shm" in service.output for service in services)
    for service in services:
        service.process.terminate()
    assert [service.exit_status() for service in services] == [0] * len(services)


def test_the_images_own_command_stops_without_a_key(cluster, tiny_model):
    [words] = re.findall(r"^CMD (.*)", (DEPLOY / "Dockerfile").read_text(), re.MULTILINE)
    service = cluster.start(*json.loads(words), env={"HEADWAY_MODEL": str(tiny_model)})
    assert service.exit_status() != 0
    [line] = service.output.splitlines()
    assert "HEADWAY_API_KEY" in line and "--no-api-key" in line


@pytest.mark.parametrize(
    ("overlay", "name", "workers"), [("cpu", "worker", 1), ("cpu-host", "mesh", 2)]
)
def test_a_memory_limit_lets_the_default_model_outlive_a_rank(overlay, name, workers):
    pods = filter(None, map(pod_template, render(OVERLAYS / overlay)))
    [container] = [c for pod in pods for c in pod["spec"]["containers"] if c["name"] == name]
    mib = int(container["resources"]["limits"]["memory"].removesuffix("Gi")) << 10
    spec = ModelConfig(fetch(DEFAULT_MODEL, weights=False)).spec
    plan = plan_memory(spec, 2, Compute(memory_mib=mib // workers, threads=4))
    assert losses_outlived(spec, 2, plan.slots) == 1
    assert plan.kv_blocks * 16 >= 32_768 and plan.step_tokens >= 2048

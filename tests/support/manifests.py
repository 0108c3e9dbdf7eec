"""Renders the Kubernetes overlays."""

import shutil
import subprocess
from pathlib import Path

DEPLOY = Path(__file__).parents[2] / "deploy"
OVERLAYS = DEPLOY / "kubernetes/overlays"


def program(name):
    path = shutil.which(name)
    assert path, f"this test needs {name} on the PATH"
    return path


def render(folder):
    import yaml  # Only `make test-interop` installs it.

    command = [program("kustomize"), "build", folder]
    return list(
        yaml.safe_load_all(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    )


def pod_template(resource):
    spec = resource.get("spec", {})
    return spec.get("template") or spec.get("leaderWorkerTemplate", {}).get("workerTemplate")

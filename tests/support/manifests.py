"""Renders the Kubernetes overlays."""

import json
import os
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


def compose(folder, overlay, components):
    """Writes a user's own overlay."""
    root = os.path.relpath(DEPLOY / "kubernetes", folder)
    paths = [f"{root}/components/{name}" for name in components]
    own = {"resources": [f"{root}/overlays/{overlay}"], "components": paths}
    (folder / "kustomization.yaml").write_text(json.dumps(own))
    return folder


def pod_template(resource):
    spec = resource.get("spec", {})
    return spec.get("template") or spec.get("leaderWorkerTemplate", {}).get("workerTemplate")

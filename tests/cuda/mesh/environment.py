"""Makes Headway importable where it is not installed, from the checkout and a folder of wheels."""

import os
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

from tests.cuda import INSTALLED, ROOT, builds

TENSORS = "STAND_IN_TENSORS"  # The variable that names the library under the stand-in.
STAND_IN = Path(__file__).parent / "stand_in"
SITE = builds.FOLDER.with_name(f"{builds.FOLDER.name}-site")


def install(wheels):
    """Into SITE, with no pip. Of the CPU modules, which have the links, it builds only one."""
    if not (found := sorted(wheels.glob("*.whl"))):
        sys.exit(
            f"Headway is not installed, and {wheels} has no wheels: "
            "run `make cuda-mesh-wheels` where there is a network, and bring that folder"
        )
    shutil.rmtree(SITE, ignore_errors=True)
    for wheel in found:
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(SITE)
    generated = shutil.ignore_patterns("v1", "__pycache__")
    shutil.copytree(ROOT / "services/headway", SITE / "headway", ignore=generated)
    folder = builds.FOLDER.with_name(f"{builds.FOLDER.name}-cpu")
    builds.build(["_cpu_portable"], ROOT / "tests/isa/modules", folder)
    shutil.copy(next(folder.glob("_cpu_portable.*")), SITE / "headway/ops")
    protos = [str(path) for path in (ROOT / "protos").rglob("*.proto")]
    outputs = [f"--python_out={SITE}", f"--grpc_python_out={SITE}"]
    command = [sys.executable, "-m", "grpc_tools.protoc", f"-I{ROOT / 'protos'}", *outputs, *protos]
    if subprocess.call(command, env=os.environ | plain(), timeout=60):
        sys.exit(f"The protos did not compile: are the wheels in {wheels} for this Python?")
    (SITE / "headway/v1/__init__.py").touch()
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    record = SITE / f"headway-{version}.dist-info"
    record.mkdir()
    (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: headway\nVersion: {version}\n")


def plain():
    """What a router's or a scheduler's environment gains."""
    paths = [*[SITE] * (not INSTALLED), ROOT, os.environ.get("PYTHONPATH")]
    return {
        "PYTHONPATH": os.pathsep.join(str(path) for path in paths if path),
        "PYTHONUNBUFFERED": "1",
        "HF_HUB_OFFLINE": "1",
    }


def with_kernels(tensors):
    """What the environment of a worker gains, or of any other process that loads the kernels."""
    variables = (
        plain() | {TENSORS: tensors} | ({} if INSTALLED else {"HEADWAY_CPU_ISA": "portable"})
    )
    variables["PYTHONPATH"] = f"{STAND_IN}{os.pathsep}{variables['PYTHONPATH']}"
    return variables | (builds.sanitizer_environment() if builds.emulated() else {})

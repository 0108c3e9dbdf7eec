import tomllib
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]


def test_headway_installs_beside_the_transformers_of_its_clients():
    """That lock holds transformers, and so versions that transformers accepts."""
    lines = (ROOT / "tests/interop/clients/requirements.txt").read_text().splitlines()
    locked = dict(line.split()[0].split("==") for line in lines if "==" in line)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    ours = {need.name: need.specifier for need in map(Requirement, project["dependencies"])}
    assert "transformers" in locked
    for name in ("huggingface-hub", "numpy", "safetensors", "tokenizers", "typer"):
        assert locked[name] in ours[name], name

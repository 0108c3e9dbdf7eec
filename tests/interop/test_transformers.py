"""Headway beside transformers, which is in the clients' own environment."""

import json
import subprocess
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.token_files import CASES

pytestmark = pytest.mark.interop

ROOT = Path(__file__).parents[2]
TOKENISE = """
from transformers import AutoTokenizer
results = {}
for name, (folder, text) in json.load(sys.stdin).items():
    tokenizer = AutoTokenizer.from_pretrained(folder)
    ids = tokenizer.encode(text)
    results[name] = ids, tokenizer.decode(ids, skip_special_tokens=True)
print(json.dumps(results))
"""


def ask(script, given=None):
    command = [ROOT / ".venv/clients/bin/python", "-c", f"import json, sys\n{script}"]
    env = {"HF_HUB_OFFLINE": "1"}
    return json.loads(subprocess.check_output(command, input=json.dumps(given).encode(), env=env))


def test_it_reads_token_files_as_the_cases_say(tmp_path):
    given = {
        name: (str(case.write(tmp_path / str(at))), case.text)
        for at, (name, case) in enumerate(CASES.items())
    }
    assert ask(TOKENISE, given) == {name: [case.ids, case.shown] for name, case in CASES.items()}


def test_it_accepts_the_versions_that_headway_pins():
    script = "from importlib.metadata import requires\nprint(json.dumps(requires('transformers')))"
    theirs = [need for need in map(Requirement, ask(script)) if not need.marker]
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    ours = [*map(Requirement, project["dependencies"])]
    pins = map(Requirement, (ROOT / "constraints.txt").read_text().splitlines())
    versions = {pin.name: next(iter(pin.specifier)).version for pin in pins}
    shared = {canonicalize_name(need.name) for need in theirs} & versions.keys()
    assert shared >= {"tokenizers", "huggingface-hub"}
    for need in [*theirs, *ours]:
        if (name := canonicalize_name(need.name)) in shared:
            assert versions[name] in need.specifier, need

"""Holds results to those that were recorded under the same version.

After raising a version, or adding a case, record anew and commit the files:

    RECORD_BITS=1 make test test-cuda ARGS="-k recorded_bits"
"""

import json
import os
from pathlib import Path

import pytest

FOLDER = Path(__file__).parent / "recorded"
HOW = "record anew, as tests/numerics/record.py says"


def read(name):
    path = FOLDER / f"{name}.json"
    return json.loads(path.read_text()) if path.exists() else {"version": 0, "results": {}}


def check(name, version, found):
    """`found` has every case. Recording never replaces a result of the same version."""
    record = read(name)
    if version < record["version"]:
        pytest.fail(f"{name} was recorded under version {record['version']}: it may only rise")
    if version == record["version"]:
        assert_same(record["results"], found, record["results"])
    wanted = {"version": version, "results": found}
    if os.environ.get("RECORD_BITS"):
        (FOLDER / f"{name}.json").write_text(json.dumps(wanted, indent=0, sort_keys=True) + "\n")
    elif record != wanted:
        pytest.fail(f"{name} has a new version or new cases: {HOW}", pytrace=False)


def assert_same(recorded, found, names):
    if changed := [name for name in names if found.get(name) != recorded.get(name)]:
        advice = f"If that is meant, raise the version in common/model/versions.py, and {HOW}."
        lines = [f"{len(changed)} of {len(names)} results have changed. {advice}", *changed[:20]]
        pytest.fail("\n".join(lines), pytrace=False)

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.tools import with_template

pytestmark = pytest.mark.interop

# Fuzzed values alone would nearly always stop at the name of the model.
HOOKS = """
import schemathesis

@schemathesis.hook
def before_call(context, case, kwargs):
    if isinstance(case.body, dict) and case.body.get("model") != "":
        case.body.pop("model", None)
"""


def test_no_request_from_the_openapi_schema_gets_a_5xx(cluster, tiny_model, tmp_path):
    model = with_template(tiny_model, tmp_path / "model", "hermes")
    front = cluster.serve(model, "--ranks", 1, "--max-model-len", 256).wait_ready()
    (tmp_path / "hooks.py").write_text(HOOKS)
    command = [Path(sys.executable).with_name("st"), "run", f"{front.url}/openapi.json"]
    command += ["--checks", "not_a_server_error", "--seed", "1", "--max-examples", "60"]
    command += ["--phases", "fuzzing", "--generation-database", "none", "--no-color"]
    env = {"SCHEMATHESIS_HOOKS": "hooks", "PYTHONPATH": str(tmp_path)}
    done = subprocess.run(
        command, cwd=tmp_path, env=env, capture_output=True, text=True, check=False
    )
    print(done.stdout, done.stderr)
    assert done.returncode == 0
    assert int(re.search(r"(\d+) generated", done.stdout)[1]) > 120
    assert front.total("request_duration_seconds_count") > 10, "few requests got as far as a rank"

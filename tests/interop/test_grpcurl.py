"""grpcurl needs nothing but an address."""

import json
import shutil
import subprocess

import pytest

pytestmark = pytest.mark.interop


def grpcurl(*arguments):
    assert shutil.which("grpcurl"), "this test needs grpcurl on the PATH"
    return subprocess.run(
        ["grpcurl", "-plaintext", *arguments], capture_output=True, text=True, check=False
    )


def test_list_describe_and_health(reference):
    assert "headway.v1.Inference" in grpcurl(reference.address, "list").stdout
    assert (
        "max_tokens" in grpcurl(reference.address, "describe", "headway.v1.GenerateRequest").stdout
    )
    assert '"SERVING"' in grpcurl(reference.address, "grpc.health.v1.Health/Check").stdout


def test_generate(reference):
    options = {"max_tokens": 5, "temperature": 0}
    call = (reference.address, "headway.v1.Inference/Generate")
    printed = grpcurl("-d", json.dumps({"prompt": "hello", **options}), *call).stdout
    responses = json.loads("[" + printed.replace("}\n{", "},{") + "]")
    expected = reference.client.complete("hello", **options)
    assert [token for r in responses for token in r["tokenIds"]] == list(expected.token_ids)
    assert responses[-1]["finishReason"] == "FINISH_REASON_LENGTH"
    assert "InvalidArgument" in grpcurl("-d", "{}", *call).stderr

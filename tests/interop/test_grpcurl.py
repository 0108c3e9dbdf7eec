"""grpcurl needs nothing but an address."""

import json
import os
import shutil
import subprocess

import pytest

from tests.support.certificates import issue
from tests.support.cluster import wait_until

pytestmark = [pytest.mark.interop, pytest.mark.conda]


def grpcurl(*arguments, transport=("-plaintext",)):
    assert shutil.which("grpcurl"), "this test needs grpcurl on the PATH"
    return subprocess.run(
        ["grpcurl", *transport, *arguments], capture_output=True, text=True, check=False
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


def test_with_tls_and_a_key(cluster, tiny_model, tmp_path):
    inner, public = issue(tmp_path / "mesh", "headway"), issue(tmp_path / "public", "127.0.0.1")
    (tmp_path / "key").write_text("s3cret\n")
    flags = ("--ranks", 1, "--api-key-file", tmp_path / "key", *public.public, *inner.mesh)
    front = cluster.serve(tiny_model, *flags)
    wait_until(lambda: "Headway is ready" in front.service.output)

    def generate(*options, transport=("-cacert", public.ca)):
        call = (
            "-d",
            '{"prompt": "x", "max_tokens": 1}',
            front.address,
            "headway.v1.Inference/Generate",
        )
        return grpcurl(*options, *call, transport=transport)

    key = ("-H", "Authorization: Bearer s3cret")
    assert "finishReason" in generate(*key).stdout
    assert "Unauthenticated" in generate().stderr
    assert "Unauthenticated" in generate("-H", "Authorization: Bearer wrong").stderr
    assert generate(*key, transport=("-plaintext", "-connect-timeout", "2")).returncode

    scheduler = (f"127.0.0.1:{front.schedulers[0]}", "list")
    trusting = ("-cacert", inner.ca, "-authority", "headway", "-connect-timeout", "2")
    listed = grpcurl("-cert", inner.cert, "-key", inner.key, *scheduler, transport=trusting)
    assert "headway.v1.Scheduler" in listed.stdout
    assert grpcurl(*scheduler, transport=trusting).returncode


def test_with_a_key_and_no_tls_and_vllms_service(cluster, tiny_model, reference):
    env = os.environ | {"HEADWAY_API_KEY": "s3cret"}
    front = cluster.router(tiny_model, reference.schedulers, env=env).wait_ready()
    call = (front.address, "vllm.grpc.engine.VllmEngine/GetModelInfo")
    assert '"vocabSize": 259' in grpcurl("-H", "Authorization: Bearer s3cret", *call).stdout
    assert "Unauthenticated" in grpcurl(*call).stderr

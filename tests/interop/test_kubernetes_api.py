"""A real API server judges the manifests."""

import copy
import json
import os
import subprocess

import pytest

from tests.support.certificates import issue
from tests.support.cluster import wait_until
from tests.support.manifests import OVERLAYS, compose, pod_template, program, render

pytestmark = [pytest.mark.interop, pytest.mark.conda]

NAMES = sorted(path.name for path in OVERLAYS.iterdir())
CUSTOM = {"LeaderWorkerSet", "PodMonitor"}


@pytest.fixture(scope="module")
def kubectl(shared_cluster, tmp_path_factory):
    root = tmp_path_factory.mktemp("kubernetes")
    keys, (store, peer, api) = (
        issue(root / "keys", "127.0.0.1"),
        [shared_cluster.address() for _ in range(3)],
    )
    (root / "tokens").write_text("token,admin,admin,system:masters\n")
    shared_cluster.run(
        "etcd",
        *(program("etcd"), f"--data-dir={root / 'etcd'}", "--log-level=error"),
        *(f"--listen-client-urls=http://{store}", f"--advertise-client-urls=http://{store}"),
        *(f"--listen-peer-urls=http://{peer}", f"--initial-advertise-peer-urls=http://{peer}"),
        f"--initial-cluster=default=http://{peer}",
    )
    server = shared_cluster.run(
        "api",
        *(program("kube-apiserver"), f"--etcd-servers=http://{store}", "--bind-address=127.0.0.1"),
        *("--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"),
        *(f"--secure-port={api.rpartition(':')[2]}", f"--token-auth-file={root / 'tokens'}"),
        *(f"--tls-cert-file={keys.cert}", f"--tls-private-key-file={keys.key}"),
        *(
            f"--service-account-key-file={keys.key}",
            f"--service-account-signing-key-file={keys.key}",
        ),
        *("--service-account-issuer=test", "--service-cluster-ip-range=10.96.0.0/24"),
    )

    def kubectl(*arguments, objects=()):
        command = [program("kubectl"), f"--server=https://{api}", "--token=token"]
        command += [
            f"--certificate-authority={keys.ca}",
            f"--cache-dir={root}",
            "--namespace=strict",
        ]
        listed = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
        env = {"KUBECONFIG": os.devnull}
        return subprocess.run(
            [*command, *arguments],
            input=listed,
            capture_output=True,
            text=True,
            env=env,
            check=False,
        )

    def ready():
        assert server.process.poll() is None, server.output
        return not kubectl("get", "--raw=/readyz").returncode

    wait_until(ready, "the API server")
    labels = [f"pod-security.kubernetes.io/{mode}=restricted" for mode in ("enforce", "warn")]
    for arguments in (
        ("create", "namespace", "strict"),
        ("label", "namespace", "strict", *labels),
        ("create", "serviceaccount", "default"),
    ):
        kubectl(*arguments).check_returncode()
    return kubectl


def complaints(kubectl, objects):
    flags = ("--dry-run=server", "--validate=strict", "--warnings-as-errors")
    done = kubectl("apply", *flags, "--filename=-", objects=objects)
    assert done.returncode or done.stdout.count("created") == len(objects)
    return done.stderr


def pods(objects):
    """Pod security is enforced on pods alone, and no controller runs here to make them."""
    for resource in objects:
        if template := copy.deepcopy(pod_template(resource)):
            for claim in resource["spec"].get("volumeClaimTemplates", ()):
                volume = claim["metadata"] | {"persistentVolumeClaim": {"claimName": "claim"}}
                template["spec"]["volumes"].append(
                    {key: volume[key] for key in ("name", "persistentVolumeClaim")}
                )
            template["metadata"]["name"] = resource["metadata"]["name"]
            yield {"apiVersion": "v1", "kind": "Pod"} | template


@pytest.mark.parametrize("overlay", NAMES)
def test_an_overlay_is_accepted(kubectl, overlay):
    objects = render(OVERLAYS / overlay)
    built_in = [resource for resource in objects if resource["kind"] not in CUSTOM]
    made = list(pods(objects))
    assert len(made) >= (1 if overlay.endswith("-host") else 2)
    assert complaints(kubectl, built_in + made) == ""
    assert {c["image"] for pod in made for c in pod["spec"]["containers"]} == {
        "headway:gpu" if overlay.startswith("gpu") else "headway:cpu"
    }
    for container in (c for pod in made for c in pod["spec"]["containers"]):
        hides_gpus = {"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"} in container.get("env", ())
        assert hides_gpus == (container["name"] in ("router", "scheduler"))


@pytest.mark.parametrize("overlay", NAMES)
def test_no_pod_starts_without_its_secrets_or_gets_those_of_others(overlay):
    for pod in pods(render(OVERLAYS / overlay)):
        mounted = [volume["secret"] for volume in pod["spec"]["volumes"] if "secret" in volume]
        assert not any(secret.get("optional") for secret in mounted)
        for container in pod["spec"]["containers"]:
            assert all("secretRef" not in source for source in container["envFrom"])
            env = {entry["name"]: entry for entry in container["env"]}
            is_public = container["name"] in ("router", "mesh")
            assert ("HEADWAY_API_KEY_FILE" in env) == bool(mounted) == is_public
            source = env["HEADWAY_MESH_SECRET"]["valueFrom"]["secretKeyRef"]
            assert source.get("optional", False) == (container["name"] == "mesh")


@pytest.mark.parametrize("overlay", NAMES)
def test_the_components_are_accepted(kubectl, tmp_path, overlay):
    names = ["mesh-tls", "kv-store", "tenants", *["monitoring"] * (overlay != "leaderworkerset")]
    compose(tmp_path, overlay, names)
    objects = [resource for resource in render(tmp_path) if resource["kind"] not in CUSTOM]
    made = list(pods(objects))
    assert complaints(kubectl, objects + made) == ""
    [config] = [o["metadata"]["name"] for o in objects if o["kind"] == "ConfigMap"]
    for container in (c for pod in made for c in pod["spec"]["containers"]):
        assert "/mesh-tls" in [mount["mountPath"] for mount in container["volumeMounts"]]
        assert container["envFrom"][0] == {"configMapRef": {"name": config}}
        mounts = [mount["mountPath"] for mount in container["volumeMounts"]]
        assert ("/kv-store" in mounts) == (container["name"] in ("worker", "mesh"))


def test_the_server_does_refuse(kubectl):
    pod = next(pods(render(OVERLAYS / "cpu")))
    assert "unknown field" in complaints(kubectl, [pod | {"spec": pod["spec"] | {"tpyo": 1}}])
    del pod["spec"]["securityContext"]
    assert "restricted" in complaints(kubectl, [pod])

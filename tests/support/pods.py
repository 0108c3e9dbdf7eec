"""Runs an overlay's containers on this host. Each pod gets a loopback address of its own."""

import os
import re
from types import SimpleNamespace

import grpc
import httpx

from headway import Client
from headway.v1.scheduler_pb2_grpc import SchedulerStub
from tests.support.cluster import HTTP, bits, wait_until
from tests.support.manifests import compose, pod_template, render

LWS = "leaderworkerset.sigs.k8s.io"
KEYS = {"HEADWAY_API_KEY": "old-key\nnew-key\n"}
TENANTS = {"tenants.toml": '[tenants.search]\nkeys = ["new-key"]\n'}
MESH_SECRET = {"HEADWAY_MESH_SECRET": "between the pods"}


def create_pods(objects):
    """As the controllers would name and label them. A LeaderWorkerSet gets one group."""
    pods = []
    for resource in objects:
        if not (template := pod_template(resource)):
            continue
        name, spec = resource["metadata"]["name"], resource["spec"]
        size = spec.get("leaderWorkerTemplate", {}).get("size") or spec["replicas"]
        subnet = f"127.{os.getpid() % 250 + 1}.{len(pods) + 1}."
        for index in range(size):
            pod = SimpleNamespace(spec=template["spec"], ip=f"{subnet}1{index}", subnet=subnet)
            pod.labels, pod.annotations = dict(template["metadata"]["labels"]), {}
            pod.name, pod.service = f"{name}-{index}", spec.get("serviceName")
            if resource["kind"] == "StatefulSet":
                pod.labels["apps.kubernetes.io/pod-index"] = str(index)
            elif resource["kind"] == "LeaderWorkerSet":
                pod.name, pod.service = f"{name}-0-{index}" if index else f"{name}-0", name
                pod.labels |= {f"{LWS}/group-index": "0", f"{LWS}/worker-index": str(index)}
                pod.annotations[f"{LWS}/size"] = str(size)
            pods.append(pod)
    return pods


def dns(objects, pods):
    """What each HOST:PORT in the cluster becomes here."""
    selectors = {o["metadata"]["name"]: {} for o in objects if o["kind"] == "LeaderWorkerSet"}
    for service in (o for o in objects if o["kind"] == "Service"):
        if (
            service["spec"].get("clusterIP") == "None"
            and service["spec"]["publishNotReadyAddresses"]
        ):
            selectors[service["metadata"]["name"]] = service["spec"]["selector"]
    names = {}
    for service, selector in selectors.items():
        chosen = [pod for pod in pods if selector.items() <= pod.labels.items()]
        names[service] = [pod.ip for pod in chosen]
        for pod in (pod for pod in chosen if pod.service == service):
            names[f"{pod.name}.{service}"] = [pod.ip]
            names.setdefault(
                re.sub(r"\d+$", "{rank}", pod.name) + f".{service}", [pod.subnet + "1{rank}"]
            )
    return names


def mount_secret(container, pod, secret, folder):
    """Writes the files of its Secret's volume. Returns where each lies here, by its path there."""
    volumes = {volume["name"]: volume.get("secret") for volume in pod.spec["volumes"]}
    files = {}
    for mount in container.get("volumeMounts", ()):
        if volume := volumes.get(mount["name"]):
            assert volume["secretName"] == "headway-secrets" and "subPath" not in mount
            for item in volume["items"]:
                (folder / item["path"]).write_text(secret[item["key"]])
                files[f"{mount['mountPath']}/{item['path']}"] = str(folder / item["path"])
    return files


def start(launch, container, pod, config, names, secret, folder):
    env, files = dict(config), mount_secret(container, pod, secret, folder)
    for entry in container.get("env", ()):
        if field := entry.get("valueFrom", {}).get("fieldRef", {}).get("fieldPath"):
            kind, key = re.fullmatch(r"metadata\.(\w+)\['(.+)'\]", field).groups()
            entry = {"name": entry["name"], "value": getattr(pod, kind)[key]}
        elif source := entry.get("valueFrom", {}).get("secretKeyRef"):
            if source.get("optional") and source["key"] not in secret:
                continue
            entry = {"name": entry["name"], "value": secret[source["key"]]}
        env[entry["name"]] = files.get(entry["value"], entry["value"])
    assert env["HEADWAY_HOST"] == "0.0.0.0"
    env["HEADWAY_HOST"] = pod.ip
    names = names | {"127.0.0.1": [pod.ip]}

    def localise(word):
        word = re.sub(r"\$\((\w+)\)", lambda match: env[match[1]], word)
        return re.sub(
            r"([^,]+):(\d+)", lambda m: ",".join(f"{ip}:{m[2]}" for ip in names[m[1]]), word
        )

    words = [*container["command"], *container["args"]]
    return launch(container["name"], [*map(localise, words)], env)


def passes(probe, container, pod):
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    url = f"http://{pod.ip}:{ports[probe['httpGet']['port']]}{probe['httpGet']['path']}"
    try:
        return HTTP.get(url).status_code == 200
    except httpx.TransportError:
        return False


def serve_and_check(overlay, model, reference, launch, folder, *, tenants=False):
    """`launch(name, command, env)` starts a container, which must be able to read `folder`.
    Returns them once they have served."""
    objects = render(compose(folder, overlay, ["tenants"] * tenants))
    [config] = [
        o["data"] | {"HEADWAY_MODEL": str(model)} for o in objects if o["kind"] == "ConfigMap"
    ]
    pods = create_pods(objects)
    containers = [(container, pod) for pod in pods for container in pod.spec["containers"]]
    secret = (TENANTS if tenants else KEYS) | ({} if overlay.endswith("-host") else MESH_SECRET)
    names = dns(objects, pods)
    services = [start(launch, *both, config, names, secret, folder) for both in containers]

    def all_pass(kind):
        assert not [service.output for service in services if service.process.poll() is not None]
        return all(passes(container[kind], container, pod) for container, pod in containers)

    for kind in ("startupProbe", "readinessProbe", "livenessProbe"):
        wait_until(lambda: all_pass(kind), kind)  # noqa: B023
    ranks = len(pods) - 2 or 2  # A pod that is a whole mesh has two.
    options = {"max_tokens": 9, "seed": 1, "logprobs": 1, "ignore_eos": True}
    for router in (pod for container, pod in containers if container["name"] in ("router", "mesh")):

        def metrics(ip=router.ip):
            return HTTP.get(f"http://{ip}:8000/metrics").text

        wait_until(lambda: len(re.findall(r"rank_ready{.*} 1", metrics())) == ranks)
        assert HTTP.get(f"http://{router.ip}:8000/v1/models").status_code == 401
        with Client(f"{router.ip}:50051", api_key="new-key") as client:
            assert bits(client.complete("hello", **options)) == bits(
                reference.client.complete("hello", **options)
            )
        moved = re.search(r'kv_transfer_bytes_total{group="decode".*} [1-9]', metrics())
        assert bool(moved) == (overlay == "disaggregated")
    for container, pod in containers:
        if container["name"] == "scheduler":
            with grpc.insecure_channel(f"{pod.ip}:50100") as channel:
                assert SchedulerStub(channel).Serve(iter(())).code().name == "UNAUTHENTICATED"
    return services

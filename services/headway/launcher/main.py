"""`headway serve`: checks what it can up front, then starts the services and watches them."""

import asyncio
from dataclasses import replace
from pathlib import Path
from typing import Any

from headway.common.errors import HeadwayError
from headway.common.model import file_digests, model_files
from headway.common.network import rpc
from headway.engine.memory import plan_memory
from headway.engine.settings import check_exchange
from headway.launcher.child import Child
from headway.launcher.display import Display, how_to_call
from headway.launcher.layout import check_shape, plan_layout
from headway.launcher.picks import explain
from headway.launcher.plan import Ports, Service, plan_services, share_host, survey
from headway.launcher.served_model import ServedModel
from headway.launcher.settings import Settings, Shape
from headway.launcher.supervisor import Supervisor
from headway.models.loading.source import ModelConfig, ModelSource
from headway.router.api.security import Security


def serve(model: str, tokenizer: Path | None, shape: Shape, settings: Settings) -> None:
    listening = settings.listening
    if listening.grpc_port == listening.http_port != 0:
        raise HeadwayError(f"--grpc-port and --http-port are both {listening.grpc_port}")
    # A bad key or certificate is then one line before a download, not one from each child after.
    rpc.Network(settings.links)
    security = Security(listening)
    display = Display()
    ports = Ports()
    check_shape(shape)
    check_exchange(settings.compute, settings.links)
    host = survey(settings.compute)
    listening = replace(
        listening,
        grpc_port=ports.take(listening.host, listening.grpc_port),
        http_port=ports.take(listening.host, listening.http_port),
    )
    folder = model_files.fetch(model, weights=False)
    spec = ModelConfig(folder).spec
    layout = plan_layout(shape, host, spec, settings.compute, settings.scheduling.max_model_len)
    sizes = [group.size for group in layout.groups]
    compute = share_host(spec, sizes, settings.compute)
    if host.gpus:  # It refuses what no empty card could hold. Only a worker can tell what is free.
        plan_memory(spec, min(sizes), compute, max(host.gpus))
    needs_weights = compute.device != "emulated" and compute.load_format != "dummy"
    if needs_weights and Path(model).is_dir():
        ModelSource(folder)  # A folder that cannot be served then gives only its error.
    for line in explain(host, layout, spec, settings.compute, compute, settings.scheduling):
        display.say(line)
    if needs_weights:
        _fetch_weights(model, folder.name, display)

    names = settings.presenting.served_model_name or model
    presenting = replace(settings.presenting, served_model_name=names)
    settings = replace(settings, listening=listening, presenting=presenting, compute=compute)
    services = plan_services(folder, tokenizer, layout.groups, settings, ports)
    supervisor = Supervisor(shape.max_restarts, display.say, ServedModel(folder, compute))

    def on_event(service: Service, event: dict[str, Any]) -> None:
        if supervisor.has_served:
            return
        if event["event"] == "loading":
            display.loading(service.name, event["done"], event["total"])
        elif event["event"] == "ranks" and event["ready"] == sum(sizes):
            supervisor.has_served = True
            display.stop_loading()
            print(how_to_call(names, listening, security, event["context"]), flush=True)

    liveness = settings.links.liveness_seconds
    *ranks, router = [Child(service, liveness, on_event, display.say) for service in services]
    if compute.device != "emulated":
        display.start_loading([s.name for s in services if s.arguments[0] == "worker"], spec.layers)
    try:
        asyncio.run(supervisor.run(router, ranks))
    finally:
        display.stop_loading()


def _fetch_weights(model: str, commit: str, display: Display) -> None:
    """Into the folder that the children get, so that none of them asks the hub, at any restart."""
    if not Path(model).is_dir():
        display.say(f"Fetching {model} at commit {commit}, unless it is in the cache")
    # A bad checkpoint is then one line, and not one from each worker.
    source = ModelSource(model_files.fetch(model, weights=True))
    if any(map(file_digests.is_slow, source.files)):
        display.say("Hashing the checkpoint, which is done once")
        source.tensors.pin()  # Or every worker would.

"""`headway serve`: checks what it can up front, then starts the services and watches them."""

import asyncio
import dataclasses
import signal
from pathlib import Path
from typing import Any

from headway.common import model_files
from headway.common.errors import HeadwayError
from headway.launcher.child import Child
from headway.launcher.display import Display, how_to_call
from headway.launcher.plan import Ports, Service, group_sizes, plan_services, share_host
from headway.launcher.settings import Shape
from headway.models.source import ModelConfig, ModelSource
from headway.router.settings import Listening
from headway.scheduler.settings import Scheduling
from headway.worker.settings import Compute


def serve(
    model: str, shape: Shape, listening: Listening, scheduling: Scheduling, compute: Compute
) -> None:
    if listening.grpc_port == listening.http_port != 0:
        raise HeadwayError(f"--grpc-port and --http-port are both {listening.grpc_port}")
    display, ports, sizes = Display(), Ports(), group_sizes(shape)
    listening = dataclasses.replace(
        listening,
        grpc_port=ports.take(listening.host, listening.grpc_port),
        http_port=ports.take(listening.host, listening.http_port),
    )
    spec = ModelConfig(model_files.fetch(model, weights=False)).spec
    compute = share_host(spec, sizes, compute)
    if not Path(model).is_dir():
        display.say(f"Fetching {model}, unless it is in the Hugging Face cache")
    folder = model_files.fetch(model, weights=True)
    ModelSource(folder)  # A bad checkpoint is then one line, and not one from each worker.

    services = plan_services(folder, sizes, listening, scheduling, compute, ports)
    announced = False

    def on_event(service: Service, event: dict[str, Any]) -> None:
        nonlocal announced
        if event["event"] == "loading":
            display.loading(service.name, event["done"], event["total"])
        elif event["event"] == "ranks" and event["ready"] == sum(sizes) and not announced:
            announced = True
            display.stop_loading()
            print(how_to_call(model, listening, event["context"]), flush=True)

    display.start_loading([s.name for s in services if s.arguments[0] == "worker"], spec.layers)
    try:
        asyncio.run(_supervise([Child(service, on_event, display.say) for service in services]))
    finally:
        display.stop_loading()


async def _supervise(children: list[Child]) -> None:
    """Returns on SIGINT or SIGTERM, and raises when a child ends. Either way, all are stopped."""
    stopping = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    runs = {asyncio.create_task(child.run()): child for child in children}
    tasks: list[asyncio.Task[Any]] = [*runs, asyncio.create_task(stopping.wait())]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for run, child in runs.items():
            if run.done() and not stopping.is_set():
                raise HeadwayError(f"the {child.service.name} stopped: {run.result()}")
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

"""The `headway` command. Each subcommand imports only what it runs."""

import asyncio
import dataclasses
import inspect
import os
import signal
import sys
import traceback
from collections.abc import Callable
from importlib.metadata import version
from typing import Annotated, Any

import typer

from headway.client import DEFAULT_ADDRESS, Client
from headway.common.errors import HeadwayError, RequestError
from headway.common.model_files import DEFAULT_MODEL
from headway.common.options import PREFIX, flag, variable
from headway.common.process import report, start_service
from headway.common.settings import Links
from headway.launcher.settings import Shape
from headway.router.settings import Discovery, Listening, Routing
from headway.scheduler.settings import SchedulerPlace, Scheduling
from headway.v1.common_pb2 import FINISH_REASON_LENGTH
from headway.worker.settings import Compute, WorkerPlace

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Model = Annotated[
    str, typer.Argument(help="A Hugging Face name, or a folder.", envvar=variable("model"))
]

_variables = {variable("model")}  # Of the environment, which set flags.


def command(function: Callable[..., None]) -> None:
    """Adds a subcommand. A settings dataclass among its parameters becomes a flag a field."""
    parameters = []
    settings: dict[str, Any] = {}
    for parameter in inspect.signature(function).parameters.values():
        if not dataclasses.is_dataclass(parameter.annotation):
            parameters.append(parameter.replace(kind=parameter.KEYWORD_ONLY))
            continue
        settings[parameter.name] = parameter.annotation
        for field in dataclasses.fields(parameter.annotation):
            _variables.add(name := variable(field.name))
            option = typer.Option(
                flag(field.name), envvar=name, show_envvar=False, **field.metadata
            )
            annotation = Annotated[field.type, option]  # type: ignore[name-defined]
            parameters.append(
                inspect.Parameter(
                    field.name, parameter.KEYWORD_ONLY, default=field.default, annotation=annotation
                )
            )

    def run(**values: Any) -> None:
        gathered = {
            name: kind(**{field.name: values.pop(field.name) for field in dataclasses.fields(kind)})
            for name, kind in settings.items()
        }
        function(**gathered, **values)

    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    app.command(function.__name__, help=function.__doc__)(run)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"headway {version('headway')}")
        raise typer.Exit


@app.callback()
def headway(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Serve Mixture-of-Experts language models.

    A service's flags can also be set in the environment: HEADWAY_MAX_QUEUE is --max-queue.
    """


@command
def serve(
    shape: Shape,
    listening: Listening,
    routing: Routing,
    scheduling: Scheduling,
    compute: Compute,
    links: Links,
    model: Model = DEFAULT_MODEL,
) -> None:
    """Start a router, and a scheduler and a worker for each rank."""
    from headway.launcher import main, plan

    for name in _variables:  # The children get their settings as flags, and each its own port.
        os.environ.pop(name, None)
    main.serve(model, shape, plan.Settings(listening, routing, scheduling, compute, links))


@command
def router(
    listening: Listening,
    discovery: Discovery,
    routing: Routing,
    links: Links,
    model: Model = DEFAULT_MODEL,
) -> None:
    """Run one router. It reads only the model's tokenizer and config."""
    start_service("router")
    from headway.router import main

    asyncio.run(main.run(model, listening, discovery, routing, links))


@command
def scheduler(place: SchedulerPlace, scheduling: Scheduling, links: Links) -> None:
    """Run one rank's scheduler."""
    start_service(f"scheduler {place.rank}")
    from headway.scheduler import main

    asyncio.run(main.run(place, scheduling, links))


@command
def worker(
    place: WorkerPlace, compute: Compute, links: Links, model: Model = DEFAULT_MODEL
) -> None:
    """Run one rank's worker."""
    start_service(f"worker {place.rank}")
    from headway.worker import main

    main.run(model, place, compute, links)
    os._exit(0)  # gRPC's stream threads would keep the process alive.


@command
def generate(
    prompt: Annotated[str, typer.Argument(help="The text to continue.")],
    address: Annotated[
        str, typer.Option(help="The router.", metavar="HOST:PORT")
    ] = DEFAULT_ADDRESS,
    max_tokens: Annotated[int, typer.Option(help="The most tokens to generate.")] = 256,
    temperature: Annotated[float, typer.Option(help="0 is greedy.")] = 1.0,
    seed: Annotated[int | None, typer.Option(help="Makes the result repeatable.")] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Send PROMPT as a user's message.")] = False,
) -> None:
    """Stream a completion to standard output."""
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # End quietly under `| head`.
    with Client(address) as client:
        try:
            for response in client.generate(
                [{"role": "user", "content": prompt}] if chat else prompt,
                max_tokens=max_tokens,
                temperature=temperature,
                seed=seed,
            ):
                print(response.text, end="", flush=True)
        except RequestError as error:
            if "failed to connect" in error.message or "errors resolving" in error.message:
                raise HeadwayError(
                    f"nothing answers at {address}: is `headway serve` running?"
                ) from None
            raise HeadwayError(str(error)) from None
        except ValueError as error:
            raise HeadwayError(f"cannot send this request: {error}") from None
    if sys.stdout.isatty():
        print()
        if response.finish_reason == FINISH_REASON_LENGTH:
            print(f"[stopped at --max-tokens {max_tokens}]", file=sys.stderr)


def main() -> None:
    for name, value in list(os.environ.items()):
        # Kubernetes sets HEADWAY_GRPC_PORT=tcp://... wherever a Service is named headway-grpc.
        if name.startswith(PREFIX) and value.startswith(("tcp://", "udp://", "sctp://")):
            del os.environ[name]
    try:
        app(prog_name="headway")
    except HeadwayError as error:
        if not report("error", message=str(error)):
            print(f"headway: {error}", file=sys.stderr, flush=True)
        sys.stdout.flush()
        os._exit(1)  # gRPC's stream threads would keep the process alive.
    except Exception:
        traceback.print_exc()
        os._exit(1)

"""The `headway` command. Each subcommand imports only what it runs."""

import dataclasses
import os
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from importlib.metadata import version
from inspect import Parameter, Signature, signature
from typing import Annotated, Any

import typer

from headway.bench.settings import Reporting, Target, Traffic
from headway.common.errors import HeadwayError
from headway.common.model.model_files import DEFAULT_MODEL, choose_files
from headway.common.network.reloading import reload_on_sighup
from headway.common.network.settings import Fetching, Links, Observing
from headway.common.options import PREFIX, flag, one_line, variable
from headway.common.service.logs import Fields, start_log
from headway.common.service.process import follow_launcher, importing, report
from headway.common.service.tracing import Tracer
from headway.common.steps.cost import StepCost
from headway.engine.settings import Compute
from headway.flags import Command, context_length
from headway.launcher.settings import Settings, Shape
from headway.router.settings import Discovery, Listening, Presenting, Routing
from headway.scheduler.settings import SchedulerPlace, Scheduling
from headway.simulator.settings import Simulating
from headway.terminal.settings import Calling, Watching
from headway.worker.settings import Storing, WorkerPlace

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
    parameters: list[Parameter] = []
    settings: dict[str, Any] = {}
    for parameter in signature(function).parameters.values():
        if dataclasses.is_dataclass(parameter.annotation):
            settings[parameter.name] = parameter.annotation
            parameters += _flags(parameter.annotation)
        else:
            parameters.append(parameter.replace(kind=parameter.KEYWORD_ONLY))

    def run(**values: Any) -> None:
        if "model" in values:
            one_line(values["model"], "MODEL", "FILE")
        gathered = {name: _gather(kind, values) for name, kind in settings.items()}
        function(**gathered, **values)

    run.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    app.command(function.__name__, cls=Command, help=function.__doc__)(run)


def _flags(kind: Any) -> Iterator[Parameter]:
    """One for each field of a settings dataclass, which may hold others."""
    for field in dataclasses.fields(kind):
        if dataclasses.is_dataclass(field.type):
            yield from _flags(field.type)
            continue
        typed = Annotated[field.type, _option(kind, field)]  # type: ignore[name-defined]
        yield Parameter(field.name, Parameter.KEYWORD_ONLY, default=field.default, annotation=typed)


def _option(kind: Any, field: dataclasses.Field[Any]) -> Any:
    """Two flags also take what vLLM's do."""
    names, details = [field.name], dict(field.metadata)
    if (kind, field.name) == (Listening, "http_port"):
        names.append("port")
    if field.name == "max_model_len":
        details = {"help": details["help"], "parser": context_length, "metavar": "N|8k|8K|auto"}
    _variables.update(variables := [*map(variable, names)])
    return typer.Option(*map(flag, names), envvar=variables, show_envvar=False, **details)


def _gather(kind: Any, values: dict[str, Any]) -> Any:
    """Takes the fields of a settings dataclass out of `values`."""
    fields = {}
    for field in dataclasses.fields(kind):
        is_nested = dataclasses.is_dataclass(field.type)
        value = _gather(field.type, values) if is_nested else values.pop(field.name)
        if isinstance(value, str):
            value = one_line(value, flag(field.name), field.metadata.get("metavar", ""))
        fields[field.name] = value
    return kind(**fields)


def _start(observing: Observing, place: Fields) -> Tracer:
    start_log(place, as_json=observing.log_format == "json", requests=observing.log_requests)
    # Until a service can drain. A container's first process gets no default for a signal.
    signal.signal(signal.SIGTERM, lambda number, _: os._exit(128 + number))
    reload_on_sighup()
    follow_launcher()
    return Tracer(observing.otlp_endpoint, place)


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
    fetching: Fetching, shape: Shape, settings: Settings, model: Model = DEFAULT_MODEL
) -> None:
    """Start a router, and a scheduler and a worker for each rank."""
    from headway.launcher import main

    for name in _variables:  # The children get their settings as flags, and each its own port.
        os.environ.pop(name, None)
    tokenizer = choose_files(model, fetching.revision, fetching.tokenizer)
    main.serve(model, tokenizer, shape, settings)


@command
def router(
    fetching: Fetching,
    listening: Listening,
    presenting: Presenting,
    discovery: Discovery,
    routing: Routing,
    links: Links,
    observing: Observing,
    model: Model = DEFAULT_MODEL,
) -> None:
    """Run one router. It reads only the model's tokenizer and config."""
    tracer = _start(observing, {"service": "router"})
    choose_files(model, fetching.revision, fetching.tokenizer)
    with importing():
        import uvloop

        from headway.router import main

    uvloop.run(main.run(model, listening, presenting, discovery, routing, links, tracer))
    tracer.flush()


@command
def scheduler(
    place: SchedulerPlace, scheduling: Scheduling, links: Links, observing: Observing
) -> None:
    """Run one rank's scheduler."""
    tracer = _start(observing, {"service": "scheduler", "group": place.group, "rank": place.rank})
    import uvloop

    from headway.scheduler import main

    uvloop.run(main.run(place, scheduling, links, tracer))
    tracer.flush()


@command
def worker(
    fetching: Fetching,
    place: WorkerPlace,
    compute: Compute,
    storing: Storing,
    cost: StepCost,
    links: Links,
    observing: Observing,
    model: Model = DEFAULT_MODEL,
) -> None:
    """Run one rank's worker."""
    observing = dataclasses.replace(observing, otlp_endpoint=None)  # Its scheduler has the spans.
    _start(observing, {"service": "worker", "group": place.group, "rank": place.rank})
    choose_files(model, fetching.revision, fetching.tokenizer)
    from headway.worker import main

    main.run(model, place, compute, storing, cost, links)
    os._exit(0)  # gRPC's stream threads would keep the process alive.


@command
def generate(
    calling: Calling,
    prompt: Annotated[str, typer.Argument(help="The text to continue.")],
    max_tokens: Annotated[int, typer.Option(help="The most tokens to generate.")] = 256,
    chat: Annotated[bool, typer.Option("--chat", help="Send PROMPT as a user's message.")] = False,
) -> None:
    """Stream a completion to standard output."""
    from headway.terminal import talk

    talk.generate(calling, [{"role": "user", "content": prompt}] if chat else prompt, max_tokens)


@command
def chat(
    calling: Calling,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    max_tokens: Annotated[int | None, typer.Option(help="The most tokens of an answer.")] = None,
) -> None:
    """Chat in the terminal, and see how fast each answer came."""
    from headway.terminal import talk

    talk.chat(calling, system, max_tokens)


@command
def top(watching: Watching) -> None:
    """Watch every rank's queue, batches and KV use, and the time to first token."""
    from headway.terminal import top

    top.top(watching)


@command
def bench(traffic: Traffic, target: Target, reporting: Reporting) -> None:
    """Load Headway, or any OpenAI-compatible server, and measure latency and throughput."""
    from headway.bench import main

    main.bench(traffic, target, reporting)


@command
def simulate(
    traffic: Traffic, simulating: Simulating, scheduling: Scheduling, reporting: Reporting
) -> None:
    """Predict how a mesh of any size would serve some traffic, without a model."""
    from headway.simulator import main

    main.simulate(traffic, simulating, scheduling, reporting)


@command
def doctor(
    gpu: Annotated[int | None, typer.Option(help="The GPU to check.", min=0)] = None,
) -> None:
    """Check the install, and every kernel that a worker on this machine could use."""
    from headway.doctor import main

    main.run(gpu)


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

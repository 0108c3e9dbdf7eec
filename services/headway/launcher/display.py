"""What `headway serve` shows: progress, its children's warnings, and how to call the mesh."""

import shlex
import sys

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TimeElapsedColumn

from headway.client import DEFAULT_ADDRESS
from headway.common.network.addresses import LOOPBACK, join_address
from headway.common.options import API_KEY
from headway.router.api.security import Security
from headway.router.settings import Listening


class Display:
    """On standard error: bars on a terminal, and a line for each quarter anywhere else."""

    def __init__(self) -> None:
        self._console = Console(
            stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True
        )
        self._bars = Progress(
            "{task.description}",
            BarColumn(),
            MofNCompleteColumn(),
            "layers",
            TimeElapsedColumn(),
            console=self._console,
            disable=not self._console.is_terminal,
        )
        self._tasks: dict[str, TaskID] = {}

    def say(self, line: str) -> None:
        self._console.print(line)

    def start_loading(self, workers: list[str], layers: int) -> None:
        self._tasks = {
            name: self._bars.add_task(f"Loading the {name}", total=layers) for name in workers
        }
        self._bars.start()

    def loading(self, worker: str, done: int, total: int) -> None:
        self._bars.update(self._tasks[worker], completed=done)
        if not self._console.is_terminal and 4 * done // total > 4 * (done - 1) // total:
            self.say(f"Loading the {worker}: {done}/{total} layers")

    def stop_loading(self) -> None:
        if self._bars.live.is_started:
            self._bars.stop()


def how_to_call(names: str, listening: Listening, security: Security, context: int) -> str:
    host = {"0.0.0.0": LOOPBACK, "::": "::1"}.get(listening.host, listening.host)
    grpc, http = join_address(host, listening.grpc_port), join_address(host, listening.http_port)
    command = (
        f"{sys.executable} -m headway" if sys.argv[0].endswith(".py") else shlex.quote(sys.argv[0])
    )
    flags = "" if grpc == DEFAULT_ADDRESS else f" --address {grpc}"
    flags += " --tls" if security.identity else ""
    plain, url = ("", f"https://{http}") if security.identity else (" -plaintext", f"http://{http}")
    key = f' -H "Authorization: Bearer ${API_KEY}"' if security.tenants.have_keys else ""
    watch = "" if url == "http://127.0.0.1:8000" else f" --url {url}"
    request = '{"prompt": "The capital of France is", "max_tokens": 16}'
    return f"""
Headway is ready: {names}, with a context of {context:,} tokens. Try:

  {command} chat{flags}
  {command} generate --chat "Why do buses arrive in bunches?"{flags}
  {command} top{watch}
  curl{key} -d '{request}' {url}/v1/completions
  grpcurl{plain}{key} -d '{request}' {grpc} headway.v1.Inference/Generate

OpenAI clients: {url}/v1. Metrics: {url}/metrics. Ctrl-C stops it.
"""

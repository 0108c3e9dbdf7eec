"""Starts real Headway processes on loopback, and watches them as an operator would."""

import contextlib
import signal
import subprocess
import sys
import time
import urllib.error
import urllib.request

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from headway import Client
from headway.launcher.plan import Ports

HEADWAY = (sys.executable, "-m", "headway")
PATIENCE = 120  # Seconds. Only a failing test waits this long.

HTTP = httpx.Client(timeout=PATIENCE, trust_env=False, headers={"connection": "close"})


def wait_until(condition, what="the condition", patience=PATIENCE, pause=0.05):
    deadline = time.monotonic() + patience
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(pause)
    return value


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Service:
    def __init__(self, log, arguments, env=None, prefix=(), program=HEADWAY):
        self._log, self._env, self._program = log, env, [*prefix, *program]
        self.arguments = [*map(str, arguments)]
        self.start()

    def start(self):
        with self._log.open("a") as output:
            command = [*self._program, *self.arguments]
            self.process = psutil.Popen(
                command, stdout=output, stderr=output, stdin=subprocess.DEVNULL, env=self._env
            )

    @property
    def output(self):
        return self._log.read_text()

    def flag(self, name):
        return self.arguments[self.arguments.index(name) + 1]

    def children(self, *words):
        """The children whose command lines, as `ps` shows them, have all these words."""
        found = []
        for child in self.process.children():
            with contextlib.suppress(psutil.Error):
                if all(word in " ".join(child.cmdline()) for word in words):
                    found.append(child)
        return found

    def exit_status(self):
        return self.process.wait(PATIENCE)

    def kill(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in [self.process, *self.process.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        self.process.wait(PATIENCE)

    @contextlib.contextmanager
    def frozen(self):
        self.process.send_signal(signal.SIGSTOP)
        wait_until(lambda: self.process.status() == psutil.STATUS_STOPPED, pause=0.002)
        try:
            yield
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                self.process.send_signal(signal.SIGCONT)


class Front:
    """A router, or a launcher with its router, seen from outside."""

    def __init__(self, service, host="127.0.0.1"):
        self.service = service
        self.address = f"{host}:{service.flag('--grpc-port')}"
        self.url = f"http://{host}:{service.flag('--http-port')}"
        self.client = Client(self.address)

    @property
    def schedulers(self):
        """A launcher's, for another router."""
        lines = [child.cmdline() for child in self.service.children("headway scheduler")]
        return [int(line[line.index("--grpc-port") + 1]) for line in lines]

    def post(self, path, body, **options):
        return HTTP.post(self.url + path, json=body, **options)

    def get(self, path):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with opener.open(self.url + path, timeout=PATIENCE) as response:
                return response.status, response.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()
        except OSError:
            return None, ""

    def series(self, name):
        """The values of a metric, in order of group and rank."""
        samples = [
            (sample.labels.get("group"), int(sample.labels.get("rank", 0)), sample.value)
            for family in text_string_to_metric_families(
                self.get(f"/metrics?name[]=headway_{name}")[1]
            )
            for sample in family.samples
            if sample.name == f"headway_{name}"
        ]
        return [value for _, _, value in sorted(samples)]

    def total(self, name):
        return sum(self.series(name))

    def wait_ready(self, ranks=1):
        def ready():
            assert self.service.process.poll() is None, self.service.output
            return self.total("rank_ready") >= ranks

        wait_until(ready, f"{ranks} ready ranks")
        return self

    def wait_for(self, name, values):
        wait_until(lambda: self.series(name) == values, f"{name} to be {values}")

    def wait_idle(self):
        gauges = ("requests_waiting", "requests_running", "kv_blocks_in_use")

        def idle():
            values = [self.series(name) for name in gauges]
            return all(values) and not any(map(sum, values))

        wait_until(idle, "all blocks to return")


class Cluster(contextlib.AbstractContextManager):
    def __init__(self, folder):
        self.folder, self._ports, self._services, self._fronts = folder, Ports(), [], []

    def port(self):
        return self._ports.take()

    def address(self):
        return f"127.0.0.1:{self.port()}"

    def start(self, *arguments, **options):
        log = self.folder / f"{len(self._services)}-{arguments[0]}.log"
        self._services.append(Service(log, arguments, **options))
        return self._services[-1]

    def run(self, name, *command, **options):
        """Somebody else's program."""
        log = self.folder / f"{len(self._services)}-{name}.log"
        self._services.append(Service(log, command, program=(), **options))
        return self._services[-1]

    def serve(self, model, *flags, **options):
        return self._front("serve", model, *flags, **options)

    def router(self, model, schedulers, *flags, **options):
        """Schedulers are services or ports."""
        ports = [s if isinstance(s, int) else s.flag("--grpc-port") for s in schedulers]
        addresses = ",".join(f"127.0.0.1:{port}" for port in ports)
        return self._front("router", model, "--schedulers", addresses, *flags, **options)

    def workers(self, model, ranks, *flags, **options):
        peers = ",".join(self.address() for _ in range(ranks))
        return [self.worker(model, rank, peers, *flags, **options) for rank in range(ranks)]

    def worker(self, model, rank, peers, *flags, **options):
        defaults = ("--threads", 1, "--kv-blocks", 512)  # Of two equal flags, the last counts.
        place = ("--rank", rank, "--peers", peers)
        return self.start("worker", model, *place, *defaults, *flags, **options)

    def scheduler(self, worker, *flags):
        rank = int(worker.flag("--rank"))
        return self.scheduler_for(rank, worker.flag("--peers").split(",")[rank], *flags)

    def scheduler_for(self, rank, address, *flags):
        port = self._ports.take()
        return self.start(
            "scheduler", "--rank", rank, "--worker", address, "--grpc-port", port, *flags
        )

    def _front(self, *arguments, **options):
        ports = ("--grpc-port", self._ports.take(), "--http-port", self._ports.take())
        self._fronts.append(Front(self.start(*arguments, *ports, **options)))
        return self._fronts[-1]

    def __exit__(self, *exception):
        self.close(print)

    def close(self, show=lambda log: None):
        for front in self._fronts:
            front.client.close()
        for service in self._services:
            service.kill()
            show(f"--- {' '.join(service.arguments)}\n{service.output}")
        assert not [s.arguments for s in self._services if "Traceback" in s.output]


def bits(response):
    """All of a result that scheduling may not change: its tokens, its text, and the rest by name.

    Timings, cached tokens, ids and the echoed prompt are left out. Floats compare bit for bit."""
    rest = {
        "prompt_logprobs": [scores.SerializeToString() for scores in response.prompt_logprobs],
        "logprobs": [scores.SerializeToString() for scores in response.logprobs],
        "tool_calls": [(call.name, call.arguments) for call in response.tool_calls],
        "tool_call_deltas": [
            (delta.index, delta.name, delta.arguments) for delta in response.tool_call_deltas
        ],
        "reasoning": response.reasoning,
        "reasoning_tokens": response.usage.reasoning_tokens,
        "finish_reason": response.finish_reason,
        "stop_string": response.stop_string,
        "system_fingerprint": response.system_fingerprint,
        "prompt_tokens": response.usage.prompt_tokens,
        "completion_tokens": response.usage.completion_tokens,
    }
    return list(response.token_ids), response.text, rest

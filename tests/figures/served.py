"""Runs `headway serve` for the length of a benchmark."""

import random
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from queue import SimpleQueue
from typing import NamedTuple

import grpc
import psutil

from headway.client import Client
from headway.common.errors import HeadwayError
from headway.common.network.addresses import LOOPBACK, join_address
from headway.launcher.plan import Ports
from headway.terminal.scrape import Scraper
from headway.v1.scheduler_pb2 import RankStatus, ServeRequest
from headway.v1.scheduler_pb2_grpc import SchedulerStub

READY_SECONDS = 600


class Served(NamedTuple):
    address: str
    url: str
    client: Client
    scraper: Scraper
    launcher: psutil.Process

    def services(self, *words: str) -> list[psutil.Process]:
        lines = {child: " ".join(child.cmdline()) for child in self.launcher.children()}
        return [child for child, line in lines.items() if all(word in line for word in words)]


@contextmanager
def served(model: str, *flags: str, speculate: bool = False) -> Iterator[Served]:
    """Speculation is off unless asked for, since the answers to random prompts often loop."""
    flags = flags if speculate else ("--speculate", "off", *flags)
    ports = Ports()
    port, http_port = ports.take(), ports.take()
    command = [sys.executable, "-m", "headway", "serve", model, *flags]
    command += ["--grpc-port", str(port), "--http-port", str(http_port)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            if not any("ready" in line for line in process.stdout or ()):
                raise HeadwayError("the mesh did not start")
            address = join_address(LOOPBACK, port)
            with Client(address) as client:
                url = f"http://{join_address(LOOPBACK, http_port)}"
                yield Served(address, url, client, Scraper(url, None), psutil.Process(process.pid))
        finally:
            process.terminate()


def wait_ready(scraper: Scraper, ranks: int) -> None:
    deadline = time.monotonic() + READY_SECONDS
    while time.monotonic() < deadline:
        with suppress(HeadwayError):
            if sum(scraper.scrape().series.get("rank_ready", {}).values()) >= ranks:
                return
        time.sleep(0.2)
    raise HeadwayError(f"{ranks} ranks were not ready within {READY_SECONDS} s")


def statuses(mesh: Served) -> Iterator[RankStatus]:
    """Listens to one scheduler as a second router would."""
    arguments = mesh.services("headway scheduler")[0].cmdline()
    port = int(arguments[arguments.index("--grpc-port") + 1])
    silence = SimpleQueue[ServeRequest | None]()
    with grpc.insecure_channel(join_address(LOOPBACK, port)) as channel:
        try:
            for response in SchedulerStub(channel).Serve(iter(silence.get, None), timeout=600):
                yield response.status
        finally:
            silence.put(None)


def random_prompt(rng: random.Random, length: int, vocab_size: int) -> list[int]:
    return [rng.randrange(vocab_size) for _ in range(length)]


def token_times(client: Client, prompt: list[int], tokens: int) -> list[float]:
    """When each token reached the client, in seconds from sending the request."""
    sent = time.perf_counter()
    return [
        time.perf_counter() - sent
        for response in client.generate(prompt, max_tokens=tokens, temperature=0, ignore_eos=True)
        for _ in response.token_ids
    ]

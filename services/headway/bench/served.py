"""Runs `headway serve` for the length of a benchmark."""

import random
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import psutil

from headway.client import Client
from headway.common.errors import HeadwayError
from headway.common.net import LOOPBACK, join_address
from headway.launcher.plan import Ports


class Served(NamedTuple):
    address: str
    client: Client
    launcher: psutil.Process

    def services(self, kind: str) -> list[psutil.Process]:
        return [child for child in self.launcher.children() if kind in child.cmdline()]


@contextmanager
def served(model: str, *flags: str) -> Iterator[Served]:
    ports = Ports()
    port = ports.take()
    command = [sys.executable, "-m", "headway", "serve", model, *flags]
    command += ["--grpc-port", str(port), "--http-port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            if not any("ready" in line for line in process.stdout or ()):
                raise HeadwayError("the mesh did not start")
            address = join_address(LOOPBACK, port)
            with Client(address) as client:
                yield Served(address, client, psutil.Process(process.pid))
        finally:
            process.terminate()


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

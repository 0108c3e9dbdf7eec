"""Many clients that come and go, for `--soak-seconds`, and the memory that they leave behind."""

import asyncio
import contextlib
import itertools
import json
import random
import re
import statistics
import time
from collections import Counter

import httpx
import pytest

from headway import AsyncClient
from headway.common.responses import join_responses
from tests.support.cluster import PATIENCE, bits, wait_until
from tests.support.workload import alone, random_requests

CLIENTS, OVER_HTTP = 256, 16
SIZES = {"longest": 48, "most_tokens": 21}  # Short, as a leak shows by the number of requests.
MIB = 1 << 20
WARM_UP_REQUESTS = 500  # At least, however short the run and slow the machine.
SLACK = 3 * MIB  # For any length of run, so a longer one finds a smaller leak.


def fresh_requests():
    """Each handful shares some prefixes and a salt, and no later request has either."""
    for seed in itertools.count(1):
        for prompt, options in random_requests(8, seed, **SIZES):
            yield prompt, options | {"cache_salt": f"salt-{seed}"}


class Traffic:
    def __init__(self, known, expected):
        self._known, self._fresh = list(zip(known, expected, strict=True)), fresh_requests()
        self._rng, self._ids, self._last_wait = random.Random(0), itertools.count(), 0.0
        self.outcomes, self.warm, self.stopping = Counter(), asyncio.Event(), False

    async def client(self, protocol, send):
        while not self.stopping:
            outcome = await self._request(send, has_bits=protocol == "gRPC")
            self.outcomes[protocol, outcome] += 1
            if self.outcomes.total() == WARM_UP_REQUESTS:
                self.warm.set()

    async def _request(self, send, has_bits):
        rng, parts, began = self._rng, [], time.monotonic()
        known = rng.random() < 0.1
        (prompt, options), expected = (
            rng.choice(self._known) if known else (next(self._fresh), None)
        )
        [leaves] = rng.choices(["never", "early", "mid-stream"], [6, 2, 2])
        # Anywhere from the first byte sent to the first token, however long the queue is.
        early = rng.random() ** 3 * self._last_wait
        stream = send(prompt, options | {"request_id": f"soak-{next(self._ids)}"})
        try:
            async with (
                asyncio.timeout(early if leaves == "early" else PATIENCE),
                contextlib.aclosing(stream),
            ):
                async for part, finished in stream:
                    if not parts:
                        self._last_wait = time.monotonic() - began
                    parts.append(part)
                    if leaves == "mid-stream" and not finished and rng.random() < 0.5:
                        return "cancelled mid-stream"
        except TimeoutError:
            assert leaves == "early", "a request stalled"
            return "cancelled mid-stream" if parts else "cancelled early"
        assert parts and finished, "a stream ended without a finish reason"
        if not known:
            return "finished"
        if has_bits:
            assert bits(join_responses(parts)) == expected
        else:
            assert "".join(parts) == expected[1]
        return "equal"


def over_grpc(client):
    async def send(prompt, options):
        async with contextlib.aclosing(client.generate(prompt, **options)) as stream:
            async for response in stream:
                yield response, bool(response.finish_reason)

    return send


def over_http(client):
    async def send(prompt, options):
        body = options | {"prompt": prompt, "stream": True}
        del body["request_id"]  # The router makes one.
        body.pop("prompt_logprobs", None)
        if "regex" in body:
            body["structured_outputs"] = {"regex": body.pop("regex")}
        async with client.stream("POST", "/v1/completions", json=body) as response:
            assert response.status_code == 200, await response.aread()
            async for line in response.aiter_lines():
                if line.startswith("data: {"):
                    event = json.loads(line.removeprefix("data: "))
                    assert "error" not in event, line
                    [choice] = event["choices"]
                    yield choice["text"], bool(choice["finish_reason"])

    return send


async def soak(front, traffic, processes, seconds):
    """Samples each process's resident bytes, and the requests so far, after a warm-up."""
    async with contextlib.AsyncExitStack() as stack:
        enter, senders = stack.enter_async_context, []
        grpc = [await enter(AsyncClient(front.address)) for _ in range(4)]
        senders += [("gRPC", over_grpc(grpc[i % 4])) for i in range(CLIENTS - OVER_HTTP)]
        for _ in range(OVER_HTTP):  # One each: a shared pool costs more CPU than the mesh does.
            http = httpx.AsyncClient(
                base_url=front.url, timeout=None, trust_env=False, verify=False
            )
            senders.append(("HTTP", over_http(await enter(http))))
        clients = await enter(asyncio.TaskGroup())
        for protocol, send in senders:
            clients.create_task(traffic.client(protocol, send))

        await asyncio.sleep(seconds / 4)
        await traffic.warm.wait()
        samples, end = [], time.monotonic() + seconds * 3 / 4
        while time.monotonic() < end or len(samples) < 3:
            await asyncio.sleep(seconds / 200)
            resident = {name: process.memory_info().rss for name, process in processes.items()}
            samples.append(resident | {"requests": traffic.outcomes.total()})
        traffic.stopping = True
    return samples


def services(front):
    found = {
        "launcher": [front.service.process],
        "router": front.service.children("headway router"),
    }
    for kind, rank in itertools.product(["scheduler", "worker"], range(2)):
        found[f"{kind} {rank}"] = front.service.children(f"{kind} --rank {rank}")
    return {name: process for name, [process] in found.items()}


def medians(samples):
    """Allocators take and return whole arenas, so a single sample can be megabytes off."""
    return {name: statistics.median(sample[name] for sample in samples) for name in samples[0]}


@pytest.mark.soak
@pytest.mark.timeout(0)  # The option sets the length, and every wait has a limit of its own.
def test_no_error_and_flat_memory(cluster, tiny_model, reference, pytestconfig, caplog):
    caplog.set_level("WARNING", "httpx")  # It would log every request.
    known = random_requests(32, **SIZES)
    traffic = Traffic(known, alone(reference.client, known))
    # With a small budget, even a short warm-up grows the workspaces to their full size.
    flags = ("--ranks", 2, "--threads", 1, "--kv-blocks", 32, "--max-step-tokens", 128)
    front = cluster.serve(tiny_model, *flags).wait_ready(2)
    wait_until(lambda: "Headway is ready" in front.service.output)
    processes = services(front)

    samples = asyncio.run(soak(front, traffic, processes, pytestconfig.getoption("soak_seconds")))
    front.wait_idle()

    names = ("replays", "preemptions", "prefix_cache_hit_tokens", "steps")
    counts = {name: front.total(f"{name}_total") for name in names}
    print(f"{traffic.outcomes.total()} requests; {counts}")
    for (protocol, outcome), count in sorted(traffic.outcomes.items()):
        print(f"{count:8} {protocol} {outcome}")
    before, after = medians(samples[: len(samples) // 3]), medians(samples[-len(samples) // 3 :])
    for name, process in processes.items():
        sizes = f"{before[name] / MIB:6.1f} to {after[name] / MIB:6.1f} MiB"
        print(f"{name:12} {sizes}, {sum(process.cpu_times()[:2]):4.0f} s of CPU")
    between = after["requests"] - before["requests"]
    print(f"over {between:.0f} requests: a leak of {SLACK / between:.0f} bytes for each would fail")

    assert not re.findall(r".*(?:WARNING|Warning|ERROR|CRITICAL|Traceback).*", front.service.output)
    assert services(front) == processes, "a service was started again"
    assert counts["replays"] == 0
    # A rank preempts only when it has evicted every cached block.
    assert counts["preemptions"] and counts["prefix_cache_hit_tokens"]
    outcomes = {outcome for _, outcome in traffic.outcomes}
    assert outcomes == {"finished", "equal", "cancelled early", "cancelled mid-stream"}
    grown = [name for name in processes if after[name] - before[name] > SLACK]
    assert not grown, f"the memory of {grown} grew"

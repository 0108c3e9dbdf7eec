"""A quiet tenant beside a flood, and the shares of two floods. On emulated devices."""

import asyncio
import random
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from itertools import accumulate, product
from pathlib import Path
from statistics import linear_regression, median
from tempfile import TemporaryDirectory
from typing import NamedTuple

from headway.client import AsyncClient
from headway.common.errors import HeadwayError
from headway.models.spec import ModelSpec
from tests.figures.report import AtMost, Figure, Figures
from tests.figures.served import served, wait_ready

COSTS = {"default costs": (), "costly experts": ("--step-ms", "3", "--experts-ms", "57")}
SIZES = (1, 4)
WEIGHTS = {"quiet": 1, "light": 1, "heavy": 3}  # By tenant, whose name is also its key.
MOST_URGENT = -100
QUIET_PROMPTS = (32, 512)
IDLE_ROUNDS = 4
LONGEST_PAUSE = 0.5  # Seconds, before each of the quiet tenant's requests.
SETTLING_SECONDS = 3  # After a flood begins.
SECONDS = 10  # Of each measurement.
TOKEN_IDS = range(10, 250)  # Of any vocabulary.
# Streams contend only for running places. The bound on a wait would override the weights.
FEW_PLACES = ("--max-running", "16", "--overdue-seconds", "60")


class Flood(NamedTuple):
    """Each client sends its next request as soon as its last has ended."""

    clients_a_rank: int
    prompt_tokens: int
    output_tokens: int
    priority: int = 0


URGENT = Flood(128, 1024, 4, MOST_URGENT)
LONG_PROMPTS = Flood(12, 2048, 1)
LONG_OUTPUTS = Flood(24, 32, 64)

Receipts = list[tuple[float, int]]  # When tokens came, and how many.


def fairness(model: str, spec: ModelSpec) -> Figures:
    for (name, costs), ranks in product(COSTS.items(), SIZES):
        title = f"Emulated, {name}, {ranks} rank{'s' * (ranks > 1)}"
        with _emulated(model, ranks, *costs) as address:
            yield from asyncio.run(beside_a_flood(title, address, ranks))
        # The rate would change in mid-measurement, once the quiet tenant has been forgotten.
        with _emulated(model, ranks, *costs) as address:
            yield from asyncio.run(shares("long prompts", address, ranks, LONG_PROMPTS))
        with _emulated(model, ranks, *costs, *FEW_PLACES) as address:
            yield from asyncio.run(shares("long outputs", address, ranks, LONG_OUTPUTS))


@contextmanager
def _emulated(model: str, ranks: int, *flags: str) -> Iterator[str]:
    """Gives the router's address."""
    tables = [f'[tenants.{n}]\nkeys = ["{n}"]\nweight = {w}\n' for n, w in WEIGHTS.items()]
    with TemporaryDirectory() as folder:
        tenants = Path(folder, "tenants.toml")
        tenants.write_text("".join(tables))
        shape = ("--device", "emulated", "--ranks", str(ranks), "--tenants", str(tenants))
        with served(model, *shape, *flags) as mesh:
            wait_ready(mesh.scraper, ranks)
            yield mesh.address


async def beside_a_flood(title: str, address: str, ranks: int) -> list[Figure]:
    """The flood runs alone first: a tenant that has called lately may change how steps are cut."""
    rng = random.Random(0)
    async with _flooding(address, "light", ranks, URGENT) as receipts:
        await asyncio.sleep(SETTLING_SECONDS)
        began = time.perf_counter()
        await asyncio.sleep(SECONDS)
        alone = rate(receipts, began)
        began, busy = time.perf_counter(), []
        while time.perf_counter() < began + SECONDS:
            busy.append(await _quiet_ttfts(address, rng, LONGEST_PAUSE))
        kept = rate(receipts, began) / alone
    await asyncio.sleep(SETTLING_SECONDS)
    idle = [await _quiet_ttfts(address, rng, 0) for _ in range(IDLE_ROUNDS)]
    figures = [Figure(f"{title}: a flood alone", [alone / URGENT.output_tokens], "requests/s")]
    figures.append(Figure("  beside a quiet tenant, over that", [kept], "x", 2))
    for index, tokens in enumerate(QUIET_PROMPTS):
        base = median(ttfts[index] for ttfts in idle)
        slowdowns = [ttfts[index] / base for ttfts in busy]
        figures.append(Figure(f"  quiet idle TTFT, {tokens} tokens", [1000 * base], "ms", 0))
        figures.append(Figure("    beside the flood, over that", slowdowns, "x", 2, AtMost(2)))
    return figures


async def _quiet_ttfts(address: str, rng: random.Random, longest_pause: float) -> list[float]:
    """One for each of `QUIET_PROMPTS`."""
    ttfts = []
    async with AsyncClient(address, api_key="quiet") as client:
        await client.version()  # Connects.
        for tokens in QUIET_PROMPTS:
            await asyncio.sleep(rng.uniform(0, longest_pause))
            sent = time.perf_counter()
            await client.complete(rng.choices(TOKEN_IDS, k=tokens), max_tokens=1)
            ttfts.append(time.perf_counter() - sent)
    return ttfts


async def shares(name: str, address: str, ranks: int, flood: Flood) -> list[Figure]:
    """Both tenants have as many clients, so that taking requests as they come gives each half."""
    async with (
        _flooding(address, "light", ranks, flood) as light,
        _flooding(address, "heavy", ranks, flood) as heavy,
    ):
        await asyncio.sleep(2 * SETTLING_SECONDS)  # The first streams take their places unopposed.
        began = time.perf_counter()
        await asyncio.sleep(SECONDS)
    share = rate(light, began) / (rate(light, began) + rate(heavy, began))
    due = WEIGHTS["light"] / (WEIGHTS["light"] + WEIGHTS["heavy"])
    error = abs(share / due - 1)  # The heavy tenant's is less.
    return [
        Figure(f"  {name}: the share of weight 1 beside 3", [100 * share], "%"),
        Figure(f"    off its {due:.0%} by", [100 * error], "%", target=AtMost(10)),
    ]


@asynccontextmanager
async def _flooding(address: str, tenant: str, ranks: int, flood: Flood) -> AsyncIterator[Receipts]:
    rng, receipts = random.Random(repr((tenant, flood))), []
    options = {"max_tokens": flood.output_tokens, "priority": flood.priority}

    async def send(client: AsyncClient) -> None:
        while True:
            prompt = rng.choices(TOKEN_IDS, k=flood.prompt_tokens)
            async for response in client.generate(prompt, **options):
                receipts.append((time.perf_counter(), len(response.token_ids)))

    async with AsyncClient(address, api_key=tenant) as client, asyncio.TaskGroup() as group:
        senders = [group.create_task(send(client)) for _ in range(flood.clients_a_rank * ranks)]
        yield receipts
        for sender in senders:
            sender.cancel()


def rate(receipts: Receipts, since: float) -> float:
    """Tokens a second. They come in bursts, so a line is fitted to their running total."""
    later = [receipt for receipt in receipts if receipt[0] >= since]
    if len(later) < 2:
        raise HeadwayError("a flooding tenant got next to no tokens")
    times, counts = zip(*later, strict=True)
    return linear_regression(times, [*accumulate(counts)]).slope

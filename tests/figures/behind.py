"""Short prompts and a stream behind a long prompt, and what slices cost. On the real model."""

import random
import time
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, contextmanager
from functools import partial
from itertools import pairwise, product
from statistics import median
from threading import Event
from typing import NamedTuple

import numpy as np

from headway.client import Client
from headway.common.errors import HeadwayError
from headway.models.spec import ModelSpec
from tests.figures.formats import INT4, UNQUANTISED
from tests.figures.report import AtLeast, AtMost, Figure, Figures, ratios
from tests.figures.served import Served, random_prompt, served, token_times
from tests.figures.turns import prefill_rate, take_turns, throughput, warm

FORMATS = {format.name: format for format in (INT4, UNQUANTISED)}
RANKS = {"1-rank": 1, "2-ranks": 2}
LONG = {"3000": (3000, 2), "16000": (16_000, 1)}  # Each has its tokens and its rounds.
RATES = {  # Each has its rounds.
    "Prefill of 256 tokens": (prefill_rate, 7),
    "Prefill of 3,000 tokens": (partial(prefill_rate, tokens=3000), 2),
    "16 clients": (throughput, 3),
}
CHOICES = (FORMATS, RANKS, ("throughput", *LONG))

TWICE, KEPT = AtMost(2), AtLeast(0.97)

SHORT = 32
IDLE_PROMPTS = 4  # Before a long prompt, and again after it.
IDLE_STREAM_TOKENS = 16
STREAM_TOKENS = 8192  # It must outlast the long prompt.
TOKENS_A_PAUSE = 400  # The mean pause has an idle TTFT for so many tokens of the long prompt.

Prompts = Callable[[int], list[int]]  # A new one of that length.


class Round(NamedTuple):
    """A long prompt in company. Times are in seconds from when it was sent."""

    seconds: float  # Until its first token.
    shorts: list[tuple[float, float]]  # When each was sent, and its TTFT.
    tokens: list[float]  # When those of the stream came, from before the prompt until after it.
    idle_ttft: float
    idle_gap: float

    @property
    def ttfts(self) -> list[float]:
        """Over the idle TTFT, as are `gaps`."""
        return [ttft / self.idle_ttft for _, ttft in self.shorts]

    @property
    def gaps(self) -> list[float]:
        during = [(a, b) for a, b in pairwise(self.tokens) if b > 0 and a < self.seconds]
        return [(after - before) / self.idle_ttft for before, after in during]

    @property
    def own_seconds(self) -> float:
        """Less what the others got done meanwhile, at the time it takes on an idle server."""
        shorts = sum(sent + ttft <= self.seconds for sent, ttft in self.shorts)
        tokens = sum(0 < at <= self.seconds for at in self.tokens)
        return self.seconds - shorts * self.idle_ttft - tokens * self.idle_gap


def behind(
    model: str, spec: ModelSpec, only: Collection[str] = (), rounds: int | None = None
) -> Figures:
    """`only` has words of `CHOICES`. Of a kind that it does not name, all are run."""
    formats, sizes, parts = ([word for word in own if word in only] or own for own in CHOICES)
    prompts = partial(random_prompt, random.Random(0), vocab_size=spec.vocab_size)
    for format, size in product(formats, sizes):
        flags = (*FORMATS[format].flags, "--ranks", str(RANKS[size]))
        with served(model, *flags) as sliced, served(model, *flags, "--slice-ms", "0") as whole:
            targets = [*warm(sliced, None), *warm(whole, None)]
            for mesh in sliced, whole:  # Its buffers grow to their size.
                token_times(mesh.client, prompts(LONG["3000"][0]), 1)
            for name, (rate, turns) in RATES.items() if "throughput" in parts else ():
                shares = ratios(*take_turns(targets, rounds or turns, rate))
                yield Figure(f"{format}, {size}: {name}, over no slices", shares, "x", 2, KEPT)
            for tokens, turns in (LONG[part] for part in parts if part in LONG):
                title = f"{format}, {size}, behind {tokens:,}"
                yield from _behind(title, sliced, whole, prompts, tokens, rounds or turns)


def _behind(
    title: str, sliced: Served, whole: Served, prompts: Prompts, tokens: int, turns: int
) -> Figures:
    sides = [
        lambda: token_times(whole.client, prompts(tokens), 1)[0],
        lambda: in_company(sliced.client, prompts, tokens),
    ]
    alone, rounds = take_turns(sides, turns, lambda side, seed: side())
    ttfts = [ttft for one in rounds for ttft in one.ttfts]
    gaps = [gap for one in rounds for gap in one.gaps]
    yield Figure(f"{title}: idle TTFT", [1000 * one.idle_ttft for one in rounds], "ms", 0)
    yield Figure("  TTFT, over that", ttfts, "x", 2, TWICE)
    yield Figure("    the worst", [max(ttfts)], "x", 2, TWICE)
    yield Figure("  a stream's p99 gap, over that", [float(np.percentile(gaps, 99))], "x", 2)
    yield Figure("    the longest", [max(gaps)], "x", 2, TWICE)
    yield Figure("  the long prompt alone, with no slices", alone, "s")
    yield Figure("    in company, over that", ratios([r.seconds for r in rounds], alone), "x", 2)
    own = ratios([one.own_seconds for one in rounds], alone)
    yield Figure("    less the others' own work", own, "x", 2, AtMost(1.15))
    if turns > 1:
        unsliced = in_company(whole.client, prompts, tokens)
        yield Figure("  with no slices: TTFT, over the idle one", unsliced.ttfts, "x", 2)
        yield Figure("    a stream's longest gap", [max(unsliced.gaps)], "x", 2)


def in_company(client: Client, prompts: Prompts, tokens: int) -> Round:
    """Short prompts come one at a time, each after a random pause."""

    def ttft(tokens: int) -> float:
        return token_times(client, prompts(tokens), 1)[0]

    idle = [ttft(SHORT) for _ in range(IDLE_PROMPTS)]
    idle_gap = median(np.diff(token_times(client, prompts(SHORT), IDLE_STREAM_TOKENS)))
    longest_pause = 2 * median(idle) * tokens / TOKENS_A_PAUSE
    prompt, shorts = prompts(tokens), []
    rng = random.Random(repr(prompt))
    with _streaming(client, prompts(SHORT)) as times, ThreadPoolExecutor(1) as pool:
        sent = time.perf_counter()
        long = pool.submit(token_times, client, prompt, 1)
        while not wait([long], rng.uniform(0, longest_pause)).done:
            shorts.append((time.perf_counter() - sent, ttft(SHORT)))
    [seconds] = long.result()
    if not shorts:
        raise HeadwayError(f"the prompt of {tokens:,} tokens ended before a short one was sent")
    idle += [ttft(SHORT) for _ in range(IDLE_PROMPTS)]
    return Round(seconds, shorts, [at - sent for at in times], median(idle), idle_gap)


@contextmanager
def _streaming(client: Client, prompt: list[int]) -> Iterator[list[float]]:
    """Gives the times of a stream's tokens. It has one before the block, and one after it."""
    times: list[float] = []
    begun, enough = Event(), Event()

    def listen() -> None:
        options = {"max_tokens": STREAM_TOKENS, "clamp_max_tokens": True, "ignore_eos": True}
        with closing(client.generate(prompt, temperature=0, **options)) as stream:
            for response in stream:
                times.extend(time.perf_counter() for _ in response.token_ids)
                begun.set()
                if enough.is_set():
                    return
        raise HeadwayError("the stream ended before the long prompt")

    with ThreadPoolExecutor(1) as pool:
        listening = pool.submit(listen)
        listening.add_done_callback(lambda _: begun.set())
        begun.wait()
        try:
            yield times
        finally:
            enough.set()
        listening.result()

"""What scheduling costs, and what the prefix cache saves."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

from headway.models.spec import ModelSpec
from headway.scheduler.policy.request import Request
from headway.scheduler.settings import Scheduling
from headway.v1.batch_pb2 import ForwardComplete
from headway.v1.scheduler_pb2 import Submission
from tests.figures.report import AtMost, Figure, Figures
from tests.figures.served import Served, random_prompt, served, statuses, token_times
from tests.support import fake_worker


def gap(model: str, spec: ModelSpec) -> Figures:
    """From the end of sampling to the first kernel of the next pass, on the worker's clock."""
    rng = random.Random(0)
    with served(model, "--ranks", "1") as mesh:
        for running, most_ms in ((16, 1.5), (128, 3)):
            prompts = [random_prompt(rng, 2, spec.vocab_size) for _ in range(running)]
            with ThreadPoolExecutor(running) as pool:
                streams = [pool.submit(token_times, mesh.client, prompt, 48) for prompt in prompts]
                gaps = _gaps(mesh, running)
            for stream in streams:
                stream.result()
            name = f"Gap between steps, {running} running"
            yield Figure(name, [1000 * gap for gap in gaps], "ms", 2, AtMost(most_ms))


def _gaps(mesh: Served, running: int) -> list[float]:
    """Until the requests start to end."""
    gaps: dict[int, float] = {}
    for status in statuses(mesh):
        if status.load.requests_running == running:
            gaps[status.counters.steps] = status.load.step_gap_seconds
        elif gaps:
            break
    return list(gaps.values())[2:]  # The first two came before everyone was running.


def queue(model: str, spec: ModelSpec) -> Figures:
    """The scheduler core alone, with a stand-in for the worker."""
    rounds = [[_step_seconds(waiting) for waiting in (1_000, 10_000)] for _ in range(5)]
    yield Figure("Scheduling a step, 1,000 waiting", [1e6 * pair[0] for pair in rounds], "us")
    yield Figure("Scheduling a step, 10,000 waiting", [1e6 * pair[1] for pair in rounds], "us")
    yield Figure("  for ten times the queue", [pair[1] / pair[0] for pair in rounds], "x", 2)


def _step_seconds(waiting: int) -> float:
    """A step's batch and completion, and the arrivals that keep the queue at its length."""
    rng, samples = random.Random(0), []
    scheduler = fake_worker.scheduler(Scheduling(max_step_tokens=512, slice_ms=0), 4096, 16)
    submissions = [
        Submission(prompt_token_ids=random_prompt(rng, 64, 50_000), max_tokens=8)
        for _ in range(waiting + 2_000)
    ]
    arrivals = (Request.of(id, submission, 0) for id, submission in enumerate(submissions))
    for step in range(1, 200):
        started = time.perf_counter()
        while len(scheduler.waiting) < waiting:
            scheduler.add(next(arrivals))
        batch = scheduler.form_batch(step, 0)
        assert batch is not None
        paused = time.perf_counter()
        in_flight = zip(batch.sequence_ids, batch.token_counts, strict=True)
        done = [id for id, count in in_flight if scheduler.running[id].remaining == count]
        result = ForwardComplete(ranks=1)
        for id in done:
            result.outcomes.add(sequence_id=id, token_id=1)
        started += time.perf_counter() - paused  # That was the worker's part.
        scheduler.complete(result)
        samples.append(time.perf_counter() - started)
    return median(samples)


def prefix(model: str, spec: ModelSpec) -> Figures:
    """Two prompts share their first 1,000 tokens and differ in their last 8."""
    rng, rounds = random.Random(0), []
    with served(model, "--ranks", "1") as mesh:
        token_times(mesh.client, random_prompt(rng, 512, spec.vocab_size), 1)
        for _ in range(3):
            shared = random_prompt(rng, 1000, spec.vocab_size)
            prompts = [shared + random_prompt(rng, 8, spec.vocab_size) for _ in range(2)]
            rounds.append([token_times(mesh.client, prompt, 1)[0] for prompt in prompts])
    yield Figure("TTFT, 1,008 tokens, cold", [cold for cold, _ in rounds], "s", 2)
    yield Figure("TTFT, first 1,000 seen before", [warm for _, warm in rounds], "s", 2)
    yield Figure("  of the cold figure", [100 * warm / cold for cold, warm in rounds], "%")

"""Prefixes from peers and the disk. tests/matrix/test_groups.py has the other kinds of cache."""

import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from headway.worker.kv.store import FILE_NAME
from tests.support.cluster import bits, wait_until
from tests.support.prefixes import ALWAYS, OPTIONS, cached_tokens, fetched, tokens
from tests.support.workload import alone, together


@pytest.mark.slow
def test_a_new_prefix_is_computed_once_on_four_ranks_and_a_restart_finds_it_on_disk(
    cluster, tiny_model, reference, tmp_path
):
    flags = ("--kv-cache-dir", tmp_path / "store", "--kv-blocks", 512, *ALWAYS)
    front = cluster.serve(tiny_model, "--ranks", 4, *flags).wait_ready(4)
    prefix, options = tokens(0, 1600), OPTIONS.copy()
    del options["timeout"]
    requests = [(prefix + tokens(number, 8), options) for number in range(1, 17)]
    assert together([front.client], requests, spread=0) == alone(reference.client, requests)
    front.wait_idle()
    assert front.total("prefill_tokens_total") == len(prefix) + 16 * 8
    assert all(front.series("prefill_tokens_total"))
    assert fetched(front, "peer") + fetched(front, "disk") == 3 * len(prefix)
    front.service.kill()

    front = cluster.serve(tiny_model, "--ranks", 1, *flags).wait_ready()
    assert cached_tokens(front, reference, prefix + tokens(99, 8)) == len(prefix)
    assert fetched(front, "disk") == len(prefix)
    assert cached_tokens(front, reference, prefix, cache_salt="another") == 0
    assert not front.total("kv_store_errors_total")

    other = cluster.serve(tiny_model, "--ranks", 1, *flags, "--kv-dtype", "float32").wait_ready()
    assert other.client.complete(prefix, **OPTIONS).usage.cached_tokens == 0


class Pair:
    """Two groups of one rank. `both` takes them in turn, and each of `own` knows only one."""

    def __init__(self, cluster, model):
        self.workers = [cluster.workers(model, 1, "--group", name)[0] for name in "ab"]
        flags = (*ALWAYS, "--max-step-tokens", 64)
        self.schedulers = [
            cluster.scheduler(worker, "--group", worker.flag("--group"), *flags)
            for worker in self.workers
        ]
        self.both = cluster.router(model, self.schedulers, "--routing", "round-robin")
        self.both.wait_ready(2)

    def holder_of(self, prompt):
        """Sends it, and returns the rank that computed it. The other's turn is next."""
        before = self.both.series("prefill_tokens_total")
        self.both.client.complete(prompt, **OPTIONS)
        self.both.wait_idle()
        after = self.both.series("prefill_tokens_total")
        return [a - b for a, b in zip(after, before, strict=True)].index(len(prompt))


def test_a_peer_lends_its_prefix_and_one_that_freezes_or_dies_costs_only_time(
    cluster, tiny_model, reference
):
    pair = Pair(cluster, tiny_model)
    front, prompt = pair.both, tokens(1, 330)
    pair.holder_of(prompt)
    assert cached_tokens(front, reference, prompt[:200] + tokens(2, 50)) == 192
    assert fetched(front, "peer") == 192

    prompt = tokens(3, 330)
    holder = pair.holder_of(prompt)
    with pair.workers[holder].frozen():
        assert cached_tokens(front, reference, prompt) == 0
    assert pair.workers[1 - holder].output.count("could not ask") == 1
    assert front.total("prefix_fetch_failures_total") == 1

    prompt = tokens(4, 5000)
    expected = bits(reference.client.complete(prompt, **OPTIONS))
    with ThreadPoolExecutor(2) as pool:  # The second waits for the first's rank, which then dies.
        first = pool.submit(front.client.complete, prompt, **OPTIONS)
        running = wait_until(lambda: [*_where(front, "rank_requests_running")], pause=0.001)
        with pair.workers[running[0]].frozen():
            second = pool.submit(front.client.complete, prompt, **OPTIONS)
            wait_until(lambda: [*_where(front, "rank_requests_waiting")] or second.done())
            pair.workers[running[0]].kill()
    assert [bits(first.result()), bits(second.result())] == [expected] * 2


def _where(front, gauge):
    return (index for index, value in enumerate(front.series(gauge)) if value)


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("store") / FILE_NAME


@pytest.fixture(scope="module")
def front(shared_cluster, tiny_model, file):
    """Its pool holds one prompt, so the next one leaves that only on the disk."""
    flags = ("--kv-cache-dir", file.parent, "--kv-blocks", 21, *ALWAYS)
    return shared_cluster.serve(tiny_model, "--ranks", 1, *flags).wait_ready()


@pytest.fixture
def stored(front, reference, file):
    file.unlink(missing_ok=True)
    prompt = tokens(1, 330)
    for one in (tokens(2, 330), prompt, tokens(3, 330)):
        cached_tokens(front, reference, one)
    return prompt


def cached_and_errors(front, reference, prompt):
    """The cached tokens of a request, and the errors of the store meanwhile."""
    before = front.total("kv_store_errors_total")
    cached = cached_tokens(front, reference, prompt)
    return cached, front.total("kv_store_errors_total") - before


def test_an_evicted_prefix_comes_from_the_disk(front, reference, stored):
    assert cached_and_errors(front, reference, stored) == (320, 0)


def test_a_damaged_block_and_those_after_it_are_computed(front, reference, stored, file):
    with closing(sqlite3.connect(file)) as database, database:
        database.execute("UPDATE entries SET value = zeroblob(length(value)) WHERE rowid = 28")
    assert cached_and_errors(front, reference, stored) == (7 * 16, 1)
    assert front.service.output.count("a block was damaged") == 1
    cached_tokens(front, reference, tokens(4, 330))
    assert cached_and_errors(front, reference, stored) == (320, 0)


def test_a_cut_file_is_replaced(front, reference, stored, file):
    file.write_bytes(file.read_bytes()[:20_000])
    assert cached_and_errors(front, reference, stored) == (0, 1)
    cached_tokens(front, reference, tokens(4, 330))
    assert cached_and_errors(front, reference, stored) == (320, 0)


def test_a_store_that_does_not_answer_is_passed_over(front, reference, stored, file):
    with closing(sqlite3.connect(file)) as database:
        database.execute("BEGIN EXCLUSIVE")
        cached, errors = cached_and_errors(front, reference, stored)
    assert cached == 0 < errors
    assert front.service.output.count("a search took over") == 1


def test_a_folder_that_cannot_be_written(front, reference, file):
    moved = file.parent.rename(file.parent.with_name("moved"))
    file.parent.write_text("a file")
    try:
        for seed in (5, 6):
            cached, errors = cached_and_errors(front, reference, tokens(seed, 330))
            assert cached == 0 < errors
    finally:
        file.parent.unlink()
        moved.rename(file.parent)
    assert front.service.output.count("File exists") == 1


@pytest.mark.parametrize(
    ("flags", "steps", "computed"), [(["--no-prefix-cache"], 1, 4 * 100), ([], 2, 100 + 3 * 4)]
)
def test_a_calls_choices_share_one_step_or_else_their_prompt(
    cluster, tiny_model, flags, steps, computed
):
    front = cluster.serve(tiny_model, "--ranks", 1, "--max-step-tokens", 512, *flags).wait_ready()
    body = {"prompt": tokens(1, 100), "max_tokens": 1, "n": 4}
    assert len(front.post("/v1/completions", body).json()["choices"]) == 4
    front.wait_idle()
    assert (front.total("steps_total"), front.total("prefill_tokens_total")) == (steps, computed)

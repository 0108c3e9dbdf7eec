"""Prefill and decode groups. Freezing a service holds a hand-off at the stage that a test needs."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from headway.common.responses import join_responses
from tests.support import tiny
from tests.support.cluster import bits, wait_until
from tests.support.workload import alone, together

OPTIONS = {"max_tokens": 8, "seed": 1, "logprobs": 2, "ignore_eos": True}
BLOCK_BYTES = 16 * 2 * 2 * 2 * 128 * 2  # Tokens, layers, K and V, heads, head size, bfloat16.


@pytest.mark.slow
def test_groups_of_different_sizes_give_the_bits_of_a_mixed_rank(cluster, tiny_model, workload):
    requests, expected = workload
    shape = ("--prefill-ranks", 3, "--decode-ranks", 2, "--block-size", 5, "--kv-blocks", 400)
    front = cluster.serve(tiny_model, *shape, "--max-step-tokens", 29).wait_ready(5)
    assert len(front.service.children("headway worker", "--role prefill")) == 3
    assert together([front.client], requests * 2) == expected * 2
    front.wait_idle()
    computed, received = map(front.series, ("prefill_tokens_total", "kv_transfer_bytes_total"))
    assert computed[:2] == [0, 0] and all(computed[2:])
    assert all(received[:2]) and received[2:] == [0, 0, 0]
    assert front.total("time_to_first_token_seconds_count") == 2 * len(requests)
    assert front.total("replays_total") == 0


@pytest.fixture(scope="module")
def pair(shared_cluster, tmp_path_factory):
    """Metrics list the decode rank first. The `mixed` router knows only the prefill rank."""
    model = tiny.write(tmp_path_factory.mktemp("wide"), head_dim=128)
    pair = SimpleNamespace(model=model, salts=map(str, range(10**6)))
    for role in ("decode", "prefill"):
        [worker] = shared_cluster.workers(model, 1)
        flags = ("--role", role, "--group", role, "--lease-seconds", 3600)
        scheduler = shared_cluster.scheduler(worker, *flags)
        setattr(pair, role, SimpleNamespace(worker=worker, scheduler=scheduler))
    pair.schedulers = [pair.decode.scheduler, pair.prefill.scheduler]
    pair.front = shared_cluster.router(model, pair.schedulers)
    pair.mixed = shared_cluster.router(model, [pair.prefill.scheduler])
    return pair


@pytest.fixture
def front(pair):
    yield pair.front.wait_ready(2)
    pair.front.wait_ready(2).wait_idle()


def expected(pair, prompt, **options):
    client = pair.mixed.wait_ready().client
    return bits(client.complete(prompt, cache_salt=next(pair.salts), **OPTIONS | options))


@contextmanager
def added(front, name):
    """What the decode rank's counter gains."""
    gain, before = SimpleNamespace(), front.series(name)[0]
    yield gain
    front.wait_idle()
    gain.value = front.series(name)[0] - before


@contextmanager
def mid_transfer(pair, front):
    """A request whose blocks are pinned on both sides, and whose copy waits on a frozen worker."""
    stream = front.client.generate([5] * 40, cache_salt=next(pair.salts), **OPTIONS)
    with pair.decode.scheduler.frozen():
        first = next(stream)
        pair.front.wait_for("kv_blocks_in_use", [0, 3])
        frozen = pair.prefill.worker.frozen()
        frozen.__enter__()
    try:
        pair.front.wait_for("kv_blocks_in_use", [3, 3])
        yield first, stream
    finally:
        frozen.__exit__(None, None, None)


@pytest.mark.parametrize("length", [1, 15, 16, 17, 32, 2100])
def test_prompts_around_a_block_boundary_and_beyond_a_grpc_message(pair, front, length):
    prompt = [at % 251 for at in range(length)]
    with (
        added(front, "kv_transfer_bytes_total") as received,
        added(front, "prefill_tokens_total") as computed,
    ):
        response = front.client.complete(prompt, cache_salt=next(pair.salts), **OPTIONS)
    assert bits(response) == expected(pair, prompt)
    assert (received.value, computed.value) == (-(-length // 16) * BLOCK_BYTES, 0)
    assert length < 2100 or received.value > 4 << 20


def test_blocks_that_the_decode_rank_has_cached_are_not_sent(pair, front):
    salt = next(pair.salts)
    for length, blocks in ((32, 2), (32, 0), (50, 2)):
        with added(front, "kv_transfer_bytes_total") as received:
            response = front.client.complete([7] * length, cache_salt=salt, **OPTIONS)
        assert (bits(response), received.value) == (
            expected(pair, [7] * length),
            blocks * BLOCK_BYTES,
        )


def test_a_request_that_ends_with_its_first_token_stays_at_the_prefill_rank(front):
    letter = OPTIONS | {"logit_bias": {97: 100}}
    with added(front, "steps_total") as steps, added(front, "kv_transfers_total") as transfers:
        for ending in ({"max_tokens": 1}, {"stop_token_ids": [97]}, {"stop": "a"}):
            assert list(front.client.complete("hello", **letter | ending).token_ids) == [97]
    assert (steps.value, transfers.value) == (0, 0)


def test_a_hundred_cancellations_at_the_hand_off(pair, front):
    def cancel(index):
        stream = front.client.generate([index] * 100, max_tokens=2000, ignore_eos=True)
        next(stream)
        stream.close()

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(cancel, range(100)))
    front.wait_idle()
    assert alone(front.client, [([3] * 100, OPTIONS)]) == [expected(pair, [3] * 100)]


def test_a_transfer_holds_up_no_step_and_one_that_ends_after_its_cancel_frees_both(pair, cluster):
    decoder = cluster.router(pair.model, [pair.decode.scheduler]).wait_ready()
    reference = expected(pair, [9] * 40)
    with mid_transfer(pair, pair.front.wait_ready(2)) as (_, stream):
        assert bits(decoder.client.complete([9] * 40, **OPTIONS)) == reference
        stream.close()
        pair.front.wait_for("kv_blocks_in_use", [0, 3])
    pair.front.wait_idle()
    assert bits(decoder.client.complete([9] * 40, **OPTIONS)) == reference


@pytest.mark.parametrize("victim", ["prefill", "decode"])
def test_either_side_killed_mid_transfer(pair, front, victim):
    reference, worker = expected(pair, [5] * 40), getattr(pair, victim).worker
    with added(front, "prefill_tokens_total") as computed:
        with mid_transfer(pair, front) as (first, stream):
            worker.kill()
        assert bits(join_responses([first, *stream])) == reference
    assert computed.value == (40 if victim == "prefill" else 0)
    worker.start()


def test_the_router_killed_mid_transfer(pair, front, cluster):
    doomed = cluster.router(pair.model, pair.schedulers).wait_ready(2)
    with mid_transfer(pair, doomed):
        doomed.service.kill()
        front.wait_for("kv_blocks_in_use", [0, 3])


def test_a_lease_expires_and_the_decode_rank_computes_the_prompt(pair, front):
    reference, scheduler = expected(pair, [5] * 40), pair.prefill.scheduler
    scheduler.kill()
    front.wait_for("rank_ready", [1, 0])
    scheduler.arguments += ["--lease-seconds", "0.3"]
    scheduler.start()
    stream = front.wait_ready(2).client.generate([5] * 40, cache_salt="expires", **OPTIONS)
    with added(front, "kv_transfer_failures_total") as failures:
        with pair.decode.scheduler.frozen():
            first = next(stream)
            front.wait_for("kv_blocks_in_use", [0, 0])
        assert bits(join_responses([first, *stream])) == reference
    assert failures.value == 1
    wait_until(lambda: "the lease has ended" in pair.decode.worker.output)

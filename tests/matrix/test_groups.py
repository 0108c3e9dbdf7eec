"""Each fixture on a group of three: the very bits of one rank, through chunks, slices, cache
hits, preemptions, drafts, hand-offs and the loss of a rank."""

import pytest

from tests.support import families
from tests.support.chunks import SLICED
from tests.support.cluster import bits
from tests.support.drafts import assert_drafts_change_nothing
from tests.support.families import EXPECTED
from tests.support.group import LONG, Group
from tests.support.prefixes import ALWAYS, cached_tokens, fetched, tokens
from tests.support.workload import alone, random_requests, together

pytestmark = pytest.mark.matrix

FLAGS = ("--block-size", 4, "--kv-blocks", 52, "--window-blocks", 14)
FLAGS += ("--state-slots", 20)
REQUESTS = random_requests(24)


@pytest.mark.parametrize("family", sorted(EXPECTED.keys() - families.IN_MAKE_TEST))
def test_three_ranks_give_the_bits_of_one(cluster, tmp_path, monkeypatch, family):
    folder = families.write(tmp_path / family, family)
    [worker] = cluster.workers(folder, 1, "--group", "lone", *FLAGS)
    roomy = ("--no-prefix-cache", "--max-step-tokens", 512, "--speculate", "off")
    roomy += ("--slice-ms", 0)
    scheduler = cluster.scheduler(worker, "--group", "lone", "--role", "prefill", *roomy)
    lone = cluster.router(folder, [scheduler])
    monkeypatch.setenv("HEADWAY_MAX_STEP_TOKENS", "19")
    monkeypatch.setenv("HEADWAY_ROLE", "decode")
    group = Group(cluster, folder, 3, *FLAGS, scheduler_flags=SLICED)
    monkeypatch.delenv("HEADWAY_ROLE")
    front, both = group.front, cluster.router(folder, [scheduler, *group.schedulers])

    expected = alone(lone.wait_ready().client, REQUESTS)
    assert together([both.wait_ready(4).client], REQUESTS) == expected
    assert both.total("kv_transfers_total") > both.total("kv_transfer_failures_total")
    for _ in range(10):  # Whether requests crowd each other out depends on how they meet.
        assert together([front.client], REQUESTS, spread=0) == expected
        if front.total("preemptions_total") and front.total("prefix_cache_hit_tokens_total"):
            break
    else:
        pytest.fail("no preemption, or no cache hit")

    assert all(group.total("slices_total", [rank]) for rank in range(3))

    assert_drafts_change_nothing(front, lone)

    with group.streaming(bits(lone.client.complete("hello", **LONG)), replays=1):
        group.workers[1].kill()
    group.wait_size(2)


@pytest.mark.parametrize(
    ("family", "per_token", "fixed"),  # In units of two bytes.
    [
        ("gpt_oss", 32, 2 * 12 * 32),  # A full layer, and two whose window of 10 spans 12 tokens.
        ("deepseek_v3", 3 * (18 + 8), 0),  # Three layers: the latent, and the rotary key.
        # One full layer, and three with float32 states: four matrices, and three past inputs.
        ("qwen3_5_moe_text", 32, 2 * 3 * (4 * 6 * 10 + 3 * 64)),
    ],
)
def test_a_cache_grows_as_its_architecture_says(cluster, tmp_path, family, per_token, fixed):
    """A hand-off carries all that a rank keeps of a prompt, so its bytes measure the cache."""
    folder = families.write(tmp_path / "model", family, max_position_embeddings=4096)
    flags = ("--block-size", 4, "--kv-blocks", 1024, "--window-blocks", 4)  # One window of 10.
    front = cluster.serve(folder, "--prefill-ranks", 1, "--decode-ranks", 1, *flags).wait_ready(2)
    for length in (40, 400, 4000):
        before = front.total("kv_transfer_bytes_total")
        front.client.complete([length % 251] * length, max_tokens=20, ignore_eos=True)
        front.wait_idle()
        moved = front.total("kv_transfer_bytes_total") - before
        assert moved == 2 * (length * per_token + fixed)


@pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v3", "qwen3_5_moe_text"])
def test_every_kind_of_cache_comes_from_a_peer_and_from_the_disk(cluster, tmp_path, family):
    folder = families.write(tmp_path / "model", family, max_position_embeddings=4096)
    flags = ("--kv-blocks", 256, "--state-slots", 30, "--ranks", 1, *ALWAYS)
    store = ("--kv-cache-dir", tmp_path / "store")
    reference = cluster.serve(folder, *flags, "--no-prefix-cache")
    writer = cluster.serve(folder, *flags, *store)
    pair = cluster.serve(folder, *flags, "--groups", 2, "--routing", "round-robin")
    first_turn = tokens(1, 330)
    next_turn = first_turn + tokens(2, 40)

    assert cached_tokens(writer.wait_ready(), reference.wait_ready(), first_turn) == 0
    writer.service.kill()
    reader = cluster.serve(folder, *flags, *store)

    assert cached_tokens(pair.wait_ready(2), reference, first_turn) == 0
    assert cached_tokens(pair, reference, next_turn) == fetched(pair, "peer") == 320
    assert (
        cached_tokens(reader.wait_ready(), reference, next_turn) == fetched(reader, "disk") == 320
    )

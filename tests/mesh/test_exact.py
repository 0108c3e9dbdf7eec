"""Invariant 5: however a request is scheduled, it gets the bits that it gets alone on one rank."""

import pytest

from headway import RequestError
from tests.support import tiny
from tests.support.chunks import SLICED, ChunkLog
from tests.support.cluster import bits
from tests.support.workload import alone, random_requests, together

SMALL = ("--max-step-tokens", 11)
EAGER = ("--max-step-tokens", 33, "--dispatch", "eager")
FITTED = ()
SLICES = ("--max-step-tokens", 33, *SLICED)


@pytest.mark.parametrize(
    ("ranks", "threads", "block_size", "schedules"),
    [
        (1, 2, 1, [SMALL, EAGER, FITTED, SLICES]),
        (2, 1, 16, [SMALL, FITTED, SLICES]),
        pytest.param(3, 2, 5, [SMALL, EAGER, SLICES], marks=pytest.mark.slow),
        pytest.param(4, 1, 32, [EAGER, (*EAGER, *SLICED)], marks=pytest.mark.slow),
    ],
    ids=["1", "2", "3", "4"],
)
def test_in_random_company(cluster, tiny_model, workload, ranks, threads, block_size, schedules):
    requests, expected = workload
    pool = ("--block-size", block_size, "--kv-blocks", 160 // block_size)
    chunks = ChunkLog(cluster)
    workers = cluster.workers(tiny_model, ranks, "--threads", threads, *pool, env=chunks.env)
    for seed, flags in enumerate(schedules):
        slices_before = chunks.events()["slice"]
        schedulers = [cluster.scheduler(worker, *flags) for worker in workers]
        front = cluster.router(tiny_model, schedulers).wait_ready(ranks)
        assert together([front.client], requests * 2, seed) == expected * 2
        assert front.total("preemptions_total") > 0
        assert front.total("prefix_cache_hit_tokens_total") > 0
        assert all(front.series("prefill_tokens_total"))
        assert SLICED[0] not in flags or chunks.events()["slice"] > slices_before + 10
        front.wait_idle()
        for service in (*schedulers, front.service):
            service.kill()


def test_eight_requests_in_a_pool_that_holds_three(cluster, tiny_model, reference):
    front = cluster.serve(tiny_model, "--ranks", 1, "--kv-blocks", 24).wait_ready()
    options = {"max_tokens": 120, "logprobs": 1, "ignore_eos": True, "frequency_penalty": 0.1}
    requests = [([index] * 8, options | {"seed": index}) for index in range(8)]
    assert together([front.client], requests, spread=0) == alone(reference.client, requests)
    assert front.total("preemptions_total") > 0

    assert "context limit is 384 tokens, set by the KV pool" in front.service.output
    with pytest.raises(
        RequestError, match="300 tokens and max_tokens is 85, but the context limit is 384"
    ):
        front.client.complete([1] * 300, max_tokens=85)
    assert len(front.client.complete([1] * 300, max_tokens=84, ignore_eos=True).token_ids) == 84


@pytest.mark.slow
def test_five_ranks_that_all_send_far_more_than_a_grpc_message_at_once(cluster, tmp_path):
    model = tiny.write(
        tmp_path / "wide", hidden_size=1536, head_dim=8, num_hidden_layers=1, num_experts_per_tok=8
    )
    flags = ("--kv-blocks", 256, "--max-step-tokens", 2048)
    one, five = (cluster.serve(model, "--ranks", ranks, *flags) for ranks in (1, 5))
    requests = [
        (
            [(index + 1) * at % 251 for at in range(1500)],
            {"max_tokens": 2, "seed": 1, "prompt_logprobs": 0},
        )
        for index in range(5)
    ]
    expected = alone(one.wait_ready().client, requests)
    assert together([five.wait_ready(5).client], requests, spread=0) == expected


def test_the_paddle_back_end_serves_the_same_model_on_two_ranks(cluster, tiny_model):
    flags = ("--activations", "float32", "--kv-dtype", "float32", "--kv-blocks", 64)
    native = cluster.serve(tiny_model, "--ranks", 1, *flags)
    oracle = cluster.serve(tiny_model, "--ranks", 2, "--kernels", "paddle", *flags)
    for prompt, options in random_requests(4, most_tokens=6):
        ours, theirs = (
            front.wait_ready().client.complete(prompt, **options) for front in (native, oracle)
        )
        assert ours.token_ids == theirs.token_ids
        for one, other in zip(ours.logprobs, theirs.logprobs, strict=True):
            assert list(one.top_logprobs) == pytest.approx(list(other.top_logprobs), abs=1e-3)


def test_a_request_whose_logits_are_not_finite_fails_alone(cluster, tmp_path, reference):
    weights = tiny.tensors()
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"].copy()
    weights["model.embed_tokens.weight"][13] = float("nan")
    model = tiny.write(tmp_path / "poisoned", weights=weights, tie_word_embeddings=False)
    front = cluster.serve(model, "--ranks", 2).wait_ready(2)
    options = {
        "max_tokens": 300,
        "seed": 3,
        "logprobs": 1,
        "ignore_eos": True,
        "logit_bias": {13: -100},
    }
    healthy = front.client.generate([1, 2, 3], **options)
    tokens = list(next(healthy).token_ids)
    for scoring in (None, 0, None, 0):
        with pytest.raises(RequestError, match=r"INTERNAL: .* not finite"):
            front.client.complete([1, 13] * 20, prompt_logprobs=scoring)
    tokens += [token for response in healthy for token in response.token_ids]
    expected = reference.client.complete([1, 2, 3], **options)
    assert tokens == list(expected.token_ids)
    after = front.client.complete([1, 2, 3], **options)
    assert after.system_fingerprint != expected.system_fingerprint  # One weight is another.
    after.system_fingerprint = expected.system_fingerprint
    assert bits(after) == bits(expected)
    front.wait_idle()


@pytest.mark.parametrize(
    "rounding", [("--quantize=int4",), ("--quantize=int8", "--activations=float32")], ids=" ".join
)
@pytest.mark.slow
def test_rounding_on_three_ranks_gives_the_bits_of_one(cluster, tiny_model, workload, rounding):
    requests, unquantised = workload
    flags = (*rounding, "--ranks")
    one = cluster.serve(tiny_model, *flags, 1, "--no-prefix-cache", "--max-step-tokens", 8192)
    three = cluster.serve(tiny_model, *flags, 3, "--block-size", 5, "--kv-blocks", 32, *SMALL)
    expected = alone(one.wait_ready().client, requests)
    assert all(ours != theirs for ours, theirs in zip(expected, unquantised, strict=True))
    assert together([three.wait_ready(3).client], requests * 2) == expected * 2
    assert three.total("preemptions_total") > 0
    assert three.total("prefix_cache_hit_tokens_total") > 0

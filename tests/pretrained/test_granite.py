"""The default model, against transformers' results and against itself."""

import json
from datetime import datetime
from pathlib import Path

import numpy as np
import pytest
from llguidance import LLMatcher

from headway.common.model.grammars import load_tokenizer
from headway.common.model.model_files import DEFAULT_MODEL, fetch
from headway.engine.sampling.grammars import GrammarState
from headway.engine.sampling.job_pool import JobPool
from headway.models.loading.source import ModelConfig
from headway.router.text.chat_template import Chat
from headway.router.text.vocabulary import Vocabulary
from headway.v1.worker_pb2 import CompileGrammar
from tests.figures.footprint import peak_bytes
from tests.support.cluster import Cluster
from tests.support.workload import alone, random_requests, together

pytestmark = [pytest.mark.model, pytest.mark.timeout(900)]

CASES = json.loads((Path(__file__).parents[1] / "data/granite-moe.json").read_text())["cases"]


@pytest.fixture(scope="module")
def folder():
    return fetch(DEFAULT_MODEL, weights=True)


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_reference_cases_and_the_memory_they_take(cluster, folder, ranks):
    front = cluster.serve(
        DEFAULT_MODEL, "--ranks", ranks, "--activations", "float32", "--kv-dtype", "float32"
    ).wait_ready(ranks)
    errors = []
    for case in CASES:
        response = front.client.complete(
            case.get("messages") or case["prompt"],
            max_tokens=24,
            temperature=0,
            logprobs=20,
            return_prompt_token_ids=True,
        )
        assert list(response.prompt_token_ids) == case["prompt_token_ids"]
        assert list(response.token_ids) == case["token_ids"]
        assert response.text == case["text"]
        for ours, ids, logprobs in zip(
            response.logprobs, case["top_token_ids"], case["top_logprobs"], strict=True
        ):
            top = dict(zip(ours.top_token_ids, ours.top_logprobs, strict=True))
            errors += [top[id] - logprob for id, logprob in zip(ids, logprobs, strict=True)]
            errors.append(ours.logprob - logprobs[0])
    worst = np.abs(errors).max()  # Unlike Python's max, it keeps a NaN.
    print(f"largest difference in a log-probability: {worst:.6f}")
    assert worst < 0.005

    spec, checkpoint = ModelConfig(folder).spec, (folder / "model.safetensors").stat().st_size
    experts = spec.weight_bytes(spec.experts) - spec.weight_bytes(0)
    own = checkpoint - experts + experts / ranks
    kv = max(len(case["prompt_token_ids"]) + 24 for case in CASES) * spec.kv_bytes_per_token(
        "float32"
    )
    peaks = [peak_bytes(worker) for worker in front.service.children("headway worker")]
    assert len(peaks) == ranks
    assert all(own < peak < own + 0.25 * checkpoint + kv for peak in peaks)


@pytest.fixture(scope="module")
def workload(tmp_path_factory):
    requests = random_requests(12, vocab=49_000, longest=60, most_tokens=24)
    with Cluster(tmp_path_factory.mktemp("one")) as single:
        front = single.serve(
            DEFAULT_MODEL, "--ranks", 1, "--no-prefix-cache", "--max-step-tokens", 512
        )
        return requests, alone(front.wait_ready().client, requests)


def test_three_ranks_in_company_give_the_bits_of_one_rank_alone(cluster, workload):
    requests, expected = workload
    flags = ("--block-size", 4, "--kv-blocks", 24, "--max-step-tokens", 23)
    front = cluster.serve(DEFAULT_MODEL, "--ranks", 3, *flags).wait_ready(3)
    assert together([front.client], requests, spread=1) == expected
    assert front.total("preemptions_total") > 0
    assert front.total("prefix_cache_hit_tokens_total") > 0


def test_a_prefill_rank_and_two_decode_ranks_give_the_bits_of_one_rank(cluster, workload):
    requests, expected = workload
    front = cluster.serve(DEFAULT_MODEL, "--prefill-ranks", 1, "--decode-ranks", 2).wait_ready(3)
    assert together([front.client], requests, spread=1) == expected
    *decode, prefill = front.series("prefill_tokens_total")
    assert decode == [0, 0] and prefill > 0
    assert all(front.series("kv_transfer_bytes_total")[:2])
    front.wait_idle()


def test_a_grammar_taken_up_half_way_gives_the_masks_that_it_gave_live(folder):
    """Its masks cost more than one step may spend, unless earlier ones have been worked out."""
    tokenizer, grammar = load_tokenizer(folder), LLMatcher.grammar_from_regex("(.{0,100}a){50}")

    def state(output):
        order = CompileGrammar(grammar=grammar, output_token_ids=output)
        return GrammarState(tokenizer, order, JobPool(1, slow_seconds=60))

    tokens = tokenizer.tokenize_str(" and" * 6)
    live = state([])
    for token in tokens:
        live.mask()
        live.advance(token)
    assert any(live.mask()) and state(tokens).mask() == live.mask()


def test_a_chat_with_no_system_message_gets_the_date_once(folder):
    vocabulary = Vocabulary(folder)
    ids = vocabulary.encode_chat(Chat([{"role": "user", "content": "Hi"}]), None, 999).ids
    assert vocabulary.tokenizer.decode(ids, skip_special_tokens=False) == (
        "<|start_of_role|>system<|end_of_role|>Knowledge Cutoff Date: April 2024.\n"
        f"Today's Date: {datetime.now():%B %d, %Y}.\n"
        "You are Granite, developed by IBM. You are a helpful AI assistant.<|end_of_text|>\n"
        "<|start_of_role|>user<|end_of_role|>Hi<|end_of_text|>\n"
        "<|start_of_role|>assistant<|end_of_role|>"
    )
    assert ids.count(49152) == 3

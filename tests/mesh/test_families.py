"""Families on three ranks: transformers' results, in the very bits of one rank."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from numpy.testing import assert_allclose

from headway.models.families import FAMILIES
from headway.ops.checks.inputs import ints, uniform_draws
from headway.ops.cpu import CpuOps
from tests.support import families
from tests.support.cluster import PATIENCE
from tests.support.families import EXPECTED, TOLERANCE
from tests.support.ops import logits, tensor


def on_one_rank(folder, tokens):
    """The log-probability of each token after the first."""
    rows = range(len(tokens) - 1)
    scoring = uniform_draws([0.0] * len(rows), alternatives=0)._replace(given=ints(tokens[1:]))
    scores = tensor(logits(folder, tokens=tokens, wanted=rows))
    return CpuOps(1).sample(scores, scoring).logprobs.tolist()


@pytest.mark.parametrize("family", sorted(EXPECTED))
@pytest.mark.slow
def test_three_ranks(cluster, tmp_path, family):
    prompt, case = EXPECTED[family]["prompt"], EXPECTED[family]["cases"]["saved"]
    folder = families.write(tmp_path / family, family)
    flags = (
        "--activations",
        "float32",
        "--kv-dtype",
        "float32",
        "--kv-blocks",
        64,
        "--max-step-tokens",
        19,
    )
    front = cluster.serve(folder, "--ranks", 3, *flags).wait_ready(3)
    options = {"max_tokens": len(case["token_ids"]), "temperature": 0, "ignore_eos": True}

    def ask(_):
        return front.client.complete(
            prompt, logprobs=0, prompt_logprobs=0, timeout=PATIENCE, **options
        )

    responses = [ask(0)]  # The other ranks run empty batches.
    with ThreadPoolExecutor(9) as pool:
        responses += pool.map(ask, range(9))
    alone = on_one_rank(folder, prompt + case["token_ids"])
    assert_allclose(alone, case["logprobs"], rtol=0, atol=TOLERANCE)
    for response in responses:
        assert list(response.token_ids) == case["token_ids"]
        assert [s.logprob for s in [*response.prompt_logprobs, *response.logprobs]] == alone
    assert all(front.series("prefill_tokens_total"))
    assert front.total("empty_steps_total") > 0


def test_a_multimodal_checkpoint_serves_its_text_part_with_constraints(cluster, tmp_path):
    family = next(one for one in FAMILIES if one.multimodal)
    folder = families.write_multimodal(tmp_path / "model", family)
    front = cluster.serve(folder, "--ranks", 1, "--kv-blocks", 64).wait_ready()
    assert re.fullmatch("[a-c]{4}", front.client.complete("hello", regex="[a-c]{4}").text)
    assert front.get("/v1/models")[0] == 200

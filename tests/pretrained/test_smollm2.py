"""A real dense Llama, against transformers' answers."""

import json
from pathlib import Path

import numpy as np
import pytest

pytestmark = [pytest.mark.model, pytest.mark.timeout(900)]

REFERENCE = json.loads((Path(__file__).parents[1] / "data/smollm2.json").read_text())


def test_it_chats_as_it_does_in_transformers(cluster):
    flags = ("--ranks", 2, "--activations", "float32", "--kv-dtype", "float32", "--kv-blocks", 64)
    front = cluster.serve(REFERENCE["model"], *flags).wait_ready(2)
    errors = []
    for case in REFERENCE["cases"]:
        response = front.client.complete(
            case["messages"],
            max_tokens=REFERENCE["max_tokens"],
            temperature=0,
            logprobs=0,
            return_prompt_token_ids=True,
        )
        assert list(response.prompt_token_ids) == case["prompt_token_ids"]
        assert list(response.token_ids) == case["token_ids"]
        assert response.text == case["text"]
        for scores, expected in zip(response.logprobs, case["logprobs"], strict=True):
            errors.append(scores.logprob - expected)
    worst = np.abs(errors).max()  # Unlike Python's max, it keeps a NaN.
    print(f"largest difference in a log-probability: {worst:.6f}")
    assert worst < 0.001
    assert "WARNING" not in front.service.output

"""Random requests, for tests that compare a mesh with a reference."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

from tests.support.cluster import PATIENCE, bits

REFERENCE = ("--ranks", 1, "--threads", 1, "--no-prefix-cache", "--max-step-tokens", 8192)
REFERENCE += ("--kv-blocks", 1024, "--speculate", "off", "--slice-ms", 0)


def random_requests(count, seed=0, vocab=256, longest=90, most_tokens=40):
    """(prompt, options) pairs that share a few prefixes and use every sampling feature."""
    rng = random.Random(seed)

    def tokens(length):
        return [rng.randrange(vocab) for _ in range(length)]

    stems = [tokens(rng.randint(longest // 3, longest // 2)) for _ in range(3)]
    features = [
        {"top_k": 7},
        {"top_p": 0.8},
        {"min_p": 0.05},
        {"presence_penalty": 0.7, "frequency_penalty": 0.3},
        {"repetition_penalty": 1.4},
        {"logit_bias": {3: 2.5, 70: -100}},
        {"prompt_logprobs": 2},
        {"regex": r"[a-f]{2}(-[0-9]{3}é){200,}", "ignore_eos": False},
    ]
    requests = []
    for index in range(count):
        options = {
            "max_tokens": rng.randint(most_tokens // 3, most_tokens),
            "temperature": [0, 0.7, 1.3][index % 3],
            "seed": rng.randrange(-(2**63), 2**63),
            "logprobs": 3,
            "ignore_eos": True,
            "priority": rng.randint(-1, 1),
        }
        options |= features[index % len(features)] | rng.choice([{}, *features])
        requests.append((rng.choice([[], *stems]) + tokens(rng.randint(1, longest // 2)), options))
    return requests


def alone(client, requests):
    return [
        bits(client.complete(prompt, timeout=PATIENCE, **options)) for prompt, options in requests
    ]


def together(clients, requests, seed=0, spread=0.05):
    """Sends all at random moments, each through a random client."""
    rng = random.Random(seed)

    def send(client, delay, prompt, options):
        time.sleep(delay)
        return bits(client.complete(prompt, timeout=PATIENCE, **options))

    with ThreadPoolExecutor(len(requests)) as pool:
        sent = [
            pool.submit(send, rng.choice(clients), rng.uniform(0, spread), *r) for r in requests
        ]
    return [future.result() for future in sent]

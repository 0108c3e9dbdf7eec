"""What a folder's small files say reaches the answers of a whole mesh."""

import subprocess

from tests.support import cases
from tests.support.cluster import HEADWAY
from tests.support.token_files import X, decoder, token


def test_a_greedy_model_with_a_token_in_its_config(cluster, tmp_path):
    changes = decoder({X: token("<|x|>")}) | {"generation_config.json": {"do_sample": False}}
    model = cases.write(tmp_path / "model", changes | {"vocab_size": X + 1})
    front = cluster.serve(model, "--ranks", 1, "--max-model-len", "1K").wait_ready()
    request = {"prompt": "a<|x|>", "max_tokens": 12, "n": 8, "seed": 1}

    def texts(**fields):
        body = front.post("/v1/completions", request | fields).json()
        assert body["usage"]["prompt_tokens"] == 2
        return {choice["text"] for choice in body["choices"]}

    [greedy] = texts()
    assert len(texts(temperature=1)) > 1
    command = [*HEADWAY, "generate", "a<|x|>", "--max-tokens", "12", "--address", front.address]
    assert subprocess.check_output(command).decode() == greedy
    assert front.post("/tokenize", {"prompt": "a"}).json()["max_model_len"] == 1024

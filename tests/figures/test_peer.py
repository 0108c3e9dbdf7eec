"""A peer is compared fairly, or refused."""

import json
import math
import struct
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest

from headway.bench.samples import Run, Sample
from headway.common.errors import HeadwayError
from tests.figures.divergence import mean_divergence, read_predictions
from tests.figures.peer import find_peer
from tests.figures.turns import sent_token_by_token


def found(slots=16, size=2001, n_params=1000, erasable=16):
    pages = {
        "/props": {"total_slots": slots},
        "/v1/models": {"data": [{"meta": {"size": size, "n_params": n_params}}]},
    }

    pages |= {f"/slots/{slot}?action=erase": {} for slot in range(erasable)}

    class Pages(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if self.path in pages else 404)
            self.end_headers()
            self.wfile.write(json.dumps(pages.get(self.path)).encode())

        do_POST = do_GET

    with HTTPServer(("127.0.0.1", 0), Pages) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            return find_peer(f"http://127.0.0.1:{server.server_port}/", "F16")
        finally:
            server.shutdown()


def test_a_fair_peer_is_found():
    assert found()[1:] == (2001, 16)


@pytest.mark.parametrize(
    ("difference", "cause"),
    [
        ({"slots": 4}, "--parallel 16"),
        ({"size": 1063}, "8.5 bits a weight, so its weights are not F16"),
        ({"erasable": 15}, "start it with --slot-save-path"),
        ({"slots": None}, "does not answer as a llama-server"),
        ({"n_params": 0}, "does not answer as a llama-server"),
    ],
)
def test_another_is_refused(difference, cause):
    with pytest.raises(HeadwayError, match=cause):
        found(**difference)


def test_a_request_whose_token_one_server_held_back_counts_for_neither():
    def run(*chunk_counts):
        samples = [
            Sample(at, at, 5, 3, [(at + 1, 1)] * chunks, usage_tokens=3)
            for at, chunks in enumerate(chunk_counts)
        ]
        return Run("server", 1, samples)

    kept = sent_token_by_token([run(3, 3, 2, 3), run(3, 2, 3, 3)])
    assert [[sample.sent for sample in one.samples] for one in kept] == [[0, 3], [0, 3]]


def predictions_file():
    """One chunk of 6 tokens, so two rows, over a vocabulary of 3."""
    rows = [struct.pack("<ff4H", 0.5, -4, 0, 2, 6, 0), struct.pack("<ff4H", 1, -9, 8, 1, 0, 0)]
    return b"".join([b"_logits_", struct.pack("<9i", 6, 3, 1, 0, 1, 2, 2, 1, 0), *rows])


def test_the_peers_predictions_are_read(tmp_path):
    (path := tmp_path / "logits").write_bytes(predictions_file())
    read = read_predictions(path)
    assert read.tokens.tolist() == [[0, 1, 2, 2, 1, 0]]
    assert read.positions == range(3, 5)
    assert read.logprobs(0).tolist() == [[-4, -3, -1], [-1, -8, -9]]


@pytest.mark.parametrize("data", [b"", b"GGUF" * 20, predictions_file()[:-1]])
def test_a_broken_file_of_them_is_refused(tmp_path, data):
    (path := tmp_path / "logits").write_bytes(data)
    with pytest.raises(HeadwayError, match="not a whole file of llama-perplexity"):
        read_predictions(path)


def test_predictions_with_llama_cpps_floor_are_refused(tmp_path):
    rows = 2 * struct.pack("<ff4H", 16 / 65535, -16, 0, 2, 65535, 0)
    (path := tmp_path / "logits").write_bytes(predictions_file()[: -len(rows)] + rows)
    with pytest.raises(HeadwayError, match="floor would count against it"):
        read_predictions(path)


def test_divergence_is_from_the_true_distribution():
    true, other = np.log([[0.5, 0.5]]) + 7, np.log([[0.9, 0.1]])
    assert mean_divergence(true, other) == pytest.approx(math.log(5 / 3))

"""What quantised weights cost the default model, on model-written text that it cannot have seen."""

import functools
from pathlib import Path

import numpy as np
import pytest

from headway.common.model.model_files import DEFAULT_MODEL, fetch
from headway.engine.hardware import devices
from headway.engine.settings import Compute
from headway.ops.cpu import CpuOps
from headway.router.text.vocabulary import Vocabulary
from tests.support.ops import logits

TEXT = (Path(__file__).parents[1] / "data/ordinary-text.txt").read_text()


pytestmark = [pytest.mark.model, pytest.mark.timeout(900)]


@functools.cache
def predictions(**flags):
    compute = devices.resolve(Compute(device="cpu", **flags))
    folder = fetch(DEFAULT_MODEL, weights=True)
    tokens = Vocabulary(folder).encode(TEXT, 8192)[:2048]
    assert len(tokens) == 2048
    ops = CpuOps(2, precision=compute.precision)
    return logits(folder, ops, tokens, range(len(tokens)), compute.kv_dtype)


@pytest.mark.parametrize(
    ("quantize", "least_agreement", "most_divergence"),
    [(None, 0.98, 0.001), ("int8", 0.95, 0.01), ("int4", 0.85, 0.06)],
)
def test_the_defaults_predict_ordinary_text_as_float32_does(
    quantize, least_agreement, most_divergence
):
    full = predictions(activations="float32", kv_dtype="float32")
    small = predictions(quantize=quantize)
    agreement = np.mean(full.argmax(1) == small.argmax(1))
    divergence = np.mean([kl(*rows) for rows in zip(full, small, strict=True)])
    print(f"top tokens agree: {agreement:.2%}; mean KL divergence: {divergence:.5f}")
    assert agreement >= least_agreement
    assert 0 < divergence < most_divergence


def kl(*rows):
    p, q = (row.astype(np.float64) - row.max() for row in rows)
    p, q = (row - np.log(np.exp(row).sum()) for row in (p, q))
    return np.exp(p) @ (p - q)

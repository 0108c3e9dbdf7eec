"""How far the defaults' predictions lie from the float32 ones, beside the peer's formats.

The peer's come from `llama-perplexity --kl-divergence-base FILE`, which also stores the tokens.
"""

from collections.abc import Iterable, Mapping
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np

from headway.common.errors import HeadwayError
from headway.common.host.resources import cpu_quota
from headway.common.model import model_files
from headway.engine.hardware import devices, runtime
from headway.engine.settings import Compute
from headway.models.spec import ModelSpec
from headway.ops.precision import UNROUNDED, Precision
from tests.figures.formats import FORMATS
from tests.figures.report import AtMost, Figure, Figures

MAGIC = b"_logits_"
SHALLOW_FLOOR = 16  # llama.cpp raises each logit to this far below the best; ik_llama.cpp to 24.
HEADER = np.dtype([("magic", "S8"), ("context", "<i4"), ("vocabulary", "<i4"), ("chunks", "<i4")])


class Predictions(NamedTuple):
    """A text in chunks. Each position of a chunk's second half, but the last, has a row."""

    tokens: np.ndarray  # [chunks, context]
    rows: np.ndarray  # [chunks, positions], with a log-probability of least + step * code.
    vocabulary: int

    @property
    def positions(self) -> range:
        context = self.tokens.shape[1]
        return range(context // 2, context - 1)

    def logprobs(self, chunk: int) -> np.ndarray:
        rows = self.rows[chunk]
        return rows["least"][:, None] + rows["step"][:, None] * rows["codes"][:, : self.vocabulary]


def read_predictions(path: Path) -> Predictions:
    try:
        [header] = np.fromfile(path, HEADER, 1)
        if header["magic"] != MAGIC:
            raise ValueError(f"it does not begin with {MAGIC.decode()}")
        _, context, vocabulary, chunks = header.item()
        tokens = np.memmap(path, "<i4", "r", HEADER.itemsize, (chunks, context))
        row = [("step", "<f4"), ("least", "<f4"), ("codes", "<u2", vocabulary + vocabulary % 2)]
        shape = chunks, context - 1 - context // 2
        rows = np.memmap(path, row, "r", HEADER.itemsize + tokens.nbytes, shape)
    except (OSError, ValueError, OverflowError) as error:
        raise HeadwayError(f"{path} is not a whole file of llama-perplexity: {error}") from None
    if np.isclose(rows["step"].max() * 65535, SHALLOW_FLOOR):
        raise HeadwayError(f"{path} is of llama.cpp, whose floor would count against it")
    return Predictions(tokens, rows, vocabulary)


def mean_divergence(true: np.ndarray, other: np.ndarray) -> float:
    """Of two arrays of logits, [positions, vocabulary]."""
    p, q = (_log_softmax(logits) for logits in (true, other))
    return float((np.exp(p) * (p - q)).sum(1).mean())


def _mean_over_chunks(true: Iterable[np.ndarray], other: Iterable[np.ndarray]) -> float:
    return fmean(map(mean_divergence, true, other))


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(np.float64) - logits.max(1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(1, keepdims=True))


def divergence(model: str, spec: ModelSpec, files: Mapping[str, Path]) -> Figures:
    """`files` has the peer's predictions, by its name for their weights."""
    if not files:
        print("KL divergence: NOT MEASURED, as no --peer-logits was given")
        return
    theirs = {weights: read_predictions(path) for weights, path in files.items()}
    text = next(iter(theirs.values()))
    for weights, one in theirs.items():
        if one.vocabulary != spec.vocab_size or not np.array_equal(one.tokens, text.tokens):
            raise HeadwayError(f"{files[weights]} is of another model or another text")
    runtime.start_paddle(Compute(), cpu_quota())
    folder = model_files.fetch(model, weights=True)
    true = _logits(folder, text, UNROUNDED, "float32")
    for format in FORMATS:
        if (peer := theirs.get(format.peer_weights)) is None:
            print(f"{format.name}: NOT MEASURED, without --peer-logits {format.peer_weights}=FILE")
            continue
        picked = devices.resolve(format.compute)
        found = _logits(folder, text, picked.precision, picked.kv_dtype)
        ours = _mean_over_chunks(true, found)
        peers = _mean_over_chunks(true, map(peer.logprobs, range(len(true))))
        yield Figure(f"{format.name}: mean KL divergence", [ours], "", 6)
        yield Figure(f"  the peer's, in {format.peer_weights}", [peers], "", 6)
        yield Figure("  against the peer", [ours / peers], "x", 2, AtMost(1.1))


def _logits(
    folder: Path, text: Predictions, precision: Precision, kv_dtype: str
) -> list[np.ndarray]:
    from headway.models.loading.source import ModelSource
    from headway.ops.cpu import CpuOps
    from tests.support.ops import lone_rank, one_pass

    ops = CpuOps(cpu_quota(), precision=precision)
    rank = lone_rank(ModelSource(folder), ops, text.tokens.shape[1])
    return [one_pass(*rank, chunk.tolist(), text.positions, kv_dtype) for chunk in text.tokens]

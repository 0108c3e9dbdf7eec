"""Turns a step's hidden states into tokens and log-probabilities."""

import time
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from headway.common.errors import first_line
from headway.engine.sampling.grammars import GrammarError
from headway.engine.sampling.sequence import Sequence
from headway.engine.settings import LOGIT_ROWS
from headway.models.decoder import Decoder
from headway.ops.draws import FILTERS, Drawn, Draws, noise
from headway.ops.interface import Ops
from headway.v1.batch_pb2 import ForwardComplete, Outcome
from headway.v1.common_pb2 import TokenLogprobs

MASK_WAIT_SECONDS = 0.01  # For LOGIT_ROWS rows. A sequence whose mask takes longer is deferred.
NOT_FINITE = -1  # In place of a token, from the `sample` operation.


class Pick(NamedTuple):
    """A row whose logits are needed, for the token at `position`."""

    row: int
    sequence: Sequence
    position: int
    given: int  # The prompt token to score; -1 to draw.
    alternatives: int
    depth: int = 0  # The drafts before it.
    after: int = -1  # The last of those.


class Sampled(NamedTuple):
    """One row of what the `sample` operation gave."""

    token: int
    drawn: Drawn
    row: int


class _Outcomes:
    """Whatever goes wrong with one sequence fails that sequence alone."""

    def __init__(self, result: ForwardComplete) -> None:
        self._add = result.outcomes.add
        self._scored: dict[int, Outcome] = {}  # Those that have only scores of a prompt so far.
        self.failed: set[int] = set()

    def score(self, pick: Pick, sampled: Sampled) -> None:
        outcome = self._scored[pick.sequence.id] = self._next(pick)
        _copy_scores(sampled, pick, outcome.prompt_logprobs.add())

    def draw(self, pick: Pick, sampled: Sampled) -> None:
        pick.sequence.computed = pick.position
        pick.sequence.append(sampled.token)
        outcome = self._next(pick)
        outcome.token_id = sampled.token
        if pick.alternatives >= 0:
            _copy_scores(sampled, pick, outcome.logprobs)

    def defer(self, pick: Pick) -> None:
        pick.sequence.computed -= 1
        self._next(pick).deferred = True

    def fail(self, pick: Pick, error: Exception) -> None:
        self.failed.add(pick.sequence.id)
        outcome = self._next(pick)
        if isinstance(error, GrammarError):
            outcome.grammar_error = str(error)
        elif isinstance(error, FloatingPointError):
            outcome.error = str(error)
        else:
            outcome.error = f"sampling failed: {first_line(error)}"

    def _next(self, pick: Pick) -> Outcome:
        outcome = self._scored.pop(pick.sequence.id, None) or self._add()
        outcome.sequence_id = pick.sequence.id
        return outcome


def sample(model: Decoder, hidden: Tensor, picks: list[Pick], result: ForwardComplete) -> None:
    """`hidden` has a row for each pick. Fills `result`, and appends drawn tokens to sequences.

    A row that follows a draft is drawn only once that very token has been. So it gets the penalties
    and the mask that it would get in a step of its own.
    """
    outcomes = _Outcomes(result)
    for start in range(0, len(picks), LOGIT_ROWS):
        part = picks[start : start + LOGIT_ROWS]
        rows = hidden if len(part) == len(picks) else hidden[start : start + LOGIT_ROWS]
        logits = model.logits(rows)
        deadline = time.monotonic() + MASK_WAIT_SECONDS
        by_depth: dict[int, list[int]] = {}
        for row, pick in enumerate(part):
            by_depth.setdefault(pick.depth, []).append(row)
        for depth in sorted(by_depth):
            if due := [row for row in by_depth[depth] if _is_due(part[row], deadline)]:
                own = _take_rows(logits, due)
                _sample_rows(model.ops, own, [part[row] for row in due], deadline, outcomes)


def find_picks(ran: list[Sequence], counts: list[int], drafts: list[list[int]]) -> list[Pick]:
    """Of a pass that is about to compute `counts` more tokens of these sequences, drafts last."""
    picks = []
    end_row = 0
    for sequence, count, draft in zip(ran, counts, drafts, strict=True):
        end_row += count
        end, wanted = sequence.computed + count, sequence.to_score
        if wanted:
            for at in range(max(end - count, wanted.start), min(end, wanted.stop)):
                given = sequence.tokens[at + 1]
                alternatives = sequence.prompt_alternatives
                picks.append(Pick(end_row - end + at, sequence, at + 1, given, alternatives))
        if end >= len(sequence.tokens):
            for depth, after in enumerate([sequence.tokens[-1], *draft]):
                position = len(sequence.tokens) + depth
                row = end_row - 1 - len(draft) + depth
                picks.append(Pick(row, sequence, position, -1, sequence.alternatives, depth, after))
    return picks


def _is_due(pick: Pick, deadline: float) -> bool:
    if not pick.depth:
        return True
    tokens = pick.sequence.tokens
    return len(tokens) == pick.position and tokens[-1] == pick.after and _has_mask(pick, deadline)


def _has_mask(pick: Pick, deadline: float) -> bool:
    grammar = pick.sequence.grammar
    return pick.given >= 0 or grammar is None or grammar.wait(deadline)


def _take_rows(logits: Tensor, rows: list[int]) -> Tensor:
    if len(rows) == logits.shape[0]:
        return logits
    return paddle.index_select(logits, paddle.to_tensor(rows, "int32", logits.place))


def _sample_rows(
    ops: Ops, logits: Tensor, picks: list[Pick], deadline: float, outcomes: _Outcomes
) -> None:
    deferred = {pick for pick in picks if not _has_mask(pick, deadline)}
    for pick, sampled in zip(picks, _draw(ops, logits, picks, deferred), strict=True):
        if pick.sequence.id in outcomes.failed:
            continue
        if pick in deferred:
            outcomes.defer(pick)
        elif isinstance(sampled, Exception):
            outcomes.fail(pick, sampled)
        elif pick.given >= 0:
            outcomes.score(pick, sampled)
        else:
            outcomes.draw(pick, sampled)


def _draw(
    ops: Ops, logits: Tensor, picks: list[Pick], deferred: set[Pick]
) -> list[Sampled | Exception]:
    """Samples all rows at once. If that fails, it samples them one by one to find the cause."""
    try:
        drawn = ops.sample(logits, _draws(picks, deferred))
    except RuntimeError:  # The device has failed, which is no request's fault.
        raise
    except Exception as error:
        if len(picks) == 1:
            return [error]
        return [
            _draw(ops, logits[row : row + 1], [pick], deferred)[0] for row, pick in enumerate(picks)
        ]
    return [
        FloatingPointError("the model gave logits that are not finite")
        if token == NOT_FINITE
        else Sampled(token, drawn, row)
        for row, token in enumerate(drawn.ids.tolist())
    ]


def _draws(picks: list[Pick], deferred: set[Pick]) -> Draws:
    _, sequences, positions, given, alternatives, *_ = zip(*picks, strict=True)
    columns = zip(*(sequence.filters for sequence in sequences), strict=True)
    filters: dict[str, Any] = {
        name: np.array(column, dtype)
        for (name, dtype), column in zip(FILTERS.items(), columns, strict=True)
    }
    penalties = [pick.sequence.penalties for pick in picks if pick.given < 0]
    penalty_counts = [len(pick.sequence.penalties.ids) if pick.given < 0 else 0 for pick in picks]
    seeds = np.array([sequence.seed for sequence in sequences], np.int64)
    mask_rows, masks = np.full(len(picks), -1, np.int32), list[bytes]()
    for row, pick in enumerate(picks):
        if pick.sequence.grammar is not None and pick.given < 0 and pick not in deferred:
            mask_rows[row] = len(masks)
            masks.append(pick.sequence.grammar.mask())
    words = len(masks[0]) // 4 if masks else 0
    return Draws(
        **filters,
        noise=noise(seeds, np.array(positions, np.int64)),
        given=np.array(given, np.int32),
        alternatives=np.array(alternatives, np.int32),
        penalty_starts=np.cumsum([0, *penalty_counts], dtype=np.int32),
        penalty_ids=np.frombuffer(bytearray().join(one.ids for one in penalties), np.int32),
        penalty_factors=np.frombuffer(
            bytearray().join(one.factors for one in penalties), np.float32
        ),
        penalty_shifts=np.frombuffer(bytearray().join(one.shifts for one in penalties), np.float32),
        mask_rows=mask_rows,
        masks=np.frombuffer(bytearray().join(masks), np.int32).reshape(len(masks), words),
    )


def _copy_scores(sampled: Sampled, pick: Pick, scores: TokenLogprobs) -> None:
    token, drawn, row = sampled
    scores.token_id = token
    scores.logprob = drawn.logprobs[row]
    scores.top_token_ids.extend(drawn.top_ids[row, : pick.alternatives].tolist())
    scores.top_logprobs.extend(drawn.top_logprobs[row, : pick.alternatives].tolist())

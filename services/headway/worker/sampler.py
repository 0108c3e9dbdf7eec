"""Turns a step's hidden states into tokens and log-probabilities."""

from typing import NamedTuple

import numpy as np
from paddle import Tensor

from headway.models.decoder import Decoder
from headway.ops.draws import Drawn, Draws, noise
from headway.v1.common_pb2 import TokenLogprobs
from headway.v1.worker_pb2 import ForwardComplete
from headway.worker.sequence import Sequence

LOGIT_ROWS = 128  # Rows of logits held at once.


class Pick(NamedTuple):
    """A row whose logits are needed, for the token at `position`."""

    row: int
    sequence: Sequence
    position: int
    given: int  # The prompt token to score; -1 to draw.
    alternatives: int


def sample(model: Decoder, hidden: Tensor, picks: list[Pick], result: ForwardComplete) -> None:
    """`hidden` has a row for each pick. Fills `result`, and appends drawn tokens to sequences."""
    tokens: dict[int, int] = {}
    for start in range(0, len(picks), LOGIT_ROWS):
        part = picks[start : start + LOGIT_ROWS]
        rows = hidden if len(part) == len(picks) else hidden[start : start + LOGIT_ROWS]
        drawn = model.ops.sample(model.logits(rows), _draws(part))
        for index, (pick, token) in enumerate(zip(part, drawn.ids.tolist(), strict=True)):
            sequence = pick.sequence
            if token < 0 or sequence.id in tokens:
                tokens[sequence.id] = -1
                if sequence.guide is not None and sequence.guide.error:
                    result.grammar_errors[sequence.id] = sequence.guide.error
            elif pick.given >= 0:
                _copy_scores(drawn, index, pick, result.prompt_logprobs[sequence.id].tokens.add())
            else:
                tokens[sequence.id] = token
                sequence.append(token)
                if pick.alternatives >= 0:
                    _copy_scores(drawn, index, pick, result.logprobs[sequence.id])
    result.sequence_ids.extend(tokens)
    result.token_ids.extend(tokens.values())


def find_picks(ran: list[Sequence], counts: list[int]) -> list[Pick]:
    picks, end_row = [], 0
    for sequence, count in zip(ran, counts, strict=True):
        end_row += count
        end, wanted = sequence.computed, sequence.to_score
        for at in wanted and range(max(end - count, wanted.start), min(end, wanted.stop)):
            given, alternatives = sequence.tokens[at + 1], sequence.prompt_alternatives
            picks.append(Pick(end_row - end + at, sequence, at + 1, given, alternatives))
        if end == len(sequence.tokens):
            picks.append(Pick(end_row - 1, sequence, end, -1, sequence.alternatives))
    return picks


def _draws(picks: list[Pick]) -> Draws:
    _, sequences, positions, given, alternatives = zip(*picks, strict=True)
    temperature, top_p, min_p, top_k = zip(*(s.filters for s in sequences), strict=True)
    edits = [pick.sequence.edits for pick in picks if pick.given < 0]
    edit_counts = [len(pick.sequence.edits.ids) if pick.given < 0 else 0 for pick in picks]
    seeds = np.array([sequence.seed for sequence in sequences], np.int64)
    mask_rows, masks = np.full(len(picks), -1, np.int32), list[bytes]()
    for row, pick in enumerate(picks):
        if pick.sequence.guide is not None and pick.given < 0:
            mask_rows[row] = len(masks)
            masks.append(pick.sequence.guide.mask())
    words = len(masks[0]) // 4 if masks else 0
    return Draws(
        temperature=np.array(temperature, np.float32),
        top_p=np.array(top_p, np.float32),
        min_p=np.array(min_p, np.float32),
        noise=noise(seeds, np.array(positions, np.int64)),
        top_k=np.array(top_k, np.int32),
        given=np.array(given, np.int32),
        alternatives=np.array(alternatives, np.int32),
        edit_starts=np.cumsum([0, *edit_counts], dtype=np.int32),
        edit_ids=np.frombuffer(bytearray().join(e.ids for e in edits), np.int32),
        edit_penalties=np.frombuffer(bytearray().join(e.penalties for e in edits), np.float32),
        edit_shifts=np.frombuffer(bytearray().join(e.shifts for e in edits), np.float32),
        mask_rows=mask_rows,
        masks=np.frombuffer(bytearray().join(masks), np.int32).reshape(len(masks), words),
    )


def _copy_scores(drawn: Drawn, index: int, pick: Pick, scores: TokenLogprobs) -> None:
    scores.token_id = drawn.ids[index]
    scores.logprob = drawn.logprobs[index]
    scores.top_token_ids.extend(drawn.top_ids[index, : pick.alternatives].tolist())
    scores.top_logprobs.extend(drawn.top_logprobs[index, : pick.alternatives].tolist())

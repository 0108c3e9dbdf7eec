"""What a worker remembers of a request between steps, so that batches carry only changes."""

from array import array
from copy import deepcopy
from typing import NamedTuple

import numpy as np

from headway.engine.sampling.grammars import GrammarState
from headway.engine.sampling.penalties import Penalties
from headway.engine.sampling.thought_limit import Spell
from headway.ops.draws import FILTERS, noise_keys
from headway.ops.tensor import Tensor
from headway.v1.batch_pb2 import Admission


class Parked(NamedTuple):
    """The tokens after a sequence's computed ones, between two slices."""

    hidden: Tensor  # [tokens, hidden_size]
    layer: int  # The next that they go through.


class Sequence:
    """Its keys and values are in `blocks` for the first `computed` of `tokens`."""

    def __init__(self, admission: Admission, grammar: GrammarState | None, spell: Spell) -> None:
        self.id = admission.id
        self.grammar = grammar
        self.tokens = list(admission.token_ids)
        self.computed = admission.computed
        self.parked: Parked | None = None
        self.blocks = array("i", admission.block_ids)
        # By position, like `blocks`. Those that the window has passed are stale, and never read.
        self.window_blocks = array("i", [-1]) * admission.passed_blocks
        self.window_blocks.extend(admission.window_block_ids)
        sampling = deepcopy(admission.sampling)  # A view would keep the whole batch alive.
        length = admission.prompt_length
        self.penalties = Penalties(sampling, self.tokens[:length], self.tokens[length:], spell)
        self.filters = tuple(getattr(sampling, name) for name in FILTERS)
        self.noise_key = noise_keys(np.array([sampling.seed], np.int64)).item()
        self.alternatives = sampling.logprobs if sampling.HasField("logprobs") else None
        self.prompt_alternatives = sampling.prompt_logprobs
        # The positions whose logits score the prompt's next token.
        scoring = sampling.HasField("prompt_logprobs")
        self.to_score = range(admission.scored, length - 1 if scoring else 0)

    def blocks_for(self, window: int) -> "array[int]":
        return self.window_blocks if window else self.blocks

    def append(self, token: int) -> None:
        self.tokens.append(token)
        if self.penalties.follow_output:
            self.penalties.count(token)
        if self.grammar is not None:
            self.grammar.advance(token)

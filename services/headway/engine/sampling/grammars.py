"""Follows sequences through their grammars, on threads beside the forward pass."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial
from pathlib import Path

from llguidance import LLMatcher, LLTokenizer

from headway.common.errors import first_line
from headway.common.model.grammars import LIMITS, brief, load_tokenizer
from headway.engine.sampling.job_pool import JobPool
from headway.v1.worker_pb2 import CompileGrammar, GrammarCompiled

COMPILING_THREADS = 4
SLOW_COMPILE_SECONDS = 0.1
MASKING_THREADS = 2
SLOW_MASK_SECONDS = 0.005
STACK_BYTES = 32 << 20  # The router has seen each grammar compile in an eighth of this.


class GrammarError(Exception):
    """One sequence's grammar cannot be compiled, or followed any further."""


class GrammarState:
    """One sequence's place in its grammar. The mask for its next token is worked out during the
    pass that will draw it, and depends on nothing but the grammar and the output so far.

    Each has a matcher of its own, because copies of one share its work limit and its errors.
    """

    def __init__(self, tokenizer: LLTokenizer, order: CompileGrammar, masking: JobPool) -> None:
        """Raises GrammarError."""
        self._masking = masking
        self._kind = object()
        self._mask_bytes = 4 * -(-tokenizer.vocab_size // 32)
        self._matcher = LLMatcher(tokenizer, order.grammar, log_level=0, limits=LIMITS)
        # A mask for each token, as the first time: the limit on one mask's work counts on the
        # states that earlier ones have cached.
        mask = self._mask_after([])
        for token in order.output_token_ids:
            mask = self._mask_after([token])
        self._mask = Future[bytes]()
        self._mask.set_result(mask)

    def wait(self, deadline: float) -> bool:
        """Whether the mask is ready by then, on time.monotonic. A costly one is not waited for."""
        if not self._mask.done() and not self._masking.is_slow(self._kind):
            wait([self._mask], max(0, deadline - time.monotonic()))
        return self._mask.done()

    def when_ready(self, callback: Callable[[], None]) -> None:
        self._mask.add_done_callback(lambda _: callback())

    def mask(self) -> bytes:
        """A bit for each token that may come next. Raises GrammarError."""
        return self._mask.result()

    def advance(self, token: int) -> None:
        self._mask = Future()
        self._masking.submit(self._kind, partial(self._resolve, self._mask, token))

    def _resolve(self, mask: Future[bytes], token: int) -> None:
        try:
            mask.set_result(self._mask_after([token]))
        except BaseException as error:  # A panic in llguidance is not an Exception.
            mask.set_exception(GrammarError(first_line(error)))

    def _mask_after(self, tokens: list[int]) -> bytes:
        self._matcher.consume_tokens(tokens)
        mask = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            raise GrammarError(brief(self._matcher.get_error()))
        # llguidance keeps a spare bit, which takes a whole word if the size is a multiple of 32.
        return mask[: self._mask_bytes]


class GrammarStates:
    """Each sequence's GrammarState, from `compile` to `drop` or the end of its session."""

    def __init__(self, folder: Path) -> None:
        self._tokenizer = load_tokenizer(folder)
        self._compiling = JobPool(COMPILING_THREADS, SLOW_COMPILE_SECONDS)
        self._masking = JobPool(MASKING_THREADS, SLOW_MASK_SECONDS)
        threading.stack_size(STACK_BYTES)
        self._lock = threading.Lock()
        self._states: dict[tuple[int, int], GrammarState | None] = {}  # By session and id.
        self._session = 0

    def get(self, session: int, sequence_id: int) -> GrammarState | None:
        return self._states.get((session, sequence_id))

    def spell(self, tokens: list[int]) -> bytes:
        """Special tokens have made-up names, and so have all if there is no tokenizer."""
        if isinstance(self._tokenizer, str):
            return b"".join(b"<%d>" % token for token in tokens)
        return self._tokenizer.decode_bytes(tokens)

    def begin_session(self, session: int) -> None:
        with self._lock:
            self._session = session
            self._states.clear()

    def compile(
        self, session: int, order: CompileGrammar, done: Callable[[GrammarCompiled], None]
    ) -> None:
        """`done` is called on another thread. An order from another session is dropped."""
        with self._lock:
            if session == self._session:
                self._states[session, order.id] = None
                job = partial(self._compile, session, order, done)
                self._compiling.submit(hash(order.grammar), job)

    def drop(self, session: int, sequence_id: int) -> None:
        with self._lock:
            self._states.pop((session, sequence_id), None)

    def _compile(
        self, session: int, order: CompileGrammar, done: Callable[[GrammarCompiled], None]
    ) -> None:
        if (session, order.id) not in self._states:
            return
        compiled = GrammarCompiled(id=order.id)
        try:
            if isinstance(self._tokenizer, str):
                raise GrammarError(self._tokenizer)
            state = GrammarState(self._tokenizer, order, self._masking)
        except BaseException as error:  # A panic in llguidance is not an Exception.
            compiled.error = first_line(error)
        else:
            with self._lock:
                if (session, order.id) in self._states:
                    self._states[session, order.id] = state
        done(compiled)

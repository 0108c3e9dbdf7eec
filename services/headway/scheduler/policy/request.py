"""A request as its scheduler sees it."""

from copy import deepcopy
from dataclasses import dataclass, field
from enum import Enum, auto

from headway.scheduler.policy.lookup import Lookup
from headway.v1.batch_pb2 import Admission, Outcome
from headway.v1.common_pb2 import FINISH_REASON_UNSPECIFIED, FinishReason
from headway.v1.sampling_pb2 import Sampling
from headway.v1.scheduler_pb2 import FirstAdmission, Submission
from headway.v1.transfer_pb2 import Lease, PrefixHint, Source


class Status(Enum):
    NEW = auto()  # It waits for its grammar, or for a prefix.
    WAITING = auto()  # For its turn, a place and blocks.
    FETCHING = auto()
    RUNNING = auto()
    ENDED = auto()  # At this rank. A step or a lease may still hold its blocks.


@dataclass(eq=False, slots=True, kw_only=True)
class Holder:
    """What keeps blocks from being reused: a request, or a cached prefix while it is being read."""

    id: int
    blocks: list[int] = field(default_factory=list)
    window_blocks: list[int] = field(default_factory=list)  # Those that its next token sees.
    state_slot: int | None = None  # Has the recurrent state that its next token starts from.
    state_targets: dict[int, int] = field(default_factory=dict)  # Slots being written, by position.


@dataclass(eq=False, slots=True, kw_only=True)
class Request(Holder):
    """There is no prefill or decode phase: `computed` catches up with `tokens`, and each time it
    does, one more token is drawn. While it runs, `blocks` has room for what it computes."""

    tokens: list[int]  # The prompt, then the output.
    prompt_length: int
    max_length: int
    stop_ids: frozenset[int]
    sampling: Sampling
    tenant: str
    weight: float
    party: str
    priority: int
    status: Status = Status.NEW  # Only `Queue.move` changes it.
    since: float  # When it began to wait for its next turn.
    work: int = 0  # The tokens that it has to compute, as of then. 0 if it needs no turn.
    ticket: int = 0  # Rises with every change of any request's status.
    passed: bool = False  # Whether it was admitted ahead of one that found no room.
    preempted: bool = False  # At least once.
    accepted: bool  # Its call can no longer be refused.
    salt: str
    arrived: float
    arrival_step: int = 0  # The last step whose batch was formed before it came.
    step_wait: float = 0.0  # Seconds until that step ended.
    computed: int = 0  # It moves when a chunk ends.
    chunk: int = 0  # Tokens of its prompt that are on their way through the layers.
    scored: int = 0  # Prompt log-probabilities delivered.
    passed_blocks: int = 0  # Those before `window_blocks`, which its window no longer reaches.
    forks: set[int] = field(default_factory=set)  # Where other prompts part from it, in blocks.
    latest_saved: bytes = b""  # The hash of a saved state that its next one supersedes.
    hashes: list[bytes] = field(default_factory=list)  # Of its full blocks of tokens.
    first_admission: FirstAdmission | None = None  # When it first got its blocks, and its waits.
    drawn: int = 0  # Tokens drawn at this rank.
    lookup: Lookup | None = None
    draft: list[int] = field(default_factory=list)  # What the step in flight checks after `tokens`.
    hint: PrefixHint | None = None
    source: Source | None = None  # Who has its first `source_tokens`, until they have been fetched.
    source_tokens: int = 0
    fetch_end: int = 0  # The position up to which its latest admission fetches its blocks.
    fetched_lease: bool = False
    deferred: bool = False  # It joins no batch until the worker has its grammar's next mask.
    lease: Lease | None = None  # What to keep its blocks under, after its first token.

    @staticmethod
    def of(id: int, submission: Submission, now: float) -> "Request":
        prompt, routing = submission.prompt_token_ids, submission.routing
        request = Request(
            id=id,
            tokens=prompt[:] + submission.resumed.output_token_ids[:],
            prompt_length=len(prompt),
            max_length=len(prompt) + submission.max_tokens,
            stop_ids=frozenset(submission.stop_token_ids),
            sampling=deepcopy(submission.sampling),  # A view would keep the whole message alive.
            tenant=submission.tenant,
            weight=submission.weight or 1.0,
            party=submission.party,
            priority=submission.priority,
            since=now,
            accepted=routing.accepted,
            salt=submission.cache_salt,
            arrived=now,
            scored=submission.resumed.scored,
            hint=deepcopy(routing.hint) if routing.HasField("hint") else None,
        )
        if routing.HasField("lease"):
            request.source = Source(lease=routing.lease)
            request.source_tokens = len(request.tokens) - 1
        return request

    @property
    def is_taken_over(self) -> bool:
        """Whether another rank has handed it off, and its blocks are still there."""
        return self.source is not None and self.source.HasField("lease")

    @property
    def has_begun(self) -> bool:
        """Whether its client has had a token, from any rank."""
        return len(self.tokens) > self.prompt_length

    @property
    def remaining(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def skippable(self) -> int:
        """How many leading tokens may come from the cache: those whose logits nobody needs."""
        if self.sampling.HasField("prompt_logprobs") and self.scored < self.prompt_length - 1:
            return self.scored
        return len(self.tokens) - 1

    def admission(self) -> Admission:
        return Admission(
            id=self.id,
            token_ids=self.tokens,
            prompt_length=self.prompt_length,
            computed=self.computed,
            block_ids=self.blocks,
            sampling=self.sampling,
            scored=self.scored,
            window_block_ids=self.window_blocks,
            passed_blocks=self.passed_blocks,
        )


@dataclass(slots=True)
class Progress:
    """One outcome of a step, and what it means for the request."""

    request: Request
    outcome: Outcome
    finish: "FinishReason.ValueType" = FINISH_REASON_UNSPECIFIED
    first: bool = False  # Whether it has the first token that this rank drew for the request.
    failed: bool = False

    @property
    def handed_off(self) -> bool:
        return self.first and not self.finish and self.request.lease is not None

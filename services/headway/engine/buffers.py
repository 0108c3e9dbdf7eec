"""What a rank needs besides weights and caches. Each term is an upper bound: every rank at its
largest step, with every token scored, and all of them choosing this rank's experts."""

from abc import ABC, abstractmethod

from headway.common.host.resources import cpu_quota
from headway.common.steps.limits import BUDGET_CEILING, FEW_TOKENS, MAX_STEP_TOKENS, SEGMENT_ROWS
from headway.engine.settings import LOGIT_ROWS, Compute
from headway.models.spec import ModelSpec

FLOAT = 4


class Buffers(ABC):
    """In bytes. A device adds only what its libraries, its allocator and its kernels take."""

    step_sizes: range  # The limits on a step that a plan chooses from. It must fit the first.

    def __init__(self, spec: ModelSpec, ranks: int, compute: Compute) -> None:
        self._spec = spec
        self._ranks = ranks
        self._compute = compute
        self._token = FLOAT * (spec.hidden_size + spec.top_k)  # As it goes to a peer.
        self._results = FLOAT * spec.top_k * spec.hidden_size  # Of a token's experts.
        self._rotation = FLOAT * spec.context_length * spec.rotary_size

    def least(self) -> int:
        return self.total(self.step_sizes[0])

    def total(self, tokens: int) -> int:
        """When each rank has so many tokens in a step."""
        spec, rows = self._spec, min(tokens, LOGIT_ROWS)
        # Logits, and a copy of the rows that are drawn together.
        sampling = (self._kept(rows) + rows) * FLOAT * (spec.vocab_size + spec.hidden_size)
        return self._rotation + self._with_fixed(self._pass(tokens) + sampling)

    def _pass(self, tokens: int) -> int:
        spec, ranks = self._spec, self._ranks
        own = self._kept(tokens) * FLOAT * activation_width(spec) + self._token_scratch(tokens)
        if not spec.sparse_layers:
            return own
        # One call of the experts has the rank's tokens or its peers'. They join only in a small
        # step, or in the segment.
        joint = min(ranks * tokens, max(SEGMENT_ROWS, FEW_TOKENS * spec.experts // spec.top_k))
        rows = max(tokens, (ranks - 1) * tokens, joint)
        gathered = self._kept(rows) * (self._token + self._results)
        exchange = gathered + self._in_transit(tokens) if ranks > 1 else 0
        return own + self._expert_scratch(rows) + exchange

    @abstractmethod
    def _kept(self, rows: int) -> int:
        """The rows that a buffer takes once it has had every size up to this."""

    @abstractmethod
    def _token_scratch(self, tokens: int) -> int:
        """What the rank's own tokens take outside the tensors of the pass."""

    @abstractmethod
    def _expert_scratch(self, rows: int) -> int: ...

    @abstractmethod
    def _in_transit(self, tokens: int) -> int:
        """The exchange's copies of tokens and results."""

    @abstractmethod
    def _with_fixed(self, step: int) -> int:
        """`step`, and all that does not grow with it."""


class CpuBuffers(Buffers):
    LIBRARY_BYTES = 400 << 20  # Python, Paddle and gRPC, which start at about 335 MiB.
    VOCABULARY_BYTES = 1700  # For each token of it: llguidance's tokenizer, as it is built.
    OBJECT_BYTES = 2048  # For each token: its part of the batch, and its log-probabilities.
    SMALL_ROWS = 512  # Of the batch sizes that keep their own memory in a Workspace, together.
    # As in kernels/cpu: a thread's input rows of a product, and the scores of its attention.
    BAND_BYTES, MOST_SCORES, MANY_QUERIES, TILE_ROWS, LATENT_ROWS = 384 << 10, 1 << 20, 96, 12, 64

    step_sizes = range(32, MAX_STEP_TOKENS + 1)

    def _kept(self, rows: int) -> int:
        return rows + min(_bucket(rows), self.SMALL_ROWS)

    def _token_scratch(self, tokens: int) -> int:
        return tokens * self.OBJECT_BYTES

    def _expert_scratch(self, rows: int) -> int:
        """It is copied as it grows."""
        return 2 * rows * self._spec.top_k * FLOAT * (self._spec.expert_size + 2)

    def _in_transit(self, tokens: int) -> int:
        """Whether peers can share memory shows only when they meet, so both ways have room."""
        ranks, token, results = self._ranks, self._token, self._results
        peers = (ranks - 1) * tokens
        if self._compute.exchange == "collective":  # Gloo gathers what all send, in two copies.
            return (2 * ranks + 3) * peers * (token + results) + 3 * tokens * results
        # Tokens as sent, and in three forms as they arrive. Results as read, sent and received.
        by_grpc = (4 * peers + tokens) * token + (peers + 2 * tokens) * results
        if self._compute.exchange == "grpc":
            return by_grpc
        # A segment is reserved whole, among two ranks or more. Each maps the rows in use twice.
        segment_rows = max(SEGMENT_ROWS // 2, 2 * min(SEGMENT_ROWS, ranks * tokens))
        return by_grpc + segment_rows * (token + results)

    def _with_fixed(self, step: int) -> int:
        """Loading is over before the first step."""
        libraries = self.LIBRARY_BYTES + self.VOCABULARY_BYTES * self._spec.vocab_size
        return libraries + max(step + self._thread_scratch(), self._loading() + self._rotation)

    def _thread_scratch(self) -> int:
        """For products, attention and draws, on its own threads and on the cores of peers."""
        spec, own = self._spec, self._compute.threads or cpu_quota()
        threads = max(own, min(self._ranks * own, cpu_quota()))
        few = self.TILE_ROWS * spec.context_length
        many = min(self.MANY_QUERIES * spec.context_length, max(self.MOST_SCORES, few))
        each = 4 * self.BAND_BYTES + FLOAT * (many + few + 4 * spec.vocab_size)
        latent_width = spec.latent.rank + spec.plain_size if spec.latent else 0
        return threads * each + 2 * self.LATENT_ROWS * FLOAT * spec.heads * latent_width

    def _loading(self) -> int:
        """Weights as they are read and joined, before they are packed. The tables come first."""
        spec = self._spec
        table = 2 * spec.vocab_size * spec.hidden_size
        mlp = 3 * spec.hidden_size * max(_dense_size(spec), spec.shared_size, spec.expert_size)
        part = 2 * max(mlp, *map(spec.attention_weights, range(spec.layers)))
        layers = spec.layer_weights(spec.experts // self._ranks) // 2  # At least, in any format.
        return max(2 * table - layers, 2 * part)


class GpuBuffers(Buffers):
    LIBRARY_BYTES = 1 << 30  # Paddle's kernels and handles, and what its allocator cannot use.
    NCCL_BYTES_PER_PEER = 500_000_000  # Others' measurement of an all-to-all.
    MIN_STEP_TOKENS = 256
    MAX_PASS_BYTES = 8 << 30
    MAX_CHOICES = 1 << 22  # Of experts, in one call of the CUDA kernels.
    SPLIT_ROWS, STRANDS = 256, 8  # No fewer than in kernels/cuda/attention.cu.

    def __init__(self, spec: ModelSpec, ranks: int, compute: Compute) -> None:
        """There is one size of step: the largest whose buffers stay within the limits above."""
        super().__init__(spec, ranks, compute)
        uses_nccl = compute.exchange == "collective" and spec.sparse_layers
        self.nccl_bytes = (ranks - 1) * self.NCCL_BYTES_PER_PEER if uses_nccl else 0
        tokens = BUDGET_CEILING
        while tokens > self.MIN_STEP_TOKENS and (
            self._pass(tokens) > self.MAX_PASS_BYTES
            or _bucket((ranks - 1) * tokens) * spec.top_k > self.MAX_CHOICES
        ):
            tokens //= 2
        self.step_sizes = range(tokens, tokens + 1)

    def _kept(self, rows: int) -> int:
        """Its smaller forms stay, with the kernels or in Paddle's allocator."""
        return 2 * _bucket(rows)

    def _token_scratch(self, tokens: int) -> int:
        """The kernels copy a product's input as bfloat16, and a DeltaNet's as float32: under three
        bytes for each float of the pass. Latent attention also has each head's query and result
        in float32, and its result in bfloat16."""
        spec = self._spec
        latent = spec.heads * (10 * spec.latent.rank + 4 * spec.rotary_size) if spec.latent else 0
        return self._kept(tokens) * (3 * _unrouted_width(spec) + latent)

    def _expert_scratch(self, rows: int) -> int:
        """The inputs of both products in bfloat16, and two indices for each choice."""
        spec = self._spec
        return self._kept(rows) * (2 * spec.hidden_size + spec.top_k * (2 * spec.expert_size + 8))

    def _in_transit(self, tokens: int) -> int:
        if self._compute.exchange != "collective":  # One peer's results, on their way to the host.
            return self._kept(tokens * self._spec.top_k) * FLOAT * self._spec.hidden_size
        # Tokens as sent and as arrived, the peers' results, and three forms of the rank's own.
        peers = (self._ranks - 1) * tokens
        return 2 * (peers * (2 * self._token + self._results) + 3 * tokens * self._results)

    def _with_fixed(self, step: int) -> int:
        spec = self._spec
        width = spec.latent.rank if spec.latent else spec.head_size
        partial_sums = self._kept(self.SPLIT_ROWS) * self.STRANDS * spec.heads * (width + 2)
        penalised = self._kept(LOGIT_ROWS) * spec.vocab_size
        return self.LIBRARY_BYTES + self.nccl_bytes + FLOAT * (partial_sums + penalised) + step


def activation_width(spec: ModelSpec) -> int:
    """The floats of one token in all the tensors of a pass."""
    routed = spec.experts + spec.top_k * (2 + spec.hidden_size) if spec.sparse_layers else 0
    return _unrouted_width(spec) + routed


def _unrouted_width(spec: ModelSpec) -> int:
    width = 3 * spec.hidden_size + _dense_size(spec) + spec.shared_size + spec.shared_gate
    if latent := spec.latent:
        width += spec.query_width + 2 * latent.query_rank + latent.rank + spec.rotary_size
        width += spec.heads * latent.value_size
    else:
        width += (2 + spec.attention_gate) * spec.query_width + 2 * spec.key_width
    if delta := spec.delta:
        width += delta.channels + 2 * (delta.value_width + delta.value_heads)
    return width


def _dense_size(spec: ModelSpec) -> int:
    return spec.dense_size if len(spec.sparse_layers) < spec.layers else 0


def _bucket(rows: int) -> int:
    return 1 << (rows - 1).bit_length()

"""What a worker needs on its GPU besides weights and caches, and the largest step that it takes."""

from headway.common.steps.limits import BUDGET_CEILING
from headway.engine.settings import LOGIT_ROWS, Compute
from headway.models.spec import ModelSpec

MAX_STEP_TOKENS = BUDGET_CEILING
MIN_STEP_TOKENS = 256
MAX_STEP_BYTES = 8 << 30  # A step is halved until its buffers take no more than this.
MAX_CHOICES = 1 << 22  # Of experts, in one call of the CUDA kernels.
LIBRARY_BYTES = 1 << 30  # Paddle's kernels and handles, and what its allocator cannot use.
NCCL_BYTES_PER_PEER = 500_000_000  # Others' measurement of an all-to-all.
SPLIT_ROWS, STRANDS = 256, 8  # As in kernels/cuda/attention.cu.
# A buffer that grows leaves its smaller forms behind, with the kernels or in Paddle's allocator.
# They are powers of two, so together they take less than the largest.
GROWTH = 2


def step_tokens(spec: ModelSpec, ranks: int, compute: Compute) -> int:
    """The most tokens of one rank in a step. Each rank's buffers hold its peers' tokens, so all
    must agree: it depends on nothing that can differ within a group."""
    tokens = MAX_STEP_TOKENS
    while tokens > MIN_STEP_TOKENS and (
        step_bytes(spec, ranks, compute, tokens) > MAX_STEP_BYTES
        or _bucket((ranks - 1) * tokens) * spec.top_k > MAX_CHOICES
    ):
        tokens //= 2
    return tokens


def runtime_bytes(spec: ModelSpec, ranks: int, compute: Compute) -> int:
    """With every rank at its largest step."""
    tokens = step_tokens(spec, ranks, compute)
    fixed = LIBRARY_BYTES + _rotation_bytes(spec) + _sampling_bytes(spec) + _attention_bytes(spec)
    return fixed + nccl_bytes(spec, ranks, compute) + step_bytes(spec, ranks, compute, tokens)


def nccl_bytes(spec: ModelSpec, ranks: int, compute: Compute) -> int:
    uses_nccl = compute.exchange == "collective" and spec.sparse_layers
    return (ranks - 1) * NCCL_BYTES_PER_PEER if uses_nccl else 0


def step_bytes(spec: ModelSpec, ranks: int, compute: Compute, tokens: int) -> int:
    """What grows with the step, when each rank has so many tokens."""
    own = _bucket(tokens) * _activation_bytes(spec)
    if not spec.sparse_layers:
        return GROWTH * own
    hidden, top_k, peers = spec.hidden_size, spec.top_k, (ranks - 1) * tokens
    token, results = 4 * (hidden + top_k), 4 * top_k * hidden
    scratch = 2 * (hidden + top_k * spec.expert_size) + 8 * top_k
    kept = own + _bucket(max(tokens, peers)) * scratch + _bucket(peers) * results
    if not peers:
        passing = 0
    elif compute.exchange == "collective":
        # Tokens as sent, as arrived and as split; the peers' results; and three forms of its own.
        passing = peers * (3 * token + results) + 3 * tokens * results
    else:
        # The gathered tokens, and one peer's results on their way to the host.
        passing = _bucket(peers) * token + _bucket(tokens * top_k) * 4 * hidden
    return GROWTH * (kept + passing)


def _activation_bytes(spec: ModelSpec) -> int:
    """Of one token: float32 tensors, and the bfloat16 form that each product takes."""
    hidden = spec.hidden_size
    dense = spec.dense_size if len(spec.sparse_layers) < spec.layers else 0
    matrices = [*spec.attention_matrices.values()]
    matrices += spec.delta_matrices(spec.delta).values() if spec.delta else []
    inputs = hidden + dense + spec.shared_size + sum(depth for _, depth in matrices)
    outputs = 2 * hidden + sum(rows for rows, _ in matrices)
    routed = spec.experts + spec.top_k * (2 + hidden) if spec.sparse_layers else 0
    return (4 + 2) * inputs + 4 * (outputs + routed) + _latent_bytes(spec)


def _latent_bytes(spec: ModelSpec) -> int:
    """Of one token, in the latents' space: each head's query and result in float32, and its result
    in bfloat16."""
    return spec.heads * (10 * spec.latent.rank + 4 * spec.rotary_size) if spec.latent else 0


def _rotation_bytes(spec: ModelSpec) -> int:
    return 4 * spec.context_length * spec.rotary_size


def _sampling_bytes(spec: ModelSpec) -> int:
    """Logits, and their copy with penalties."""
    return GROWTH * 2 * 4 * LOGIT_ROWS * spec.vocab_size


def _attention_bytes(spec: ModelSpec) -> int:
    """The partial sums of a small batch."""
    width = spec.latent.rank if spec.latent else spec.head_size
    return GROWTH * 4 * SPLIT_ROWS * STRANDS * spec.heads * (width + 2)


def _bucket(rows: int) -> int:
    return 1 << (rows - 1).bit_length() if rows else 0

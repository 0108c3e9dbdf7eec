"""What a worker on a CPU needs besides weights and caches. Each term is an upper bound: every rank
at its largest step, with every token scored, and all of them choosing this rank's experts."""

from headway.common.host.resources import cpu_quota
from headway.common.steps.limits import FEW_TOKENS, SEGMENT_ROWS
from headway.engine.settings import LOGIT_ROWS, Compute
from headway.models.spec import ModelSpec

MIN_STEP_TOKENS = 32
LIBRARY_BYTES = 400 << 20  # Python, Paddle and gRPC, which start at about 335 MiB.
VOCABULARY_BYTES = 1700  # For each token of it: llguidance's tokenizer, as it is built.
OBJECT_BYTES = 2048  # For each token: its part of the batch, and its log-probabilities.
SMALL_BUCKET_ROWS = 512  # Of the batch sizes that keep their own memory in a Workspace, together.
# As in kernels/cpu: a thread's input rows of a product, and the scores of its attention.
BAND_BYTES, MOST_SCORES, MANY_QUERIES, TILE_ROWS, LATENT_ROWS = 384 << 10, 1 << 20, 96, 12, 64
FLOAT = 4


def runtime_bytes(
    spec: ModelSpec, ranks: int, compute: Compute, tokens: int = MIN_STEP_TOKENS
) -> int:
    """When each rank has so many tokens in a step. Loading is over before the first one."""
    step = _own_bytes(spec, tokens) + _sampling_bytes(spec, tokens)
    if spec.sparse_layers:
        choices = _expert_rows(spec, ranks, tokens) * spec.top_k
        step += 2 * choices * FLOAT * (spec.expert_size + 2)  # Scratch, copied as it grows.
        step += _exchange_bytes(spec, ranks, compute, tokens) if ranks > 1 else 0
    rotation = FLOAT * spec.context_length * spec.rotary_size
    scratch = _threads(ranks, compute) * _thread_bytes(spec) + _latent_bytes(spec)
    fixed = LIBRARY_BYTES + VOCABULARY_BYTES * spec.vocab_size + rotation
    return fixed + max(step + scratch, _loading_bytes(spec, ranks) + rotation)


def activation_width(spec: ModelSpec) -> int:
    """The floats of one token in all the tensors of a pass."""
    width = 3 * spec.hidden_size + spec.shared_size + spec.shared_gate
    if len(spec.sparse_layers) < spec.layers:
        width += spec.dense_size
    if spec.sparse_layers:
        width += spec.experts + spec.top_k * (2 + spec.hidden_size)
    if latent := spec.latent:
        width += spec.query_width + 2 * latent.query_rank + latent.rank + spec.rotary_size
        width += spec.heads * latent.value_size
    else:
        width += (2 + spec.attention_gate) * spec.query_width + 2 * spec.key_width
    if delta := spec.delta:
        width += delta.channels + 2 * (delta.value_width + delta.value_heads)
    return width


def _own_bytes(spec: ModelSpec, tokens: int) -> int:
    return _kept_rows(tokens) * FLOAT * activation_width(spec) + tokens * OBJECT_BYTES


def _sampling_bytes(spec: ModelSpec, tokens: int) -> int:
    """Logits, and a copy of the rows that are drawn together."""
    rows = min(tokens, LOGIT_ROWS)
    return (_kept_rows(rows) + rows) * FLOAT * (spec.vocab_size + spec.hidden_size)


def _expert_rows(spec: ModelSpec, ranks: int, tokens: int) -> int:
    """Of one call. A rank's tokens join its peers' only in a small step, or in the segment."""
    joint = min(ranks * tokens, max(SEGMENT_ROWS, FEW_TOKENS * spec.experts // spec.top_k))
    return max(tokens, (ranks - 1) * tokens, joint)


def _exchange_bytes(spec: ModelSpec, ranks: int, compute: Compute, tokens: int) -> int:
    """Whether peers can share memory shows only when they meet, so there is room for both ways."""
    token, results = FLOAT * (spec.hidden_size + spec.top_k), FLOAT * spec.top_k * spec.hidden_size
    peers = (ranks - 1) * tokens
    gathered = _kept_rows(_expert_rows(spec, ranks, tokens)) * (token + results)
    if compute.exchange == "collective":  # Gloo gathers what every rank sends, in two copies.
        return gathered + (2 * ranks + 3) * peers * (token + results) + 3 * tokens * results
    # Tokens as sent, and in three forms as they arrive. Results as read, as sent and as received.
    by_grpc = gathered + (4 * peers + tokens) * token + (peers + 2 * tokens) * results
    if compute.exchange == "grpc":
        return by_grpc
    # A segment is reserved whole, among two ranks or more. Each maps the rows in use twice.
    segment_rows = max(SEGMENT_ROWS // 2, 2 * min(SEGMENT_ROWS, ranks * tokens))
    return by_grpc + segment_rows * (token + results)


def _threads(ranks: int, compute: Compute) -> int:
    """Its own, and those that it runs on the cores of peers that wait."""
    own = compute.threads or cpu_quota()
    return max(own, min(ranks * own, cpu_quota()))


def _thread_bytes(spec: ModelSpec) -> int:
    """The kernels' scratch on one thread: for products, for attention, and for a draw."""
    context = spec.context_length
    many = min(MANY_QUERIES * context, max(MOST_SCORES, TILE_ROWS * context))
    few = TILE_ROWS * context
    return 4 * BAND_BYTES + FLOAT * (many + few + 4 * spec.vocab_size)


def _latent_bytes(spec: ModelSpec) -> int:
    width = spec.latent.rank + spec.plain_size if spec.latent else 0
    return 2 * LATENT_ROWS * FLOAT * spec.heads * width


def _loading_bytes(spec: ModelSpec, ranks: int) -> int:
    """Weights as they are read and joined, before they are packed. The tables come first."""
    table = 2 * spec.vocab_size * spec.hidden_size
    dense = spec.dense_size if len(spec.sparse_layers) < spec.layers else 0
    mlp = 3 * spec.hidden_size * max(dense, spec.shared_size, spec.expert_size)
    part = 2 * max(mlp, *map(spec.attention_weights, range(spec.layers)))
    layers = spec.layer_weights(spec.experts // ranks) // 2  # At least, in any format.
    return max(2 * table - layers, 2 * part)


def _kept_rows(rows: int) -> int:
    """Of a Workspace's tensor that has had every size up to this."""
    return rows + min(1 << (rows - 1).bit_length(), SMALL_BUCKET_ROWS)

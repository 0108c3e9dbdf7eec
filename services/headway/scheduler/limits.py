"""What a rank can take, given its worker."""

import logging

from headway.common.errors import invalid
from headway.v1.scheduler_pb2 import Submission
from headway.v1.worker_pb2 import WorkerInfo

log = logging.getLogger(__name__)


def context_limit(info: WorkerInfo, asked: int | None) -> int:
    capacity, size = info.capacity, info.fingerprint.block_size
    limits = [
        (asked or capacity.context_length + 1, "--max-model-len"),
        (capacity.context_length, "the model's context"),
        (capacity.kv_blocks * size, f"the KV pool, {capacity.kv_blocks} blocks of {size} tokens"),
    ]
    tokens, source = min(limits, key=lambda limit: limit[0])
    level = logging.WARNING if asked and asked > tokens else logging.INFO
    log.log(level, "the context limit is %d tokens, set by %s", tokens, source)
    return tokens


def check(submission: Submission, context: int, vocab_size: int) -> None:
    """The router checks requests. This repeats only what would bring the worker down."""
    prompt, output = submission.prompt_token_ids, submission.resumed.output_token_ids
    fits = len(prompt) + submission.max_tokens <= context
    if not prompt or not fits or len(output) >= submission.max_tokens:
        overflow = "" if fits else "the prompt is too long and exceeds the context window: "
        raise invalid(
            f"{overflow}{len(prompt)} prompt tokens, {len(output)} of output and max_tokens "
            f"{submission.max_tokens} do not fit the context of {context} tokens"
        )
    sampling = submission.sampling
    ids = [*prompt, *output, *sampling.logit_bias, sampling.logprobs, sampling.prompt_logprobs]
    ids += sampling.thought_budget.closer_token_ids
    if min(ids) < 0 or max(ids) >= vocab_size:
        raise invalid(f"a token id or count is outside the vocabulary of {vocab_size}")

"""What a rank can take, given its worker and its queue."""

import logging
from collections import Counter

from grpc import StatusCode

from headway.common.errors import RequestError, invalid
from headway.scheduler.policy.dispatch import Dispatcher
from headway.scheduler.policy.request import Request
from headway.v1.scheduler_pb2 import RankInfo, Submission
from headway.v1.worker_pb2 import WorkerInfo

log = logging.getLogger(__name__)

MAX_ACCEPTED = 65_536  # Room beyond --max-queue, so that no call is cut for want of it.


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


def displaced_by(submission: Submission, dispatcher: Dispatcher, info: RankInfo) -> Request | None:
    """The request that must give its place in the queue to this one. If none may, a tenant under
    its share gets in all the same. Raises RequestError if there is no place for it."""
    limit = info.max_queue
    if dispatcher.waiting < limit:
        return None
    shares = dispatcher.waiting_by_tenant()
    if shares.owed(limit, submission):
        candidates = (_last_waiting(dispatcher, one) for one in shares.over(limit, submission))
        return next(filter(None, candidates), None)
    room = limit + (MAX_ACCEPTED if submission.routing.accepted else 0)
    if dispatcher.waiting >= room:
        raise full(info, f"{room} requests are waiting")
    return None


def _last_waiting(dispatcher: Dispatcher, tenant: str) -> Request | None:
    """Of those that may lose their places: the least urgent, of the busiest party, the newest."""
    waiting = [one for one in dispatcher.unqueued if one.tenant == tenant]
    if (queued := dispatcher.scheduler.queue.tenants.get(tenant)) is not None:
        waiting += queued.waiting.values()
    parties = Counter(one.party for one in waiting)
    movable = (one for one in waiting if not (one.has_begun or one.accepted))
    return max(movable, key=lambda one: (one.priority, parties[one.party], one.id), default=None)


def full(info: RankInfo, cause: str) -> RequestError:
    message = f"the queue of rank {info.rank} of group {info.group} is full: {cause} (--max-queue)"
    return RequestError(StatusCode.RESOURCE_EXHAUSTED, message)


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

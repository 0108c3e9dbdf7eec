"""Accepts a call whole, or refuses it before any of its requests is sent to a rank."""

from collections.abc import Sequence
from itertools import chain

from grpc import StatusCode

from headway.common.errors import RequestError, invalid
from headway.common.shares import Shares
from headway.router.ranks.discovery import Mesh
from headway.router.ranks.link import RankLink
from headway.v1.scheduler_pb2 import Submission

MAX_HELD = 4096  # While no rank is ready.


def make_room(mesh: Mesh, submissions: Sequence[Submission], n: int, tokenizer: str) -> None:
    """Each of the n completions of each submission needs a place in a queue that could take it.
    The requests that the router holds have theirs already. Places that are not free must be within
    the tenant's share; in a rank's queue, the scheduler then takes them from another tenant."""
    count, claimant, held = n * len(submissions), submissions[0], mesh.held.shares
    ranks = _entrances(mesh.ready, submissions, tokenizer)
    away = [link for link in mesh.links.values() if link.cause]
    places = sum(rank.info.max_queue for rank in ranks + with_role(away, "prefill", "mixed"))
    if 0 < places < count:
        raise invalid(
            f"the call has {count} completions, and the queues have only {places} places in all "
            "(--max-queue): lower n, or send fewer prompts"
        )
    if not ranks:
        limit = min(places or MAX_HELD, MAX_HELD)
        lacking = min(count, held.total + count - limit)
        if lacking > 0 and held.owed(limit, claimant) < count:
            raise _full(f"{held.total} requests are waiting for a rank already")
        for _ in range(lacking):
            mesh.held.displace(limit, claimant)
        return
    decoders = with_role(mesh.ready, "decode")
    if decoders and all(rank.is_full_for(claimant) for rank in decoders):
        raise _full("the queue of every decode rank is full (--max-queue)")
    if all(rank.is_full_for(claimant) for rank in ranks):
        info = ranks[0].info
        raise _full(
            f"the queue of rank {info.rank} of group {info.group} is full: "
            f"{info.max_queue} requests are waiting (--max-queue)"
        )
    room = max(0, sum(rank.room for rank in ranks) - held.total)
    if room >= count:
        return
    waiting = Shares(chain(held.holdings(), *(rank.waiting.holdings() for rank in ranks)))
    if waiting.owed(sum(rank.info.max_queue for rank in ranks), claimant) < count:
        raise _full(
            f"the queues are too full: the call needs {count} places, and {room} are free "
            "(--max-queue)"
        )


def with_context(ranks: list[RankLink], tokens: int) -> list[RankLink]:
    return [rank for rank in ranks if rank.info.max_model_len >= tokens]


def with_tokenizer(ranks: list[RankLink], digest: str) -> list[RankLink]:
    """A worker follows a constraint with its own tokenizer."""
    return [rank for rank in ranks if rank.info.worker.fingerprint.tokenizer == digest]


def with_role(ranks: list[RankLink], *roles: str) -> list[RankLink]:
    return [rank for rank in ranks if rank.info.role in roles]


def _entrances(
    ranks: list[RankLink], submissions: Sequence[Submission], tokenizer: str
) -> list[RankLink]:
    """The ranks where all of these could start. If there is none, `Attempts` says why."""
    if any(one.grammar for one in submissions):
        ranks = with_tokenizer(ranks, tokenizer) or ranks
    tokens = max(len(one.prompt_token_ids) + max(one.max_tokens, 1) for one in submissions)
    ranks = with_context(ranks, tokens) or ranks
    return with_role(ranks, "prefill", "mixed") or ranks


def _full(cause: str) -> RequestError:
    return RequestError(StatusCode.RESOURCE_EXHAUSTED, cause)

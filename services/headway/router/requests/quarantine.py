"""Finds a request that kills workers, without blaming the others in its batch."""

import asyncio
import hashlib
import time
from collections.abc import AsyncGenerator
from contextlib import asynccontextmanager
from weakref import WeakValueDictionary

from headway.v1.scheduler_pb2 import Submission

# A request gets a strike when a step that it is in fails, and loses them all with its next token.
# A whole batch gets its strikes together, so from QUARANTINE_STRIKES on, requests run one at a
# time. A harmless one then gets a token. Before that, a second harmful request that is not yet in
# quarantine can give it as many strikes again, which MAX_STRIKES allows for.
QUARANTINE_STRIKES = 2
MAX_STRIKES = 2 * QUARANTINE_STRIKES + 1
BAN_SECONDS = 600.0
MAX_BANS = 1024


class Quarantine:
    """It also bans the prompts that it gave up on, since their clients are likely to retry."""

    def __init__(self) -> None:
        self._turn = asyncio.Lock()  # Held by the one quarantined request that is running.
        self._lines: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()  # By tenant.
        self._bans: dict[bytes, float] = {}  # Until when; the earliest first.

    @asynccontextmanager
    async def turn(self, tenant: str) -> AsyncGenerator[None]:
        """Tenants take turns, however many suspects each has. If theirs ran side by side, one's
        harmful request would earn the other's harmless one a ban."""
        async with self._lines.setdefault(tenant, asyncio.Lock()), self._turn:
            yield

    def ban(self, submission: Submission) -> None:
        self._bans[_content(submission)] = time.monotonic() + BAN_SECONDS

    def is_banned(self, submission: Submission) -> bool:
        while self._bans:
            oldest, until = next(iter(self._bans.items()))
            if until > time.monotonic() and len(self._bans) <= MAX_BANS:
                return _content(submission) in self._bans
            del self._bans[oldest]
        return False


def _content(submission: Submission) -> bytes:
    """A refusal shows that somebody sent this prompt, so a ban reaches no further than a hit in
    the prefix cache would, and never beyond the tenant."""
    content = Submission(
        prompt_token_ids=submission.prompt_token_ids,
        grammar=submission.grammar,
        tenant=submission.tenant,
        cache_salt=submission.cache_salt,
    )
    return hashlib.sha256(content.SerializeToString()).digest()

"""Tells a request that kills workers from its batch-mates."""

import asyncio
import hashlib
import time

from headway.v1.scheduler_pb2 import Submission

# A strike is a failed step that a request was in, with no token for it since its last strike.
# Batch-mates get strikes together, so suspects then run one at a time: the innocent make progress.
# A second culprit gives two more to whoever is on probation, before it is a suspect itself.
SUSPECT_STRIKES = 2
MAX_STRIKES = 2 * SUSPECT_STRIKES + 1
BAN_SECONDS = 600.0
MAX_BANS = 1024


class Probation:
    """It also remembers whom it gave up on, since their clients are likely to try again."""

    def __init__(self) -> None:
        self.turn = asyncio.Lock()
        self._bans: dict[bytes, float] = {}  # Until when; the earliest first.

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
    content = Submission(prompt_token_ids=submission.prompt_token_ids, grammar=submission.grammar)
    return hashlib.sha256(content.SerializeToString()).digest()

"""Decides how many guessed tokens a step checks. A guess that it checks is a *draft*."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import islice

from headway.scheduler.policy.lookup import Lookup
from headway.scheduler.policy.request import Request
from headway.v1.batch_pb2 import Demand, ForwardComplete

LEAST_CHANCE = 0.15  # Of a guess that is worth weighing.
LEAST_GAIN = 1.05  # In the rate of tokens that drafts must promise, since step times are noisy.
STEP_WORK = 65_536  # In tokens searched. Past this, requests wait for a later step to search.
NEWEST_WEIGHT = 0.25
REMEMBERED = 256  # Steps after which an unused size is forgotten, and so gets another try.


@dataclass
class _Typical:
    """A running mean of the steps of about one size."""

    tokens: float
    seconds: float
    last_seen: int = 0


class StepCurve:
    """A step's time by its tokens. It is no line: a step's first tokens each bring more experts
    to read, and its later ones do not."""

    def __init__(self) -> None:
        self._typical: dict[int, _Typical] = {}
        self._steps = 0

    def observe(self, tokens: int, seconds: float) -> None:
        self._steps += 1
        typical = self._typical.setdefault(tokens.bit_length(), _Typical(tokens, seconds))
        typical.tokens += NEWEST_WEIGHT * (tokens - typical.tokens)
        typical.seconds += NEWEST_WEIGHT * (seconds - typical.seconds)
        typical.last_seen = self._steps

    def fit(self) -> Callable[[int], float] | None:
        """It joins the known sizes. Beyond them, it takes half of a step's cost to be fixed."""
        oldest = self._steps - REMEMBERED
        self._typical = {size: s for size, s in self._typical.items() if s.last_seen >= oldest}
        known = sorted((one.tokens, one.seconds) for one in self._typical.values())
        if not known:
            return None

        def seconds(tokens: int) -> float:
            index = bisect_left(known, (tokens, 0))
            if index in (0, len(known)):
                near_tokens, near_seconds = known[-1 if index else 0]
                return near_seconds * (1 + tokens / near_tokens) / 2
            (fewer, shorter), (more, longer) = known[index - 1 : index + 1]
            return shorter + (longer - shorter) * (tokens - fewer) / (more - fewer)

        return seconds


class Drafts:
    """Takes the likeliest guesses, as many as give the whole group the most tokens a second."""

    def __init__(self) -> None:
        self._curve = StepCurve()
        self._peers_decoding = 0
        self._peers_prefill = False
        self._turn = 0  # Among the decoding requests: who searches next.

    def observe(self, result: ForwardComplete, own: Demand) -> None:
        """`own` is this rank's part of the result's `group_demand`."""
        if tokens := sum(result.group_token_counts):
            self._curve.observe(tokens, result.seconds)
        group = result.group_demand
        self._peers_decoding = max(0, group.decoding - own.decoding)
        self._peers_prefill = group.prefill_tokens > own.prefill_tokens

    def choose(self, decoding: list[Request], most: int) -> dict[Request, list[int]]:
        """Up to `most` tokens, for a batch of only these requests. None if a prompt would wait."""
        if self._peers_prefill:
            return {}
        self._search([request for request in decoding if request.drawn])
        guesses = {request: _guesses(request) for request in decoding}
        ranked = [(chance, request) for request, own in guesses.items() for _, chance in own]
        ranked.sort(key=lambda guess: -guess[0])
        chances = [chance for chance, _ in ranked[:most]]
        count = self._best_count(len(decoding) + self._peers_decoding, chances) if chances else 0
        taken = Counter(request for _, request in ranked[:count])
        return {one: [token for token, _ in guesses[one][:length]] for one, length in taken.items()}

    def _search(self, requests: list[Request]) -> None:
        """They take turns. One that has found its place follows it without searching."""
        work = 0
        for _ in requests:
            if work >= STEP_WORK:
                return
            self._turn = (self._turn + 1) % len(requests)
            request = requests[self._turn]
            request.lookup = request.lookup or Lookup(request.tokens)
            work += request.lookup.search()

    def _best_count(self, decoding: int, chances: Iterable[float]) -> int:
        if (seconds := self._curve.fit()) is None:
            return 0
        best_count = 0
        best_rate = LEAST_GAIN * decoding / seconds(decoding)
        expected = float(decoding)
        for count, chance in enumerate(chances, 1):
            expected += chance
            if (rate := expected / seconds(decoding + count)) > best_rate:
                best_count = count
                best_rate = rate
        return best_count


def _guesses(request: Request) -> list[tuple[int, float]]:
    """None of them could end the request, so only a step's last token can."""
    if request.lookup is None:
        return []
    guesses = []
    room = request.max_length - len(request.tokens) - 1
    for token, chance in islice(request.lookup.guesses(), room):
        if chance < LEAST_CHANCE or token in request.stop_ids:
            break
        guesses.append((token, chance))
    return guesses

"""Decides how many guessed tokens a step checks. A guess that it checks is a *draft*."""

from collections import Counter
from collections.abc import Iterable
from itertools import islice

from headway.scheduler.policy.cost.model import CostModel
from headway.scheduler.policy.lookup import Lookup
from headway.scheduler.policy.request import Request

LEAST_CHANCE = 0.15  # Of a guess that is worth weighing.
LEAST_GAIN = 1.05  # In the rate of tokens that drafts must promise, since step times are noisy.
STEP_WORK = 65_536  # In tokens searched. Past this, requests wait for a later step to search.


class Drafts:
    """Takes the likeliest guesses, as many as give the whole group the most tokens a second."""

    def __init__(self, model: CostModel) -> None:
        self._model = model
        self._turn = 0  # Among the decoding requests: who searches next.

    def choose(self, decoding: list[Request], most: int) -> dict[Request, list[int]]:
        """Up to `most` tokens, for a batch of only these requests. None if a prompt would wait."""
        if self._model.peers.prefill_tokens or not self._model.most_tokens:
            return {}
        self._search([request for request in decoding if request.drawn])
        guesses = {request: _guesses(request) for request in decoding}
        ranked = [(chance, request) for request, own in guesses.items() for _, chance in own]
        ranked.sort(key=lambda guess: -guess[0])
        chances = [chance for chance, _ in ranked[:most]]
        count = self._best_count(decoding, chances) if chances else 0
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

    def _best_count(self, decoding: list[Request], chances: Iterable[float]) -> int:
        model = self._model
        cost, peers = model.cost(), model.peers.decoding
        length = sum(len(request.tokens) for request in decoding) // len(decoding)

        def seconds(drafts: int) -> float:
            tokens = len(decoding) + drafts
            return model.gap + cost.seconds(model.work(tokens, tokens * length, peers))

        expected = float(len(decoding) + peers)
        best_count = 0
        best_rate = LEAST_GAIN * expected / seconds(0)
        for count, chance in enumerate(chances, 1):
            expected += chance
            if (rate := expected / seconds(count)) > best_rate:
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

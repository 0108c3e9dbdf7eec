"""Guesses how a request goes on, from what followed its last tokens earlier in its own text."""

from array import array
from collections.abc import Iterator

SEARCHED_TOKENS = 32_768  # The latest ones. This bounds a search's time, and a request's memory.
PACKED_AT_ONCE = 4096  # Each search reaches this much further back, so that none takes long.
PACKING_WORK = 8  # Packing a token takes as long as searching so many.
# By the length of a match, rounded down: how often its guess is taken to be right at first.
FIRST_CHANCES = {2: 0.3, 4: 0.7, 8: 0.85, 16: 0.9}
LONGEST_MATCH = max(FIRST_CHANCES)
# A copy that breaks off after this many tokens is expected to go on within the next few.
LEAST_COPY, MOST_SKIPPED = 4, 6
MOST_INSERTED = 12  # After more new tokens than this, the copy is over.
FIRST_WEIGHT, MOST_WEIGHT = 4, 32  # In guesses: of a first chance, and of all earlier evidence.
_WIDTH = array("i").itemsize


class Lookup:
    """It scores each guess against the token that came, drafted or not. So learning is free."""

    def __init__(self, tokens: list[int]) -> None:
        """`tokens` is the request's own list, which grows."""
        self._tokens = tokens
        self._text = bytearray()  # The tokens from `_start` on, packed for searching.
        self._start = self._scored = len(tokens)
        self._source = 0  # Where the guessed token stands.
        self._matched = 0  # The tokens before it that equal the last ones; 0 if there is no guess.
        self._broke_at = 0  # Where the source of the latest copy stood when that broke off, or 0.
        self._expires = 0  # The most tokens at which that copy can still be resumed.
        self._chances = dict(FIRST_CHANCES)
        self._weights = dict.fromkeys(FIRST_CHANCES, FIRST_WEIGHT)

    def search(self) -> int:
        """Looks for a longer match than it follows. Returns its work, in tokens searched."""
        self._catch_up()
        packed = self._pack()
        searched = len(self._text) // _WIDTH if self._matched < LONGEST_MATCH else 0
        if len(self._tokens) > self._expires:
            self._broke_at = 0
        if self._broke_at and not self._matched and not self._find(LEAST_COPY):
            self._resume()
        for length in FIRST_CHANCES:
            if length > self._matched and not self._find(length):
                break
        return searched + PACKING_WORK * packed

    def guesses(self) -> Iterator[tuple[int, float]]:
        """The next tokens, each with the chance that it and all before it are right."""
        self._catch_up()
        if not self._matched:
            return
        period = len(self._tokens) - self._source
        chance = 1.0
        for ahead in range(LONGEST_MATCH):
            chance *= self._chances[_rounded(self._matched + ahead)]
            yield self._tokens[self._source + ahead % period], chance

    def _catch_up(self) -> None:
        for token in self._tokens[self._scored :]:
            if self._matched:
                self._score(right=token == self._tokens[self._source])
        self._scored = len(self._tokens)

    def _pack(self) -> int:
        """Adds the newest tokens to the text, and some earlier ones. Returns how many."""
        start = max(0, len(self._tokens) - SEARCHED_TOKENS, self._start - PACKED_AT_ONCE)
        earlier = self._tokens[start : self._start]
        newest = self._tokens[self._start + len(self._text) // _WIDTH :]
        self._text += array("i", newest)
        self._text[: max(0, start - self._start) * _WIDTH] = array("i", earlier).tobytes()
        self._start = start
        return len(earlier) + len(newest)

    def _score(self, *, right: bool) -> None:
        length = _rounded(self._matched)
        self._weights[length] = min(self._weights[length] + 1, MOST_WEIGHT)
        self._chances[length] += (right - self._chances[length]) / self._weights[length]
        if not right and self._matched >= LEAST_COPY:
            self._broke_at = self._source
            self._expires = len(self._tokens) + MOST_INSERTED
        self._source += 1
        self._matched = self._matched + 1 if right else 0

    def _resume(self) -> None:
        """After an edit, one token is enough to find the place, and counts as a short copy."""
        end = min(self._broke_at + MOST_SKIPPED, len(self._tokens) - 1)
        skipped = self._tokens[self._broke_at : end]
        if self._tokens[-1] in skipped:
            self._source = self._broke_at + skipped.index(self._tokens[-1]) + 1
            self._matched = LEAST_COPY
            self._broke_at = 0

    def _find(self, length: int) -> bool:
        """Goes to the latest earlier place that has the last `length` tokens, if there is one."""
        text = self._text
        start = text.rfind(text[-length * _WIDTH :], 0, -_WIDTH)
        if start < 0 or start % _WIDTH:
            return False
        self._source = self._start + start // _WIDTH + length
        self._matched = length
        return True


def _rounded(matched: int) -> int:
    return min(1 << matched.bit_length() - 1, LONGEST_MATCH)

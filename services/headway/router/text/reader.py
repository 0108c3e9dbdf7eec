"""Lets a parser read streamed text as if all of it were there.

A parser is a generator. It yields where it has to wait for more text, so where the text was cut
into pieces makes no difference to it.
"""

import re
from bisect import bisect_right
from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], None]

MAX_WORD_LENGTH = 256  # Of a name or a key within markup.

_SPACE = re.compile(r"\s*")
_NAME = re.compile(r"[\w.-]*")
_SCALAR = re.compile(r"[\w.+-]*", re.ASCII)
_IN_STRING = re.compile(r'(?:[^"\\]+|\\.)*', re.DOTALL)
_BETWEEN_BRACKETS = re.compile(r"[\w\s.,:+-]*", re.ASCII)


class BrokenMarkup(Exception):
    """The text is not what the parser expected, or it ended too soon."""


def ignore(text: str) -> None:
    """A sink for what need not be streamed."""


def _may_grow(text: str, ordered: list[str]) -> bool:
    """Whether a longer one of these words begins with the text."""
    at = bisect_right(ordered, text)
    return at < len(ordered) and ordered[at].startswith(text)


class Reader:
    def __init__(self) -> None:
        self._text = ""
        self._has_ended = False
        self.is_cut = False  # The text has ended, but not because the model ended its turn.
        self.position = 0

    def feed(self, piece: str, *, last: bool, cut: bool = False) -> None:
        self._text += piece
        self._has_ended = last
        self.is_cut = cut

    def take(self, *, but: str = "") -> str:
        """Removes what has been read, and returns it. `but` is its end, which is left for later."""
        end = self.position - len(but)
        taken = self._text[:end]
        self._text = self._text[end:]
        self.position -= end
        return taken

    def is_at_end(self) -> Reading[bool]:
        while self.position == len(self._text) and not self._has_ended:
            yield
        return self.position == len(self._text)

    def ends_turn(self) -> Reading[bool]:
        """Whether only space is left of a turn that the model has ended. It reads nothing."""
        start = self.position
        yield from self.skip_space()
        is_at_end = self.position == len(self._text)
        self.position = start
        return is_at_end and not self.is_cut

    def name(self) -> Reading[str]:
        """The letters, digits, dots and dashes that come next, after any space."""
        yield from self.skip_space()
        start = self.position
        yield from self._skip(_NAME)
        return self._text[start : self.position]

    def skip_space(self) -> Reading[None]:
        yield from self._skip(_SPACE)

    def accept(self, *words: str, after_space: bool = True) -> Reading[str]:
        """Reads whichever word comes next. If none does, it reads nothing and returns ""."""
        start = self.position
        if after_space:
            yield from self.skip_space()
        for word in words:
            if (yield from self._is_next(word)):
                self.position += len(word)
                return word
        self.position = start
        return ""

    def peek(self, *words: str) -> Reading[str]:
        start = self.position
        word = yield from self.accept(*words)
        self.position = start
        return word

    def expect(self, *words: str) -> Reading[str]:
        if word := (yield from self.accept(*words)):
            return word
        raise BrokenMarkup

    def stream_until(self, ends: tuple[str, ...], sink: Sink) -> Reading[str]:
        """Passes text on up to the first of `ends`, and returns that; "" if the text ends first.
        Of those that begin at one place, the longest counts."""
        ordered = sorted(ends)
        pattern = re.compile("|".join(map(re.escape, reversed(ordered))) or "(?!)")
        longest = max(map(len, ends), default=0)
        while True:
            text, start = self._text, self.position
            found = pattern.search(text, start)
            safe = len(text)
            if not self._has_ended:
                tails = range(max(start, safe - longest), safe)
                safe = next((at for at in tails if _may_grow(text[at:], ordered)), safe)
            if found and found.start() < safe:
                self.position = found.end()
                sink(text[start : found.start()])
                return found[0]
            self.position = safe
            sink(text[start:safe])
            if self._has_ended:
                return ""
            yield

    def word_until(self, *ends: str) -> Reading[tuple[str, str]]:
        """A short text, and whichever of `ends` follows it."""
        start = self.position
        for length in range(MAX_WORD_LENGTH + 1):
            self.position = start + length
            if end := (yield from self.accept(*ends, after_space=False)):
                return self._text[start : start + length], end
            if (yield from self.is_at_end()):
                break
        self.position = start
        raise BrokenMarkup

    def json_value(self, sink: Sink = ignore) -> Reading[str]:
        """The text of the next JSON value. Only its quotes and brackets are checked."""
        yield from self.skip_space()
        start = self.position
        sent = start
        for _ in self._skip_json_value():
            sink(self._text[sent : self.position])
            sent = self.position
            yield
        sink(self._text[sent : self.position])
        return self._text[start : self.position]

    def _skip_json_value(self) -> Reading[None]:
        if not (yield from self.peek("{", "[", '"')):
            yield from self._skip(_SCALAR)
            return
        depth = 0
        while True:
            mark = yield from self.expect(*'"{[]}')
            if mark == '"':
                yield from self._skip_string()
            else:
                depth += 1 if mark in "{[" else -1
            if not depth:
                return
            yield from self._skip(_BETWEEN_BRACKETS)

    def _skip_string(self) -> Reading[None]:
        while True:
            self._advance(_IN_STRING)
            if self._text.startswith('"', self.position):
                self.position += 1
                return
            if self._has_ended:
                raise BrokenMarkup
            yield

    def _skip(self, pattern: re.Pattern[str]) -> Reading[None]:
        self._advance(pattern)
        while self.position == len(self._text) and not self._has_ended:
            yield
            self._advance(pattern)

    def _advance(self, pattern: re.Pattern[str]) -> None:
        if found := pattern.match(self._text, self.position):
            self.position = found.end()

    def _is_next(self, word: str) -> Reading[bool]:
        while True:
            ahead = self._text[self.position : self.position + len(word)]
            if ahead == word or self._has_ended or not word.startswith(ahead):
                return ahead == word
            yield

"""Turns a stream of tokens into a stream of whole characters, and ends it at a stop string."""

from collections.abc import Mapping, Sequence
from functools import partial

from tokenizers import Tokenizer

CONTEXT_TOKENS = 4  # Some tokenizers spell a token differently at the start of a text.
MAX_HELD_TOKENS = 64  # A character has at most four bytes; past this, the bytes are just invalid.
UNFINISHED = "\ufffd"


class Detokenizer:
    def __init__(
        self, tokenizer: Tokenizer, prompt: Sequence[int], *, skip_special: bool = True
    ) -> None:
        """With no `prompt`, the output is a text of its own, which may lose a leading space."""
        self._decode = partial(tokenizer.decode, skip_special_tokens=skip_special)
        self._held: list[int] = []
        self._follow(list(prompt[-CONTEXT_TOKENS:]))

    def push(self, token: int) -> str:
        """The new text; none while it ends inside a character."""
        self._held.append(token)
        text = self.flush()
        if text.endswith(UNFINISHED):
            return self._give_up(text) if len(self._held) >= MAX_HELD_TOKENS else ""
        if text or not self._context_length:
            self._follow(self._held if text else (self._context + self._held)[-CONTEXT_TOKENS:])
        self._held = []
        return text

    def flush(self) -> str:
        """Whatever is held, with U+FFFD for a character that was cut short."""
        return self._decode(self._context + self._held)[self._context_length :]

    def _give_up(self, text: str) -> str:
        """Releases a long run of invalid bytes, up to a token where no character is cut."""
        for kept in range(1, len(self._held)):
            head = self._decode(self._context + self._held[:-kept])[self._context_length :]
            if head + self._decode(self._held[-kept:]) == text:
                self._follow([])
                self._held = self._held[-kept:]
                return head
        return ""

    def _follow(self, tokens: list[int]) -> None:
        text = self._decode(tokens)
        if text.endswith(UNFINISHED):  # The next bytes would change it.
            tokens = []
            text = ""
        self._context = tokens
        self._context_length = len(text)


class StopStrings:
    """Passes text on, less any tail that might grow into a stop string.

    A stop string may name special tokens, which have no text. Each then goes through here as a
    lone surrogate, which no decoded text has.
    """

    def __init__(self, stops: Sequence[str], specials: Mapping[str, int] | None = None) -> None:
        named = [text for text in specials or () if any(text in stop for stop in stops)]
        named.sort(key=len, reverse=True)
        marks = {text: chr(0xD800 + index) for index, text in enumerate(named)}
        self.marks = {specials[text]: mark for text, mark in marks.items()} if specials else {}
        self._unmark = dict.fromkeys(map(ord, marks.values()))
        self._stops = {stop: stop for stop in stops}  # By how each can appear.
        for stop in stops:
            marked = stop
            for text, mark in marks.items():
                marked = marked.replace(text, mark)
            self._stops[marked] = stop
        self._held = ""
        self.stopped = ""  # The stop string, once one has come.

    def push(self, text: str, *, may_stop: bool = True) -> str:
        if not self._stops:
            return text
        old = len(self._held)
        text = self._held + text
        # The stop string that is complete first wins, however the text was cut into tokens.
        found = [
            (at + len(stop), at)
            for stop in self._stops
            if may_stop and (at := text.find(stop, max(0, old - len(stop) + 1))) >= 0
        ]
        if found:
            end, start = min(found)
            self.stopped = self._stops[text[start:end]]
            self._held = ""
            return text[:start].translate(self._unmark)
        safe = min(start_of_prefix(text, stop) for stop in self._stops)
        self._held = text[safe:]
        return text[:safe].translate(self._unmark)

    def flush(self) -> str:
        held = self._held
        self._held = ""
        return held.translate(self._unmark)


def start_of_prefix(text: str, stop: str) -> int:
    """Where the longest tail of `text` that begins `stop` starts; len(text) if there is none."""
    at = text.find(stop[0], max(0, len(text) - len(stop)))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at

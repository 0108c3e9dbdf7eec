"""Where each token of a completion stands in its text."""

import codecs
import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from headway.router.text.detokenizer import UNFINISHED, Detokenizer
from headway.router.text.vocabulary import Vocabulary

LOOK_AHEAD = 32  # Characters of a prompt that a tokenizer may have changed or dropped in one place.

_NO_SPACE = re.compile(r"\S")


class Placed(NamedTuple):
    offset: int  # Of the character that has the token's first byte.
    data: bytes  # Its bytes, less a leading space that the text does not have.


class Offsets:
    """For text that is decoded from the tokens."""

    def __init__(
        self, vocabulary: Vocabulary, after: Sequence[int], *, skip_special: bool, start: int = 0
    ) -> None:
        """The tokens come `after` these, and their text begins at `start`."""
        self._spell = vocabulary.token_bytes
        self._text = Detokenizer(vocabulary.tokenizer, after, skip_special=skip_special)
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._length = self._offset = start
        self._held = ""  # Text after `_length`, which ends in an unfinished character.

    def place(self, token: int) -> Placed:
        data, held = self._spell(token), self._held
        is_unfinished = bool(self._utf8.getstate()[0])
        goes_on = UNFINISHED not in self._utf8.decode(data[:1]) and is_unfinished
        self._utf8.decode(data[1:])
        before = held.rstrip(UNFINISHED) if goes_on else held
        self._offset = max(self._offset, self._length + len(before))
        text = self._text.push(token)
        self._length += len(text)
        self._held = "" if text else self._text.flush()
        if data.startswith(b" ") and not held and not (text or self._held).startswith(" "):
            data = data[1:]  # SentencePiece drops the space with which a text begins.
        return Placed(self._offset, data)


def place_in(text: str, tokens: Sequence[int], vocabulary: Vocabulary) -> Iterator[Placed]:
    """For the text that the tokens were encoded from. The tokenizer may have added a start token
    and spaces, and changed characters."""
    utf8 = codecs.getincrementaldecoder("utf-8")("replace")
    at = 0
    for token in tokens:
        data = vocabulary.token_bytes(token)
        if data.startswith(b" ") and not text.startswith(" ", at):
            data = data[1:]
        piece = utf8.decode(data)
        if text.startswith(piece, at):
            yield Placed(at, data)
            at += len(piece)
        elif piece in vocabulary.added:  # Some take in the space before them.
            start = found.start() if (found := _NO_SPACE.search(text, at)) else at
            is_there = text.startswith(piece, start)
            yield Placed(start if is_there else at, data)
            at = start + len(piece) if is_there else at
        else:
            yield Placed(at, data)
            at = _end_of_changed(piece, text, at)


def _end_of_changed(piece: str, text: str, at: int) -> int:
    """Where the text ends that a normaliser made into the piece, or else a guess."""

    def plain(some: str) -> str:
        return unicodedata.normalize("NFKC", some).casefold()

    wanted = plain(piece)
    ends = range(at + 1, min(len(text), at + len(piece) + LOOK_AHEAD) + 1)
    guess = min(len(text), at + len(piece))
    return next((end for end in ends if plain(text[at:end]).endswith(wanted)), guess)

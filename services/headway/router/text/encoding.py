"""Tokenises a long text by pieces, since the library takes some 400 bytes a token as it works."""

import re
from collections.abc import Iterator
from itertools import islice

from grpc import StatusCode
from tokenizers import Encoding, Tokenizer

from headway.common.errors import RequestError

PIECE_LENGTH = 32 << 10  # Characters.
LONG_LENGTH = 4 * PIECE_LENGTH  # A shorter text is one piece.
WINDOW_LENGTH = 512  # On each side of a cut, the text that must keep its tokens.
CUTS_TRIED = 8  # For each piece.
CUT_TOKENS = 16  # More than a cut in any place adds to a text's count.

_WORD_END = re.compile(r"(?<=\w)(?=\W)|(?<=\S)(?= )")


def too_long(what: str, context: int) -> RequestError:
    # Clients tell an overflow by these two phrases, and not by its code.
    message = (
        f"the prompt is too long and exceeds the context window: it has {what}, "
        f"but the context limit is {context} tokens"
    )
    return RequestError(StatusCode.INVALID_ARGUMENT, message, "context_length_exceeded")


def encode(tokenizer: Tokenizer, text: str, most: int, *, framed: bool = False) -> list[int]:
    """A long text is refused as soon as it has over `most` tokens. Any other is returned whole.

    `framed` adds the special tokens that the tokenizer puts around a text.
    """
    ids, after = list[int](), list[int]()
    for index, piece in enumerate(_pieces(tokenizer, text)):
        if len(ids) > most:
            raise too_long(f"over {len(ids)} tokens", most)
        if len(piece) > max(most, LONG_LENGTH):
            _refuse_if_far_too_long(tokenizer, piece, most)
        encoding = _encode(tokenizer, piece, framed=framed and index == 0)
        ids += encoding.ids
        if framed and index == 0 and len(piece) < len(text):
            is_frame = encoding.special_tokens_mask
            while is_frame and is_frame.pop():
                after.insert(0, ids.pop())
    return ids + after


def _pieces(tokenizer: Tokenizer, text: str) -> Iterator[str]:
    """Cut only where a word ends, and the tokenizer shows that a cut changes no token."""
    start = 0
    for place in range(PIECE_LENGTH, len(text), PIECE_LENGTH) if len(text) > LONG_LENGTH else ():
        for end in islice(_WORD_END.finditer(text, place, place + WINDOW_LENGTH), CUTS_TRIED):
            cut = end.start()
            left, right = text[cut - WINDOW_LENGTH : cut], text[cut : cut + WINDOW_LENGTH]
            apart = _encode(tokenizer, left).ids + _encode(tokenizer, right).ids
            if apart == _encode(tokenizer, left + right).ids:
                yield text[start:cut]
                start = cut
                break
    yield text[start:]


def _refuse_if_far_too_long(tokenizer: Tokenizer, piece: str, most: int) -> None:
    """Counts a long piece, which has no good place for a cut, by cutting it anywhere."""
    count = 0
    for start in range(0, len(piece), PIECE_LENGTH):
        count += len(_encode(tokenizer, piece[start : start + PIECE_LENGTH])) - CUT_TOKENS
        if count > most:
            raise too_long(f"over {count} tokens", most)


def _encode(tokenizer: Tokenizer, text: str, *, framed: bool = False) -> Encoding:
    """Unlike the library's `encode`, this works out no offsets, and lets go of the GIL."""
    encoding: Encoding = tokenizer.encode_batch_fast([text], add_special_tokens=framed)[0]
    return encoding

"""Small pieces of llguidance's Lark, and the limit on a grammar's size."""

import json
import re
from collections.abc import Iterable

from headway.common.errors import invalid
from headway.router.text.channels import MARKERS
from headway.router.text.vocabulary import Vocabulary

MAX_CONSTRAINT_BYTES = 256 << 10
ANY_TEXT = r"/(.|\n)*/"
NEWLINE = r'"\n"?'


def check_size(texts: Iterable[str], limit: int = MAX_CONSTRAINT_BYTES) -> None:
    if (size := sum(len(text.encode()) for text in texts)) > limit:
        raise invalid(f"the constraint has {size} bytes; the limit is {MAX_CONSTRAINT_BYTES}")


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")  # Lark has no bare DEL.


def spellings(marker: str, vocabulary: Vocabulary) -> list[str]:
    """As text, and then as a token if it is one."""
    token = vocabulary.added.get(marker)
    return [json.dumps(marker), *([] if token is None else [f"<[{token}]>"])]


def either(markers: Iterable[str], vocabulary: Vocabulary) -> str:
    return f"({' | '.join(one for marker in markers for one in spellings(marker, vocabulary))})"


def markup(text: str, vocabulary: Vocabulary, markers: Iterable[str] = MARKERS) -> str:
    """The text, where each marker may also come as its token, and each newline is optional."""
    pattern = "|".join(map(re.escape, ["\n", *markers]))
    parts = re.split(f"({pattern})", text)  # The odd ones are what was found.
    return " ".join(
        NEWLINE if part == "\n" else either([part], vocabulary) if at % 2 else literal(part)
        for at, part in enumerate(parts)
        if part
    )

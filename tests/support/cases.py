"""Variants of the tiny checkpoint, and a way to make its random weights write a given text."""

import json

from tests.support import tiny

_FLAGS = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}


def write(folder, changes):
    """`changes` may have a new "vocab_size", and by a file's name its text, or an object to merge
    into it."""
    files = dict(changes)
    tiny.write(folder, vocab_size=files.pop("vocab_size", tiny.VOCAB))
    for name, change in files.items():
        path = folder / name
        if not isinstance(change, str):
            change = json.dumps((json.loads(path.read_text()) if path.exists() else {}) | change)
        path.write_text(change, "utf-8")
    return folder


def with_tokens(*, special=(), plain=()):
    """The changes that add these tokens, numbered from tiny.VOCAB on, the special ones first."""
    texts = [*tiny.SPECIAL, *special, *plain]
    added = [
        {"id": tiny.END + at, "content": text, "special": at < len(texts) - len(plain), **_FLAGS}
        for at, text in enumerate(texts)
    ]
    return {"vocab_size": tiny.END + len(texts), "tokenizer.json": {"added_tokens": added}}


def saying(token):
    """Fields of a request whose answer is this one token. The end token is favoured more, but it
    is held back for one step."""
    bias = {token: 60, tiny.END: 100}
    return {"max_tokens": 2, "min_tokens": 1, "temperature": 0, "logit_bias": bias}

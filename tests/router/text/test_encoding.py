import json
import re
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, processors

from headway import RequestError
from headway.router.text import encoding
from tests.matrix import vocabularies

PARTS = [*vocabularies.WORDS, "<|end|>", " ", "  ", "\n", "'s", "123", "é", "한", ".", "a"]


def load(kind):
    description = kind() | {"version": "1.0"}
    end = vocabularies.add(description, "<|end|>")
    description["added_tokens"][-1] |= {"lstrip": True, "rstrip": True}
    tokenizer = Tokenizer.from_str(json.dumps(description))
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<|end|> $A <|end|>", special_tokens=[("<|end|>", end)]
    )
    return tokenizer


@pytest.fixture(
    scope="module", params=[vocabularies.byte_level, vocabularies.prepend, vocabularies.metaspace]
)
def tokenizer(request):
    return load(request.param)


@given(st.lists(st.sampled_from(PARTS), min_size=50, max_size=200).map("".join), st.booleans())
def test_pieces_give_the_tokens_of_the_whole(tokenizer, text, framed):
    with pytest.MonkeyPatch.context() as patch:
        for name in ("PIECE_LENGTH", "LONG_LENGTH", "WINDOW_LENGTH"):
            patch.setattr(encoding, name, 24)
        ids = encoding.encode(tokenizer, text, 10**6, framed=framed)
    assert ids == tokenizer.encode(text, add_special_tokens=framed).ids


@pytest.mark.parametrize(("text", "most"), [("the bus. ", 10**6), ("the bus. ", 100), ("x", 100)])
def test_the_library_gets_a_piece_at_a_time_and_none_past_the_limit(text, most):
    tokenizer, lengths = load(vocabularies.byte_level), []

    def watched(texts, **options):
        lengths.append(len(texts[0]))
        return tokenizer.encode_batch_fast(texts, **options)

    text *= 200_000 // len(text)
    try:
        ids = encoding.encode(SimpleNamespace(encode_batch_fast=watched), text, most)
        assert ids == tokenizer.encode(text, add_special_tokens=False).ids
    except RequestError as error:
        count = int(re.search(r"it has over (\d+) tokens", str(error))[1])
        assert count > most and sum(lengths) < 2 * encoding.PIECE_LENGTH
    else:
        assert len(ids) <= most
    assert max(lengths) < 2 * encoding.PIECE_LENGTH

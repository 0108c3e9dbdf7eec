"""The tokens and offsets of a completion agree with its text, for both kinds of tokenizer."""

import random

import pytest

from headway.router.api.bodies import validate
from headway.router.api.openai import requests, schema
from headway.router.api.openai.choices import TextChoice
from headway.router.requests.output_text import OutputText
from headway.router.requests.validation import prepare
from headway.router.text.vocabulary import Vocabulary
from headway.v1.common_pb2 import FINISH_REASON_LENGTH
from headway.v1.inference_pb2 import GenerateResponse
from tests.support import cases, sentencepiece, tiny

KINDS = {
    "bytes": {},
    "composed": {"tokenizer.json": {"normalizer": {"type": "NFC"}}},
    "pieces": sentencepiece.changes(),
    "pieces after a start token": sentencepiece.changes(start_token=True),
}


@pytest.fixture(scope="module", params=KINDS)
def vocabulary(request, tmp_path_factory):
    return Vocabulary(cases.write(tmp_path_factory.mktemp("model"), KINDS[request.param]))


def complete(vocabulary, prompt, output, **fields):
    """The text, and each token's text with its offset, streamed token by token."""
    body = validate(schema.CompletionRequest, {"prompt": prompt, "logprobs": 0} | fields)
    [request] = requests.for_completions(body)
    prepared = prepare(request, vocabulary, 999)
    ids, text = prepared.submission.prompt_token_ids, OutputText(prepared, vocabulary)
    choice = TextChoice(vocabulary, request, echo=body.echo, silent=False)
    whole, tokens = "", []
    for at, token in enumerate(output):
        response = GenerateResponse(token_ids=[token], logprobs=[{"token_id": token}])
        if not at:
            response.prompt_token_ids.extend(ids if request.return_prompt_token_ids else ())
            for id in ids[1:]:
                response.prompt_logprobs.add(token_id=id)
        text.push(token, FINISH_REASON_LENGTH if at == len(output) - 1 else 0, response)
        chunk = choice.render(response)
        whole += chunk["text"]
        scores = chunk["logprobs"]
        tokens += zip(scores["tokens"], scores["text_offset"], strict=True)
        for name, top in zip(scores["tokens"], scores["top_logprobs"], strict=True):
            assert top is None or name in top
    return whole, tokens


@pytest.mark.parametrize("as_ids", [False, True])
def test_each_token_is_at_its_offset(vocabulary, as_ids):
    rng = random.Random(1)
    pieces = ["o", " o", " ", "a", "é", "€", "\n", "<|role|>"]
    for _ in range(40):
        prompt, said = ("".join(rng.choices(pieces, k=rng.randint(1, 6))) for _ in range(2))
        output = vocabulary.encode(said, 99, add_special_tokens=False)
        given = vocabulary.encode(prompt, 99) if as_ids else prompt
        text, tokens = complete(vocabulary, given, output, echo=rng.random() < 0.7)
        offsets = [offset for _, offset in tokens]
        assert offsets == sorted(offsets) and offsets[0] == 0
        for (token, start), end in zip(tokens, [*offsets[1:], len(text)], strict=True):
            if token.startswith("bytes:"):
                assert bytes.fromhex(token[-2:]) in text[start].encode(), (text, tokens)
            else:  # The text may lack a special token.
                spans = [token, ""] if token in tiny.SPECIAL else [token]
                assert text[start:end] in spans, (text, tokens)


def test_a_character_that_the_tokenizer_composes_shifts_nothing(vocabulary):
    text, tokens = complete(vocabulary, "e\u0301ae\u0301b", [ord("c")], echo=True)
    assert [offset for token, offset in tokens if token in ("a", "b", "c")] == [2, 5, 6]
    assert text == "e\u0301ae\u0301bc"


def test_a_byte_that_is_no_character_takes_one_place(tiny_model):
    text, tokens = complete(Vocabulary(tiny_model), "x", [0xC3, ord("a"), 0xFF, 0xFF, ord("b")])
    assert (text, [offset for _, offset in tokens]) == ("\ufffda\ufffd\ufffdb", [0, 1, 2, 3, 4])

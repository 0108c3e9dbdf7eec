"""A constraint gives its exact text with every kind of tokenizer."""

import json
from collections import deque

import pytest

from headway.common.model import grammars
from headway.router.metrics import RequestMetrics
from headway.router.requests.completion import Completion
from headway.router.requests.validation import prepare
from headway.router.text.vocabulary import Vocabulary
from headway.v1.common_pb2 import FINISH_REASON_STOP
from headway.v1.inference_pb2 import GenerateRequest
from headway.v1.scheduler_pb2 import Output
from tests.support import tiny
from tests.support.grammars import HELLO, sample

PADDED_SIZE = 512
SPACE = "▁"
REPLACE = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
METASPACE = {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": "first", "split": False}


def byte_level(tokenizer):
    return tokenizer


def normalising(tokenizer):
    """As Qwen's: it composes accents."""
    return tokenizer | {"normalizer": {"type": "NFC"}}


def sentencepiece(tokenizer):
    """The special tokens are in the model's own vocabulary too."""
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), *tiny.SPECIAL]
    pieces += [SPACE, *map(chr, range(33, 127)), f"{SPACE}c", "at"]
    vocab = {piece: id for id, piece in enumerate(pieces)}
    merges = [[SPACE, "c"], ["a", "t"]]
    decoders = [
        {"type": "Replace", "pattern": {"String": SPACE}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]
    return tokenizer | {
        "pre_tokenizer": None,
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {"type": "BPE", "vocab": vocab, "merges": merges, "byte_fallback": True},
    }


def llama2(tokenizer):
    steps = [{"type": "Prepend", "prepend": SPACE}, REPLACE]
    return sentencepiece(tokenizer) | {"normalizer": {"type": "Sequence", "normalizers": steps}}


def mixtral(tokenizer):
    return sentencepiece(tokenizer) | {"pre_tokenizer": METASPACE}


@pytest.fixture(scope="module", params=[byte_level, normalising, llama2, mixtral])
def vocabulary(request, tmp_path_factory):
    """Its embedding is padded beyond the tokenizer."""
    folder = tmp_path_factory.mktemp("model")
    tiny.write_tokenizer(folder)
    path = folder / "tokenizer.json"
    path.write_text(json.dumps(request.param(json.loads(path.read_text()))))
    (folder / "config.json").write_text(json.dumps(tiny.CONFIG | {"vocab_size": PADDED_SIZE}))
    return Vocabulary(folder)


def answer(vocabulary, seed=0, **fields):
    prepared = prepare(GenerateRequest(messages=HELLO, **fields), vocabulary, 8192)
    tokens = sample(vocabulary, prepared.submission.grammar, seed)
    outputs = deque(Output(token_id=token) for token in tokens)
    outputs.append(Output(token_id=tiny.END, finish_reason=FINISH_REASON_STOP))
    return Completion(prepared, vocabulary, RequestMetrics(), 0).respond(outputs).text, tokens


@pytest.mark.parametrize("text", ["cat <|role|> b", "<|end|>", " cat  한", "cafe\u0301", "<0x41>"])
def test_forced_text_comes_out_as_it_was_written(vocabulary, text):
    assert answer(vocabulary, choice={"texts": [text]})[0] == text
    assert json.loads(answer(vocabulary, json_schema=json.dumps({"const": text}))[0]) == text


def test_sentencepieces_own_space_mark_is_spelt_or_refused_with_the_cause(vocabulary):
    """Those tokenizers read the mark as a space."""
    text = f"a{SPACE}b"
    if vocabulary.tokenizer.token_to_id(SPACE) is None:
        assert answer(vocabulary, choice={"texts": [text]})[0] == text
        return
    with pytest.raises(AssertionError) as failure:
        answer(vocabulary, choice={"texts": [text]})
    assert "tokenizer cannot spell" in grammars.brief(str(failure.value))


def test_no_special_or_padding_token_is_allowed(vocabulary):
    ordinary = {id for id in range(PADDED_SIZE) if vocabulary.tokenizer.decode([id, id])}
    assert len(ordinary) < PADDED_SIZE - 100
    for seed in range(20):
        text, tokens = answer(vocabulary, seed, regex="[ -~]{40}")
        assert len(text) == 40 and ordinary.issuperset(tokens)


def test_a_special_token_keeps_its_own_bytes_in_log_probabilities(vocabulary):
    assert vocabulary.token_bytes(tiny.ROLE) == b"<|role|>"
    assert vocabulary.token_bytes(PADDED_SIZE - 1) == b""

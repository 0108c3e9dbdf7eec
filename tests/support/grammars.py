"""A request's grammar, built and checked as the router does it, and followed as a worker does."""

import asyncio
import json

import numpy as np
from llguidance import LLMatcher

from headway.common.model.grammars import LIMITS
from headway.router.requests.validation import prepare
from headway.router.text.constraints.grammar_check import GrammarChecker
from headway.v1.inference_pb2 import GenerateRequest

HELLO = [{"role": "user", "content": "hi"}]


def build(vocabulary, **fields):
    if "json_schema" in fields:
        fields["json_schema"] = json.dumps(fields["json_schema"])
    request = GenerateRequest(messages=HELLO, **fields)
    return prepare(request, vocabulary, 8192).submission.grammar


def checked(vocabulary, **fields):
    grammar = build(vocabulary, **fields)
    asyncio.run(GrammarChecker().check(grammar))
    return grammar


def allows(vocabulary, grammar, text):
    """For a tokenizer whose token i is byte i."""
    matcher = LLMatcher(vocabulary.grammar_tokenizer, grammar, log_level=0, limits=LIMITS)
    assert not matcher.is_error(), matcher.get_error()
    return matcher.consume_tokens([*text.encode(), vocabulary.end_ids[0]])


def sample(vocabulary, grammar, seed):
    """Tokens drawn evenly from each mask, up to an end token, which is left out."""
    matcher = LLMatcher(vocabulary.grammar_tokenizer, grammar, log_level=0, limits=LIMITS)
    rng, tokens = np.random.default_rng(seed), []
    while True:
        mask = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        assert not matcher.is_error(), matcher.get_error()
        token = int(rng.choice(np.flatnonzero(np.unpackbits(mask, bitorder="little"))))
        if token in vocabulary.end_ids:
            return tokens
        tokens.append(token)
        matcher.consume_token(token)

"""A chat's way through the router, with a given text in place of what the model would write."""

import json

from llguidance import LLMatcher

from headway.common.responses import join_responses
from headway.router.requests.output_text import OutputText
from headway.router.requests.validation import prepare
from headway.router.settings import Presenting
from headway.router.text.vocabulary import Vocabulary
from headway.v1.common_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP
from headway.v1.inference_pb2 import GenerateRequest, GenerateResponse, Tool

HI = {"role": "user", "content": "Hi"}


def tool(name, properties, strict=False, **keywords):
    schema = {"type": "object", "properties": properties, **keywords}
    return Tool(name=name, parameters=json.dumps(schema), strict=strict)


def with_template(folder, template):
    return Vocabulary(folder, Presenting(chat_template=template))


def prepared(vocabulary, **fields):
    return prepare(GenerateRequest(**{"messages": [HI]} | fields), vocabulary, 8192)


def prompt(vocabulary, **fields):
    ids = list(prepared(vocabulary, **fields).submission.prompt_token_ids)
    return vocabulary.tokenizer.decode(ids, skip_special_tokens=False)


def respond(vocabulary, request, tokens, *, cut=False):
    """To a prepared request. None if its grammar does not allow the tokens."""
    tokens = tokens if cut else [*tokens, vocabulary.end_ids[0]]
    if grammar := request.submission.grammar:
        matcher = LLMatcher(vocabulary.grammar_tokenizer, grammar, log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        if not matcher.consume_tokens(tokens):
            return None
    finish = FINISH_REASON_LENGTH if cut else FINISH_REASON_STOP
    output, responses = OutputText(request, vocabulary), []
    for count, token in enumerate(tokens, 1):
        responses.append(GenerateResponse())
        output.push(token, finish if count == len(tokens) else 0, responses[-1])
        if responses[-1].finish_reason:
            break
    return join_responses(responses)


def read(vocabulary, written, *, cut=False, **fields):
    """The thought, the text and the calls. Markers may be tokens or spelt out, to one effect."""
    request, results = prepared(vocabulary, **fields), []
    for tokens in (vocabulary.encode(written, 8192), list(written.encode())):
        whole = respond(vocabulary, request, tokens, cut=cut)
        results.append(whole and (whole.reasoning, whole.text, calls_of(whole)))
    assert results[0] == results[1]
    return results[0]


def calls_of(response):
    return [(call.name, json.loads(call.arguments)) for call in response.tool_calls]

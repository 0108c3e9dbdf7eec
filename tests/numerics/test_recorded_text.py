"""No prompt, grammar or reply changes unless the text version does. Add cases, and change none."""

import hashlib
import json

from llguidance import LLMatcher

from headway.common.model.versions import TEXT_VERSION
from headway.router.text.vocabulary import Vocabulary
from tests.numerics import record
from tests.support import call_templates, chats, thinker

WALK_TOKENS = 120
PLACE = {
    "city": {"enum": ["Oslo", "Lomé"]},
    "days": {"type": "integer", "minimum": 1, "maximum": 14},
    "note": {"type": ["string", "null"], "maxLength": 4},
}
SCHEMA = {"type": "object", "properties": PLACE, "required": [*PLACE]}
TOOLS = [
    chats.tool("weather", PLACE, strict=True, required=[*PLACE], additionalProperties=False),
    chats.tool("now", {}),
]
HISTORY = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Lomé? <|end|>"},
    {
        "role": "assistant",
        "reasoning": "Look it up.",
        "tool_calls": [{"id": "call_1", "name": "weather", "arguments": '{"city":"Lomé"}'}],
    },
    {"role": "tool", "tool_call_id": "call_1", "content": "Rain", "is_error": True},
]
WITH_TOOLS = {
    "history": {"messages": HISTORY, "tools": TOOLS},
    "required call": {"tools": TOOLS, "tool_choice": "required"},
    "named call": {"tools": TOOLS, "tool_name": "weather"},
    "call or schema": {"tools": TOOLS, "json_schema": json.dumps(SCHEMA)},
}
THINKING = {"chat_template_kwargs": '{"enable_thinking": true}'}
OTHERS = {
    "text": {"messages": [], "prompt": "Lomé <|end|>", "stop": ["e"]},
    "truncated": {"truncate_prompt_tokens": 5},
    "continued": {"messages": HISTORY[:2], "continue_final_message": True},
    "documents": {"documents": ['{"text": "A page"}']},
    "sampling": {"temperature": 1e-6, "top_k": -1, "top_p": 0.5, "logit_bias": {65: 2}},
    "bans": {"min_tokens": 3, "bad_words": ["no", "x"], "stop_token_ids": [10]},
    "thought": THINKING | {"thinking_token_budget": 9},
    "thought, then choice": THINKING | {"choice": {"texts": ["yes", "no"]}},
    "regex": {"regex": "[a-z]{4}-[0-9é]{3}"},
    "json_object": {"json_object": True},
    "json_schema": {"json_schema": json.dumps(SCHEMA)},
    "lenient schema": {"json_schema": json.dumps(SCHEMA), "lenient_schema": True},
    "grammar": {"grammar": 'start: "a" | "(" start start ")"'},
}


def digest(*values):
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:12]


def walk(vocabulary, grammar):
    """Some output that the grammar allows, and all that it allowed on the way. So a grammar may be
    written in another way, as long as it means the same."""
    grammar = grammar or 'start: /[a-z é]{20}/ "</think>" /[a-z]{9}/'
    matcher, tokens, choices = LLMatcher(vocabulary.grammar_tokenizer, grammar), [], []
    for noise in hashlib.shake_128().digest(WALK_TOKENS):
        mask = matcher.compute_logit_bias()
        choices.append([token for token in range(vocabulary.size) if mask[token]])
        token = choices[-1][noise % len(choices[-1])]
        if token in vocabulary.end_ids:
            break
        tokens.append(token)
        assert matcher.consume_token(token)
    return tokens, choices


def results(name, vocabulary, fields):
    request = chats.prepared(vocabulary, seed=1, **fields)
    submission, sampling = request.submission, request.submission.sampling
    tokens, choices = walk(vocabulary, submission.grammar)
    reply = chats.respond(vocabulary, request, tokens, cut=len(tokens) == WALK_TOKENS)
    calls = [(call.name, call.arguments) for call in reply.tool_calls]
    return {
        f"{name}: prompt": digest(*submission.prompt_token_ids),
        f"{name}: sampling": digest(
            (sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p),
            sorted(sampling.logit_bias.items()),
            sorted((ban.token_id, [*ban.after_token_ids], ban.until) for ban in sampling.bans),
            (sampling.thought_budget.tokens, *sampling.thought_budget.closer_token_ids),
            sorted(submission.stop_token_ids),
        ),
        f"{name}: masks": digest(choices),
        f"{name}: reply": digest(reply.reasoning, reply.text, calls, reply.finish_reason),
    }


def test_every_request_has_its_recorded_bits(tmp_path):
    found = {}
    for variant in call_templates.CALLS:
        vocabulary = Vocabulary(call_templates.write(tmp_path / variant, variant))
        for name, fields in WITH_TOOLS.items():
            found |= results(f"{name} ({variant})", vocabulary, fields)
    vocabulary = Vocabulary(thinker.write(tmp_path / "thinker"))
    for name, fields in (WITH_TOOLS | OTHERS).items():
        found |= results(name, vocabulary, fields)
    record.check("text", TEXT_VERSION, found)

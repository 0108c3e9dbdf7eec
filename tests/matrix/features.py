"""Each feature asks a rank that has nothing else to do, and asserts its own effect on the answer.

It returns that answer, whose request is then sent again in every situation. So the answer must
have at least three tokens, or it would end before it could be preempted.
"""

import itertools
import json
import math
import re

import numpy as np
import pytest

from headway.common.errors import RequestError
from headway.v1.common_pb2 import (
    FINISH_REASON_LENGTH,
    FINISH_REASON_STOP,
    FINISH_REASON_TOOL_CALLS,
)
from headway.v1.inference_pb2 import Tool
from tests.support.ops import logits

PROMPT = "the bus is late, so"
CHAT = [{"role": "user", "content": "the bus"}]
FREE = {"max_tokens": 8, "ignore_eos": True}
PLACE = {
    "type": "object",
    "properties": {"to": {"enum": ["Oslo", "Lomé"]}},
    "required": ["to"],
    "additionalProperties": False,
}
PLACES = [{"to": "Oslo"}, {"to": "Lomé"}]

FEATURES = {}


def feature(function):
    FEATURES[function.__name__] = function
    return function


@feature
def greedy(mesh):
    answer = mesh.ask(PROMPT, temperature=0, **FREE)
    response = answer.response
    assert list(response.token_ids) == [scores.top_token_ids[0] for scores in response.logprobs]
    assert (response.finish_reason, response.usage.completion_tokens) == (FINISH_REASON_LENGTH, 8)
    return answer


@feature
def seed(mesh):
    answer = mesh.ask(PROMPT, seed=-5, **FREE)
    assert answer.response.token_ids != mesh.ask(PROMPT, **FREE).response.token_ids
    return answer


def _filtered(mesh, keeps, **options):
    """`keeps(scores)` tells whether the filter lets the drawn token through."""
    unfiltered = mesh.ask(PROMPT, logprobs=20, **FREE).response.logprobs
    assert not all(map(keeps, unfiltered)), "it would drop none of these: tighten it, or draw more"
    answer = mesh.ask(PROMPT, logprobs=20, **FREE, **options)
    assert all(map(keeps, answer.response.logprobs))
    assert any(scores.token_id != scores.top_token_ids[0] for scores in answer.response.logprobs)
    return answer


@feature
def top_k(mesh):
    return _filtered(mesh, lambda scores: scores.token_id in scores.top_token_ids[:4], top_k=4)


@feature
def top_p(mesh):
    def keeps(scores):
        return sum(math.exp(one) for one in scores.top_logprobs if one > scores.logprob) < 0.15

    return _filtered(mesh, keeps, top_p=0.15)


@feature
def min_p(mesh):
    def keeps(scores):
        return scores.logprob - scores.top_logprobs[0] >= math.log(0.3)

    return _filtered(mesh, keeps, min_p=0.3)


@feature
def logit_bias(mesh):
    answer = mesh.ask(PROMPT, logit_bias={mesh.checkpoint.ids["ab"]: 100}, **FREE)
    assert answer.response.text == "ab" * 8
    return answer


@feature
def last_row(mesh):
    """Of the embedding. In a padded one it has no token, and so no text."""
    last = mesh.checkpoint.vocab_size - 1
    answer = mesh.ask(PROMPT, logit_bias={last: 100}, **FREE)
    text = "</tool_call>" * 8 if mesh.checkpoint.ids.get("</tool_call>") == last else ""
    assert (list(answer.response.token_ids), answer.response.text) == ([last] * 8, text)
    return answer


def _penalised(mesh, **options):
    """A random model repeats the prompt's last letter. That letter gets less and less of a bias,
    until the penalty changes the text. It must do so at a letter that has come before.

    With some weights, a letter's first token is the one that gives way, so several are tried."""
    ids, letters = mesh.checkpoint.ids, "cdfjkpq"
    for last, cut in itertools.product(letters, range(40)):
        prompt = last * 12
        bias = {ids[letter]: 100 for letter in letters} | {ids[last]: 100 - cut}
        repeating = FREE | {"temperature": 0, "logit_bias": bias}
        plain = mesh.ask(prompt, **repeating).response.text
        answer = mesh.ask(prompt, **repeating, **options)
        if answer.response.text != plain:
            at = next(i for i, letter in enumerate(plain) if letter != answer.response.text[i])
            assert plain[at] in plain[:at] + (prompt if "repetition_penalty" in options else "")
            return answer
    raise AssertionError("the penalty had no effect")


@feature
def presence_penalty(mesh):
    return _penalised(mesh, presence_penalty=2)


@feature
def frequency_penalty(mesh):
    return _penalised(mesh, frequency_penalty=2)


@feature
def repetition_penalty(mesh):
    return _penalised(mesh, repetition_penalty=100)


@feature
def stop_token(mesh):
    tokens = list(mesh.ask(PROMPT, **FREE).response.token_ids)
    at = next(at for at in range(3, 7) if tokens[at] not in tokens[:at])
    answer = mesh.ask(PROMPT, stop_token_ids=[tokens[at]], **FREE)
    assert list(answer.response.token_ids) == tokens[: at + 1]
    assert answer.response.finish_reason == FINISH_REASON_STOP
    return answer


@feature
def stop_string(mesh):
    """It spans the second to fourth tokens, so it is half written when a request is preempted."""
    bias = {mesh.checkpoint.ids[letter]: 100 for letter in "cdfjkpqvwxyz"}
    text = mesh.ask(PROMPT, logit_bias=bias, temperature=5, **FREE).response.text
    answer = mesh.ask(PROMPT, logit_bias=bias, temperature=5, stop=text[1:4], **FREE)
    response = answer.response
    assert (response.text, response.stop_string) == (text[0], text[1:4])
    assert (response.finish_reason, len(response.token_ids)) == (FINISH_REASON_STOP, 4)
    return answer


@feature
def min_tokens(mesh):
    bias = dict.fromkeys(mesh.checkpoint.end_ids, 100)
    answer = mesh.ask(PROMPT, logit_bias=bias, min_tokens=7)
    assert (len(answer.response.token_ids), answer.response.finish_reason) == (
        8,
        FINISH_REASON_STOP,
    )
    return answer


@feature
def clamped_max_tokens(mesh):
    bias = dict.fromkeys(mesh.checkpoint.end_ids, 100)
    options = {"logit_bias": bias, "min_tokens": 5, "max_tokens": 100_000}
    with pytest.raises(RequestError, match="context"):
        mesh.ask(PROMPT, **options)
    answer = mesh.ask(PROMPT, clamp_max_tokens=True, **options)
    assert len(answer.response.token_ids) == 6
    return answer


@feature
def bad_words(mesh):
    x, y = (mesh.checkpoint.ids[letter] for letter in "xy")
    answer = mesh.ask(PROMPT, logit_bias={x: 100, y: 60}, bad_words=["xx"], **FREE)
    assert answer.response.text == "xy" * 4
    return answer


@feature
def grammar(mesh):
    answer = _constrained(mesh, grammar='root ::= "(" [a-c] [a-c] ")"')
    assert re.fullmatch(r"\([a-c]{2}\)", answer.response.text)
    return answer


@feature
def continued_chat(mesh):
    chat = [*CHAT, {"role": "assistant", "content": "the"}]
    template = {"documents": [{"text": "a"}], "chat_template_kwargs": {"a": 1}}
    template |= {"reasoning_effort": "low", "add_generation_prompt": False}
    answer = mesh.ask(chat, continue_final_message=True, **template, **FREE)
    closed = mesh.ask(chat, **template, **FREE)
    assert answer.response.usage.prompt_tokens < closed.response.usage.prompt_tokens
    return answer


@feature
def shaped_text(mesh):
    options = {"truncate_prompt_tokens": 12, "add_special_tokens": False, "stop": "xxxx"}
    options |= {"skip_special_tokens": False, "include_stop_str_in_output": True}
    bias = {mesh.checkpoint.ids["x"]: 100}
    answer = mesh.ask(PROMPT * 3, logit_bias=bias, continuous_usage_stats=True, **options, **FREE)
    assert (answer.response.text, answer.response.usage.prompt_tokens) == ("xxxx", 12)
    return answer


@feature
def end_tokens(mesh):
    """Each ends a free text, and a constrained one as soon as it may end."""
    for end in mesh.checkpoint.end_ids:
        free = mesh.ask(PROMPT, logit_bias={end: 100}).response
        assert (list(free.token_ids), free.finish_reason) == ([end], FINISH_REASON_STOP)
        answer = mesh.ask(PROMPT, logit_bias={end: 100}, regex="[x-z]{3,}")
        assert answer.response.token_ids[3:] == [end]
        assert re.fullmatch("[x-z]{3}", answer.response.text)
    return answer


@feature
def log_probabilities(mesh):
    """Of prompt and output, against one pass of the oracle over weights in the same format.

    The median, since rounding may send a token to another expert."""
    answer = mesh.ask(PROMPT, prompt_logprobs=5, logprobs=5, return_prompt_token_ids=True, **FREE)
    response = answer.response
    tokens = [*response.prompt_token_ids, *response.token_ids]
    scores = [*response.prompt_logprobs, *response.logprobs]
    assert [one.token_id for one in scores] == tokens[1:]

    rows = logits(mesh.checkpoint.folder, mesh.cell.oracle(), tokens, range(len(scores)))
    rows -= np.log(np.exp(rows).sum(1, keepdims=True))
    errors = np.abs(
        [
            row[[one.token_id, *one.top_token_ids]] - [one.logprob, *one.top_logprobs]
            for row, one in zip(rows, scores, strict=True)
        ]
    )
    print(f"median difference from the oracle: {np.median(errors):.1e}")
    assert errors.shape == (len(scores), 6)
    assert np.median(errors) < mesh.cell.tolerance
    assert errors.max() < 1
    return answer


def _constrained(mesh, prompt=PROMPT, favoured=(), **options):
    """The mask has to beat a bias toward the last row, which is at the edge of its last word."""
    bias = {mesh.checkpoint.ids[text]: 30 for text in favoured}
    bias[mesh.checkpoint.vocab_size - 1] = 100
    answer = mesh.ask(prompt, logit_bias=bias, **options)
    assert answer.response.finish_reason == FINISH_REASON_STOP
    assert answer.response.token_ids[-1] in mesh.checkpoint.end_ids
    return answer


@feature
def json_object(mesh):
    answer = _constrained(mesh, favoured=['{"', '":', "true", "}"], json_object=True)
    assert type(json.loads(answer.response.text)) is dict
    return answer


@feature
def json_schema(mesh):
    schema = PLACE | {"not": {"required": ["from"]}}
    answer = _constrained(mesh, CHAT, json_schema=schema, lenient_schema=True)
    assert json.loads(answer.response.text) in PLACES
    return answer


@feature
def regex(mesh):
    pattern = r"é[a-c]{2} [0-9]\n🚌"  # The first character takes two tokens.
    answer = _constrained(mesh, regex=pattern)
    assert re.fullmatch(pattern, answer.response.text)
    return answer


@feature
def choice(mesh):
    texts = [' the "한"', " bus\\글"]  # SentencePiece drops a space at the start of a text.
    answer = _constrained(mesh, choice=texts)
    assert answer.response.text in texts
    return answer


def _called(mesh, names, **options):
    tools = [Tool(name=name, parameters=json.dumps(PLACE), strict=True) for name in ("go", "fly")]
    answer = mesh.ask(CHAT, tools=tools, **options)
    response = answer.response
    assert (response.text, response.finish_reason) == ("", FINISH_REASON_TOOL_CALLS)
    [call] = response.tool_calls
    assert call.name in names and json.loads(call.arguments) in PLACES
    return answer


@feature
def named_tool(mesh):
    return _called(mesh, ["fly"], tool_name="fly", logit_bias={mesh.checkpoint.ids["g"]: 100})


@feature
def required_tool(mesh):
    bias = dict.fromkeys([mesh.checkpoint.ids["]"], *mesh.checkpoint.end_ids], 100)
    return _called(mesh, ["go", "fly"], tool_choice="required", logit_bias=bias)


@feature
def chosen_tool(mesh):
    bias = {mesh.checkpoint.opener_id: 100}
    return _called(mesh, ["go", "fly"], single_tool_call=True, logit_bias=bias)


@feature
def allowed_tool(mesh):
    bias = {mesh.checkpoint.ids["g"]: 100}
    options = {"tool_choice": "required", "single_tool_call": True, "logit_bias": bias}
    return _called(mesh, ["fly"], allowed_tools=["fly"], user="ann", **options)


@feature
def thinking_budget(mesh):
    options = FREE | {"max_tokens": 16, "logit_bias": {mesh.checkpoint.ids["x"]: 100}}
    answer = mesh.ask(CHAT, reasoning_effort="high", thinking_token_budget=12, **options)
    response = answer.response
    assert set(response.reasoning) == {"x"}
    assert (response.usage.reasoning_tokens, response.text) == (12, "xxxx")
    return answer

"""Checks a GenerateRequest and turns it into a Submission. Nothing invalid gets past here."""

import secrets
from typing import Any, NamedTuple

from headway.common.errors import invalid
from headway.common.sampling import INT32_MAX, MIN_P_OFF, RANGES, Range
from headway.router.requests.limits import at_most, check_ids, check_range
from headway.router.requests.prompt import make_prompt
from headway.router.text.constraints.grammar import build_grammar
from headway.router.text.encoding import too_long
from headway.router.text.thoughts import Thinking
from headway.router.text.tools import ToolUse
from headway.router.text.vocabulary import Vocabulary
from headway.v1.inference_pb2 import GenerateRequest
from headway.v1.sampling_pb2 import Ban, Sampling, ThoughtBudget
from headway.v1.scheduler_pb2 import Submission

MAX_ALTERNATIVES = 20
MAX_STOP_TOKENS = 256
MAX_STOP_STRINGS = 16
MAX_STOP_BYTES = 256
MAX_BAD_WORDS = 128
MAX_LOGIT_BIASES = 1024
MAX_REQUEST_ID_BYTES = 128
MAX_SALT_BYTES = 256
PRIORITY = Range(-100, 100, default=0)
LOGIT_BIAS = Range(-100, 100, default=0)
GREEDY_BELOW = 1e-5  # Lower temperatures differ from greedy only in how they break exact ties.


class Prepared(NamedTuple):
    request: GenerateRequest
    submission: Submission  # Its max_tokens is 0 if unset.
    tools: ToolUse | None
    thinking: Thinking | None


def prepare(request: GenerateRequest, vocabulary: Vocabulary, context: int) -> Prepared:
    """`context` is the largest of any rank."""
    at_most("request_id", len(request.request_id.encode()), MAX_REQUEST_ID_BYTES, "bytes")
    at_most("cache_salt", len(request.cache_salt.encode()), MAX_SALT_BYTES, "bytes")
    at_most("stop_token_ids", len(request.stop_token_ids), MAX_STOP_TOKENS, "entries")
    check_ids("stop_token_ids", request.stop_token_ids, vocabulary)
    at_most("stop", len(request.stop), MAX_STOP_STRINGS, "entries")
    for stop in request.stop:
        if not stop:
            raise invalid("stop has an empty string")
        at_most("a stop string", len(stop.encode()), MAX_STOP_BYTES, "bytes")
    if request.HasField("max_tokens") and request.max_tokens < 1:
        raise invalid(f"max_tokens is {request.max_tokens}; it must be at least 1, or unset")
    check_range("priority", request.priority, PRIORITY)
    tools = vocabulary.dialect.plan_tools(request)
    stop_ids = [*request.stop_token_ids, *([] if request.ignore_eos else vocabulary.end_ids)]
    sampling = _sampling(request, vocabulary)
    sampling.bans.extend(_bans(request, stop_ids, vocabulary))
    prompt, thinking = make_prompt(request, tools, vocabulary, context)
    if budget := _thought_budget(request, thinking, vocabulary):
        sampling.thought_budget.CopyFrom(budget)
    is_clamped = request.clamp_max_tokens and len(prompt) + request.max_tokens > context
    max_tokens = 0 if is_clamped else request.max_tokens
    check_length(len(prompt), max_tokens, context)
    submission = Submission(
        prompt_token_ids=prompt,
        max_tokens=max_tokens,
        stop_token_ids=stop_ids,
        sampling=sampling,
        grammar=build_grammar(request, tools, thinking, vocabulary),
        request_id=request.request_id,
        priority=request.priority,
        cache_salt=request.cache_salt,
    )
    return Prepared(request, submission, tools, thinking)


def check_length(prompt_length: int, max_tokens: int, context: int) -> None:
    """`max_tokens` is 0 if it is unset."""
    if prompt_length + max(max_tokens, 1) > context:
        output = f"max_tokens is {max_tokens}" if max_tokens else "the output needs at least 1"
        raise too_long(f"{prompt_length} tokens and {output}", context)


def _sampling(request: GenerateRequest, vocabulary: Vocabulary) -> Sampling:
    fields: dict[str, Any] = {}
    has: Any = request.HasField  # Its generated type would allow only a literal name.
    for name, allowed in RANGES.items():
        has_presence = request.DESCRIPTOR.fields_by_name[name].has_presence
        if has(name) if has_presence else getattr(request, name):
            fields[name] = getattr(request, name)
            check_range(name, fields[name], allowed)
        else:
            fields[name] = vocabulary.defaults.get(name, allowed.default)
    if fields["min_p"] < 2 * MIN_P_OFF:  # It has been rounded to a float32.
        fields["min_p"] = 0
    if fields["temperature"] < GREEDY_BELOW:
        fields["temperature"] = 0
    if not 0 < fields["top_k"] < vocabulary.size:
        fields["top_k"] = 0

    at_most("logit_bias", len(request.logit_bias), MAX_LOGIT_BIASES, "entries")
    check_ids("logit_bias", request.logit_bias, vocabulary)
    for token, bias in request.logit_bias.items():
        check_range(f"logit_bias[{token}]", bias, LOGIT_BIAS)

    alternatives = Range(0, min(MAX_ALTERNATIVES, vocabulary.size - 1), default=0)
    for name in ("logprobs", "prompt_logprobs"):
        if has(name):
            fields[name] = getattr(request, name)
            check_range(name, fields[name], alternatives)

    seed = request.seed if request.HasField("seed") else secrets.randbits(63)
    return Sampling(seed=seed, logit_bias=request.logit_bias, **fields)


def _thought_budget(
    request: GenerateRequest, thinking: Thinking | None, vocabulary: Vocabulary
) -> ThoughtBudget | None:
    tokens = request.thinking_token_budget
    if not request.HasField("thinking_token_budget") or tokens == -1:
        return None
    if tokens < 0:
        raise invalid(f"thinking_token_budget is {tokens}; it must be at least 0, or -1")
    if not request.messages:
        raise invalid("thinking_token_budget needs messages, not a prompt")
    if thinking is None:
        return None
    opener, closer = (
        vocabulary.encode(marker, INT32_MAX, add_special_tokens=False)
        for marker in (thinking.format.opener, thinking.format.closer)
    )
    check_ids("the end of a thought", closer, vocabulary)
    return ThoughtBudget(
        tokens=tokens,
        opener_token_ids=() if thinking.is_open else opener,
        closer_token_ids=closer,
        opener=thinking.format.opener,
        closer=thinking.format.closer,
    )


def _bans(request: GenerateRequest, stop_ids: list[int], vocabulary: Vocabulary) -> list[Ban]:
    most = request.max_tokens or INT32_MAX
    if not 0 <= request.min_tokens <= most:
        raise invalid(f"min_tokens is {request.min_tokens}; it must be from 0 to max_tokens")
    bans = [Ban(token_id=id, until=request.min_tokens) for id in stop_ids if request.min_tokens]
    at_most("bad_words", len(request.bad_words), MAX_BAD_WORDS, "entries")
    for word in request.bad_words:
        at_most("a bad word", len(word.encode()), MAX_STOP_BYTES, "bytes")
        if not word.strip():
            raise invalid("bad_words has an empty word")
        for text in (word.lstrip(), " " + word.lstrip()):  # At the start of a text, and within.
            for *before, last in vocabulary.spellings(text):
                check_ids("bad_words", [*before, last], vocabulary)
                bans.append(Ban(token_id=last, after_token_ids=before))
    return bans

"""Checks a GenerateRequest and turns it into a Submission. Nothing invalid gets past here."""

import secrets
from array import array
from collections.abc import Collection
from typing import Any, NamedTuple

from headway.common.errors import invalid
from headway.router.grammar import build_grammar
from headway.router.json_text import read_object
from headway.router.tools import ToolUse, plan_tools
from headway.router.vocabulary import Vocabulary, too_long
from headway.v1.common_pb2 import Sampling
from headway.v1.inference_pb2 import ChatMessage, GenerateRequest
from headway.v1.scheduler_pb2 import Submission

ROLES = ("system", "user", "assistant", "tool")
MAX_MESSAGES = 4096
MAX_ALTERNATIVES = 20
MAX_STOP_TOKENS = 256
MAX_STOP_STRINGS = 16
MAX_STOP_BYTES = 256
MAX_LOGIT_BIASES = 1024
MAX_REQUEST_ID_BYTES = 128
MAX_SALT_BYTES = 256
GREEDY_BELOW = 1e-5  # Lower temperatures differ from greedy only in how they break exact ties.


class Prepared(NamedTuple):
    request: GenerateRequest
    submission: Submission  # Its max_tokens is 0 if unset.
    tools: ToolUse | None


def prepare(request: GenerateRequest, vocabulary: Vocabulary, context: int) -> Prepared:
    """`context` is the largest of any rank."""
    _at_most("request_id", len(request.request_id.encode()), MAX_REQUEST_ID_BYTES, "bytes")
    _at_most("cache_salt", len(request.cache_salt.encode()), MAX_SALT_BYTES, "bytes")
    _at_most("stop_token_ids", len(request.stop_token_ids), MAX_STOP_TOKENS, "entries")
    _check_ids("stop_token_ids", request.stop_token_ids, vocabulary)
    _at_most("stop", len(request.stop), MAX_STOP_STRINGS, "entries")
    for stop in request.stop:
        if not stop:
            raise invalid("stop has an empty string")
        _at_most("a stop string", len(stop.encode()), MAX_STOP_BYTES, "bytes")
    if request.HasField("max_tokens") and request.max_tokens < 1:
        raise invalid(f"max_tokens is {request.max_tokens}; it must be at least 1, or unset")
    _within("priority", request.priority, -100, 100)
    tools = plan_tools(request, vocabulary.tool_format, vocabulary.template.source)
    submission = Submission(
        max_tokens=request.max_tokens,
        stop_token_ids=[
            *request.stop_token_ids,
            *(() if request.ignore_eos else vocabulary.end_ids),
        ],
        sampling=_sampling(request, vocabulary),
        request_id=request.request_id,
        priority=request.priority,
        cache_salt=request.cache_salt,
        prompt_token_ids=_prompt(request, tools, vocabulary, context),
    )
    _check_length(submission, context)
    submission.grammar = build_grammar(request, tools, vocabulary)
    return Prepared(request, submission, tools)


def fit(submission: Submission, context: int) -> None:
    """Refuses a request that is too long, and gives an unset max_tokens all the room there is."""
    _check_length(submission, context)
    submission.max_tokens = submission.max_tokens or context - len(submission.prompt_token_ids)


def _check_length(submission: Submission, context: int) -> None:
    prompt, wanted = len(submission.prompt_token_ids), submission.max_tokens
    if prompt + max(wanted, 1) > context:
        output = f"max_tokens is {wanted}" if wanted else "the output needs at least 1"
        raise too_long(f"{prompt} tokens and {output}", context)


def _prompt(
    request: GenerateRequest, tools: ToolUse | None, vocabulary: Vocabulary, context: int
) -> Collection[int]:
    given = [name for name in ("prompt", "prompt_token_ids", "messages") if getattr(request, name)]
    if not given:
        raise invalid("the prompt is empty: set prompt, prompt_token_ids or messages")
    if len(given) > 1:
        raise invalid(f"{' and '.join(given)} are set; set only one")
    ids: Collection[int] = request.prompt_token_ids
    if request.prompt:
        ids = vocabulary.encode(request.prompt, context)
    elif request.messages:
        _at_most("messages", len(request.messages), MAX_MESSAGES, "entries")
        for index, message in enumerate(request.messages):
            if message.role not in ROLES:
                raise invalid(f"messages[{index}].role must be one of {', '.join(ROLES)}")
        messages = [_message(message, index) for index, message in enumerate(request.messages)]
        ids = vocabulary.encode_chat(messages, tools, context)
    if not ids:
        raise invalid("the prompt is empty once it is tokenised")
    if len(ids) > context:  # Before anything else walks through them.
        raise too_long(f"{len(ids)} tokens", context)
    _check_ids(given[0], ids, vocabulary)
    return ids


def _message(message: ChatMessage, index: int) -> dict[str, Any]:
    """As chat templates expect it."""
    fields: dict[str, Any] = {"role": message.role, "content": message.content}
    fields |= {
        name: value for name in ("name", "tool_call_id") if (value := getattr(message, name))
    }
    for call in message.tool_calls:
        where = f"the arguments of a tool call in messages[{index}]"
        function = {"name": call.name, "arguments": read_object(call.arguments or "{}", where)}
        fields.setdefault("tool_calls", []).append(
            {"id": call.id, "type": "function", "function": function}
        )
    return fields


def _sampling(request: GenerateRequest, vocabulary: Vocabulary) -> Sampling:
    temperature = request.temperature if request.HasField("temperature") else 1.0
    top_p = request.top_p if request.HasField("top_p") else 1.0
    repetition = request.repetition_penalty if request.HasField("repetition_penalty") else 1.0
    _within("temperature", temperature, 0, 100)
    if not 0 < top_p <= 1:
        raise invalid(f"top_p is {top_p:g}; it must be above 0 and at most 1")
    if request.top_k < -1:
        raise invalid(f"top_k is {request.top_k}; it must be positive, or 0 or -1 for off")
    _within("min_p", request.min_p, 0, 1)
    _within("presence_penalty", request.presence_penalty, -2, 2)
    _within("frequency_penalty", request.frequency_penalty, -2, 2)
    _within("repetition_penalty", repetition, 0.01, 100)
    _at_most("logit_bias", len(request.logit_bias), MAX_LOGIT_BIASES, "entries")
    _check_ids("logit_bias", request.logit_bias, vocabulary)
    for token, bias in request.logit_bias.items():
        _within(f"logit_bias[{token}]", bias, -100, 100)
    sampling = Sampling(
        temperature=0 if temperature < GREEDY_BELOW else temperature,
        top_k=request.top_k if 0 < request.top_k < vocabulary.size else 0,
        top_p=top_p,
        min_p=request.min_p,
        seed=request.seed if request.HasField("seed") else secrets.randbits(63),
        presence_penalty=request.presence_penalty,
        frequency_penalty=request.frequency_penalty,
        repetition_penalty=repetition,
        logit_bias=request.logit_bias,
    )
    for name in ("logprobs", "prompt_logprobs"):
        if request.HasField(name):
            _within(name, getattr(request, name), 0, min(MAX_ALTERNATIVES, vocabulary.size - 1))
            setattr(sampling, name, getattr(request, name))
    return sampling


def _within(name: str, value: float, low: float, high: float) -> None:
    if not array("f", [low])[0] <= value <= high:  # The field is a float32; NaN fails too.
        raise invalid(f"{name} is {value:g}; it must be from {low:g} to {high:g}")


def _at_most(name: str, size: int, limit: int, unit: str) -> None:
    if size > limit:
        raise invalid(f"{name} has {size} {unit}; the limit is {limit}")


def _check_ids(name: str, ids: Collection[int], vocabulary: Vocabulary) -> None:
    for token in (min(ids, default=0), max(ids, default=0)):
        if not 0 <= token < vocabulary.size:
            raise invalid(
                f"{name} has the token id {token}; ids are from 0 to {vocabulary.size - 1}"
            )

"""Seeded results, bit for bit, for every sampling feature and through every front end.

The bits are the same with AVX2, AVX-512 and NEON (`make test-isa` checks that), but not with the
portable kernels or on a GPU. The C library and NumPy supply only pow, cos, sin and log, in float64,
and each result is rounded to float32. A difference in their last bit changes about one such value
in 2^29, and these cases use a few thousand.
"""

import struct

import grpc
from smg_grpc_proto import vllm_engine_pb2 as vllm
from smg_grpc_proto.generated.vllm_engine_pb2_grpc import VllmEngineStub

from headway import RequestError
from tests.release import facts
from tests.support.cluster import PATIENCE

PROMPT = "Buses arrive in bunches, because a late one gathers more riders. Lomé"
PLAIN = {"max_tokens": 12, "seed": 7, "temperature": 1.5, "logprobs": 2}
PLACE = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Lomé"]}, "metric": {"type": "boolean"}},
    "required": ["city", "metric"],
    "additionalProperties": False,
}
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi <|end|>"}]

# Every front end spells these the same way. Add cases as a release is recorded, and change none.
SAMPLING = {
    "plain": {},
    "greedy": {"temperature": 0},
    "temperature": {"temperature": 4},
    "seed": {"seed": 2**31 - 1},
    "top_k": {"top_k": 5},
    "top_p": {"top_p": 0.6},
    "min_p": {"min_p": 0.1},
    "presence_penalty": {"presence_penalty": -2},
    "frequency_penalty": {"frequency_penalty": -2},
    "repetition_penalty": {"repetition_penalty": 3},
    "logit_bias": {"logit_bias": {65: 8, 66: 8}},
    "end of text": {"logit_bias": {256: 8}},
    "ignore_eos": {"logit_bias": {256: 8}, "ignore_eos": True},
    "stop": {"logit_bias": {65: 8, 66: 8}, "stop": ["AB", "AAA"]},
    "stop_token_ids": {"logit_bias": {65: 8, 66: 8}, "stop_token_ids": [65]},
    "together": {"top_k": 40, "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.2},
}
NATIVE_ONLY = {
    "negative seed": {"seed": -(2**63)},
    "default temperature": {"temperature": None},
    "prompt_logprobs": {"prompt": "Hi there", "prompt_logprobs": 1},
    "token ids": {"prompt": [257, 0, 255, 17]},
    "long prompt": {"prompt": PROMPT * 8},
    "chat": {"prompt": CHAT},
    "regex": {"regex": "[a-z]{4}-[0-9]{3}"},
    "choice": {"choice": ["yes", "no", "perhaps"]},
    "json_object": {"json_object": True},
    "json_schema": {"json_schema": PLACE, "max_tokens": 64},
}
FOR_EACH_FORMAT = ("plain", "greedy", "prompt_logprobs", "long prompt")


def seeded(meshes):
    found = facts.new()
    front = meshes.default()
    cases = SAMPLING | NATIVE_ONLY
    for case, options in cases.items():
        _add_native(found, f"seeded {case}", front, options)
    for variant, other in meshes.variants().items():
        for case in FOR_EACH_FORMAT:
            _add_native(found, f"seeded {case} ({variant})", other, cases[case])
    with grpc.insecure_channel(front.address) as channel:
        for case, options in (SAMPLING | {"n": {"n": 2}}).items():
            options = PLAIN | options
            found[f"seeded {case}, by /v1/completions"] = _completions(front, options)
            found[f"seeded {case}, by /v1/chat/completions"] = _chat(front, options)
            found[f"seeded {case}, by VllmEngine"] = _vllm(VllmEngineStub(channel), options)
    return found


def _add_native(found, name, front, options):
    try:
        response = front.client.complete(**{"prompt": PROMPT} | PLAIN | options)
    except RequestError as error:
        found[f"{name}: tokens"] = {str(error)}
        return
    scores = [*response.prompt_logprobs, *response.logprobs]
    found[f"{name}: tokens"] = {_ids(response.token_ids)}
    found[f"{name}: text"] = {response.text}
    found[f"{name}: log-probabilities"] = {_bits(score.logprob for score in scores)}
    found[f"{name}: top tokens"] = {_ids(id for score in scores for id in score.top_token_ids)}
    found[f"{name}: top log-probabilities"] = {_bits(x for s in scores for x in s.top_logprobs)}


def _completions(front, options):
    reply = front.post("/v1/completions", options | {"prompt": PROMPT})
    if reply.is_error:
        return {reply.text}
    return {
        f"{choice['index']}: {_bits(choice['logprobs']['token_logprobs'])} {choice['text']}"
        for choice in reply.json()["choices"]
    }


def _chat(front, options):
    reply = front.post("/v1/chat/completions", options | {"messages": CHAT, "logprobs": True})
    if reply.is_error:
        return {reply.text}
    results = set()
    for choice in reply.json()["choices"]:
        bits = _bits(entry["logprob"] for entry in choice["logprobs"]["content"])
        results.add(f"{choice['index']}: {bits} {choice['message']['content']}")
    return results


def _vllm(engine, options):
    request = vllm.GenerateRequest(text=PROMPT, sampling_params=options)
    try:
        choices = [response.complete for response in engine.Generate(request, timeout=PATIENCE)]
    except grpc.RpcError as error:
        return {error.details()}
    return {
        f"{choice.index}: {_bits(choice.output_logprobs.token_logprobs)} {_ids(choice.output_ids)}"
        for choice in choices
    }


def _ids(tokens):
    return " ".join(map(str, tokens))


def _bits(values):
    """As float32, in hexadecimal."""
    return " ".join(struct.pack(">f", value).hex() for value in values)

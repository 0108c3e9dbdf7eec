"""A sampling parameter that is declared once gets from every front end to the worker."""

import json

import pytest
from smg_grpc_proto.generated import vllm_engine_pb2 as vllm

from headway import RequestError, client
from headway.common.sampling import INTEGERS, PARAMETERS, RANGES
from headway.router.api.bodies import validate
from headway.router.api.openai import requests, schema
from headway.router.api.vllm import messages
from headway.router.requests.validation import prepare
from headway.router.text.vocabulary import Vocabulary
from headway.v1.inference_pb2 import GenerateRequest
from headway.v1.sampling_pb2 import Sampling


def completions(options):
    body = json.dumps(options | {"prompt": "Hi"}).encode()
    return requests.for_completions(validate(schema.CompletionRequest, json.loads(body)))[0]


def chat(options):
    body = json.dumps(options | {"messages": [{"role": "user", "content": "Hi"}]}).encode()
    return requests.for_chat(validate(schema.ChatRequest, json.loads(body)))[0]


def python_client(options):
    return client._request("Hi", options)


def vllm_engine(options):
    return messages.read_request(vllm.GenerateRequest(text="Hi", sampling_params=options))


WAYS = [(name, way) for name in RANGES for way in (completions, chat, python_client)]
WAYS += [
    (name, vllm_engine) for name in RANGES if name in vllm.SamplingParams.DESCRIPTOR.fields_by_name
]


@pytest.fixture(scope="module")
def vocabulary(tiny_model):
    return Vocabulary(tiny_model)


def test_the_declaration_and_the_protos_have_the_same_parameters():
    assert set(Sampling.DESCRIPTOR.fields_by_name) == {*PARAMETERS, "bans", "thought_budget"}
    assert set(GenerateRequest.DESCRIPTOR.fields_by_name) > PARAMETERS


@pytest.mark.parametrize(("name", "front_end"), WAYS)
def test_a_parameter_reaches_the_submission(vocabulary, name, front_end):
    def submitted(options):
        return getattr(prepare(front_end(options), vocabulary, 99).submission.sampling, name)

    allowed = RANGES[name]
    value = 7 if name in INTEGERS else allowed.low + (allowed.high - allowed.low) / 4
    assert value != allowed.default
    assert submitted({name: value}) == pytest.approx(value)
    assert submitted({}) == pytest.approx(allowed.default)


@pytest.mark.parametrize("name", RANGES)
def test_a_value_out_of_range_is_refused_by_name(vocabulary, name):
    with pytest.raises(RequestError, match=f"{name} is .*; it must be"):
        prepare(python_client({name: RANGES[name].low - 1}), vocabulary, 99)

"""headway.v1.Tokenizer, beside the HTTP routes that share its code."""

import asyncio
import json
import os
from importlib.metadata import version

import grpc
import pytest
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from headway import AsyncClient, Client, RequestError
from headway.v1.inference_pb2 import Tool
from headway.v1.tokenizer_pb2 import DetokenizeRequest
from tests.support import thinker, tiny
from tests.support.cluster import HTTP, PATIENCE, wait_until
from tests.support.hogs import Hogs

KEY = {"authorization": "Bearer s3cret"}
HI = [{"role": "user", "content": "Hi<|end|>"}]
LONG = thinker.IDS["draft"]
LONG_BYTES = len(thinker.SAYINGS["draft"])
MIB = 1 << 20


@pytest.fixture(scope="module")
def front(shared_cluster, tmp_path_factory):
    """A router with no rank."""
    model = thinker.write(tmp_path_factory.mktemp("thinker"))
    nobody = int(shared_cluster.address().rpartition(":")[2])
    flags = ("--request-memory-mib", 16, "--unread-seconds", 1, "--log-requests")
    env = os.environ | {"HEADWAY_API_KEY": "s3cret"}
    front = shared_cluster.router(model, [nobody], *flags, env=env)
    wait_until(lambda: front.get("/health")[0] == 200, "the router")
    return front


@pytest.fixture(scope="module")
def client(front):
    with Client(front.address, api_key="s3cret") as client:
        yield client


def test_a_text_goes_to_tokens_and_back(client):
    response = client.tokenize("é<|end|>", return_token_strs=True)
    assert response.token_ids == [0xC3, 0xA9, tiny.END]
    assert response.token_strs == ["Ã", "©", "<|end|>"]
    assert response.max_model_len == 8192
    assert client.detokenize(response.token_ids) == "é<|end|>"
    assert not client.tokenize("a").token_strs
    assert client.tokenize("").token_ids == [] and client.detokenize([]) == ""
    assert len(client.tokenize("a" * 9000).token_ids) == 9000
    assert client.tokenize([1, 2, 3], truncate_prompt_tokens=2).token_ids == [2, 3]


def test_a_chat_has_the_tokens_that_http_gives(front, client):
    ids = client.tokenize(HI, tools=[Tool(name="lamp")], reasoning_effort="none").token_ids
    tools = [{"type": "function", "function": {"name": "lamp"}}]
    body = {"messages": HI, "tools": tools, "reasoning_effort": "none"}
    assert ids == front.post("/tokenize", body, headers=KEY).json()["tokens"]
    text = client.detokenize(ids)
    assert '"lamp"' in text and text.endswith("<think></think>")
    assert list(ids).count(tiny.END) == 1  # The user's stays text.


def test_a_chat_has_the_tokens_that_generate_runs(reference):
    response = reference.client.complete(HI, max_tokens=1, return_prompt_token_ids=True)
    assert reference.client.tokenize(HI).token_ids == response.prompt_token_ids


def test_info_and_version_are_those_of_http(front, client):
    info = client.tokenizer_info()
    assert dict(info.special_tokens) == {"eos_token": "<|end|>"}
    assert (info.chat_template, info.max_model_len) == (thinker.TEMPLATE, 8192)
    assert HTTP.get(f"{front.url}/tokenizer_info", headers=KEY).json() == {
        "bos_token": None,
        "eos_token": "<|end|>",
        "pad_token": None,
        "chat_template": thinker.TEMPLATE,
        "max_model_len": 8192,
    }
    over_http = HTTP.get(f"{front.url}/version", headers=KEY).json()["version"]
    assert client.version() == over_http == version("headway")


def test_the_async_client(front, client):
    async def ask():
        async with AsyncClient(front.address, api_key="s3cret") as other:
            with pytest.raises(RequestError, match="token id -1"):
                await other.detokenize([-1])
            ids = (await other.tokenize("Hi")).token_ids
            return await other.detokenize(ids), await other.tokenizer_info(), await other.version()

    assert asyncio.run(ask()) == ("Hi", client.tokenizer_info(), client.version())


def test_reflection_lists_the_service(reference):
    with grpc.insecure_channel(reference.address) as channel:
        assert "headway.v1.Tokenizer" in ProtoReflectionDescriptorDatabase(channel).get_services()


@pytest.mark.parametrize(
    ("method", "arguments"),
    [("tokenize", ["x"]), ("detokenize", [[1]]), ("tokenizer_info", []), ("version", [])],
)
def test_each_method_needs_the_key(front, method, arguments):
    with pytest.raises(RequestError, match="UNAUTHENTICATED"):
        getattr(front.client, method)(*arguments)


@pytest.mark.parametrize(
    ("method", "argument", "cause"),
    [
        ("detokenize", [10**6], "INVALID_ARGUMENT.*token_ids has the token id 1000000"),
        ("detokenize", [1] * (MIB + 1), "INVALID_ARGUMENT.*the limit is 1048576"),
        ("tokenize", [{"role": "a b"}], r"INVALID_ARGUMENT.*messages\[0\].role"),
        ("tokenize", "a" * 5 * MIB, "4194304"),
        ("tokenize", "a" * (MIB // 2), "INVALID_ARGUMENT.*--request-memory-mib"),
    ],
    ids=["id", "count", "role", "size", "memory"],
)
def test_bad_input_is_named(client, method, argument, cause):
    with pytest.raises(RequestError, match=cause):
        getattr(client, method)(argument)


def test_a_small_request_for_a_large_text_is_held_to_the_budget(front, client):
    ids = [LONG] * (8 * MIB // LONG_BYTES)
    with pytest.raises(RequestError, match=r"INVALID_ARGUMENT.*needs over 8 MiB"):
        client.detokenize(ids)
    with pytest.raises(RequestError, match=r"INVALID_ARGUMENT.*needs over 8 MiB"):
        client.tokenize(ids, return_token_strs=True)
    data = json.dumps({"tokens": ids})
    assert front.post("/detokenize", None, content=data, headers=KEY).status_code == 413
    front.wait_for("request_memory_bytes", [0])


def test_a_reply_that_is_not_read_is_given_up(front):
    request = DetokenizeRequest(token_ids=[LONG] * (2 * MIB // LONG_BYTES)).SerializeToString()
    with Hogs(front) as hogs:
        # A unary stub would read the reply at once.
        method = hogs.channel().unary_stream("/headway.v1.Tokenizer/Detokenize")
        call = method(request, metadata=[*KEY.items()], timeout=PATIENCE)
        wait_until(lambda: "--unread-seconds" in front.service.output, "the call to end")
        front.wait_for("request_memory_bytes", [0])
        call.cancel()

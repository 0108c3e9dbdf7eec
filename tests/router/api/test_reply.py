"""A gathered reply against the router's memory."""

import asyncio
from types import SimpleNamespace

import pytest

from headway import RequestError
from headway.router.api.http_call import HttpWriter
from headway.router.api.openai.reply import CompletionReply
from headway.router.memory import Account, MemoryBudget
from headway.v1.inference_pb2 import GenerateResponse


def test_scores_whose_json_could_not_fit_are_refused_before_they_are_rendered():
    score = {"token_id": 1, "top_token_ids": [1] * 20, "top_logprobs": [-1] * 20}
    response = GenerateResponse(token_ids=[1] * 1000, logprobs=[score] * 1000)

    async def generate(*_):
        yield 0, response

    threads = SimpleNamespace(run=lambda *_: pytest.fail("they were rendered"))
    router = SimpleNamespace(
        names=["m"], context=4096, vocabulary=None, generate=generate, thread_pools=threads
    )
    account = Account(MemoryBudget(4 * response.ByteSize()), on_end=lambda: None)
    reply = CompletionReply(router, {"prompt": "x", "logprobs": 20})
    reply._new_choice = lambda index: None
    with pytest.raises(RequestError, match="half of --request-memory-mib"):
        asyncio.run(reply.send(SimpleNamespace(account=account), HttpWriter(None, account)))

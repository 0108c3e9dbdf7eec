"""What vLLM's own HTTP routes /tokenize and /detokenize send."""

from functools import partial

from headway.router.api import tokenizing
from headway.router.api.bodies import Body, JsonObject, TokenIds, served_name, validate
from headway.router.api.http_call import HttpWriter, Reply, dumps
from headway.router.api.openai import requests
from headway.router.api.openai.schema import ChatRequest
from headway.router.core import Router
from headway.router.requests.call import Call
from headway.v1 import tokenizer_pb2
from headway.v1.inference_pb2 import GenerateRequest


class TokenizeRequest(Body):
    """In place of `prompt`, it takes `messages` with the other fields of a chat."""

    model: str | None = None
    prompt: str
    add_special_tokens: bool = True
    return_token_strs: bool = False


class TokenizeChatRequest(ChatRequest):
    return_token_strs: bool = False


class DetokenizeRequest(Body):
    model: str | None = None
    tokens: TokenIds


class TokenizeReply(Reply):
    def __init__(self, router: Router, fields: JsonObject) -> None:
        body: TokenizeRequest | TokenizeChatRequest
        if fields.get("messages") is not None:
            body = validate(TokenizeChatRequest, fields)
            [request] = requests.for_chat(body)
        else:
            body = validate(TokenizeRequest, fields)
            request = GenerateRequest(
                prompt=body.prompt, add_special_tokens=body.add_special_tokens
            )
        served_name(router, body.model)
        self._router = router
        self._asked = tokenizer_pb2.TokenizeRequest(
            request=request, return_token_strs=body.return_token_strs
        )

    async def send(self, call: Call, writer: HttpWriter) -> None:
        response = await tokenizing.tokenize(self._router, self._asked, call)

        def render() -> str:
            reply = {
                "count": len(response.token_ids),
                "max_model_len": response.max_model_len,
                "tokens": list(response.token_ids),
                "token_strs": list(response.token_strs) if self._asked.return_token_strs else None,
            }
            return dumps(reply)

        text = await self._router.thread_pools.run(call.tenant.name, response.ByteSize(), render)
        await writer.write(text, last=True)


class DetokenizeReply(Reply):
    def __init__(self, router: Router, fields: JsonObject) -> None:
        body = validate(DetokenizeRequest, fields)
        served_name(router, body.model)
        self._router = router
        self._asked = tokenizer_pb2.DetokenizeRequest(token_ids=body.tokens)

    async def send(self, call: Call, writer: HttpWriter) -> None:
        text = (await tokenizing.detokenize(self._router, self._asked, call, field="tokens")).text
        render = partial(dumps, {"prompt": text})
        reply = await self._router.thread_pools.run(call.tenant.name, len(text), render)
        await writer.write(reply, last=True)

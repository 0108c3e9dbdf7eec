"""/v1/messages and /v1/messages/count_tokens."""

from typing import TypeVar

from fastapi import APIRouter, Response

from headway.common.errors import RequestError
from headway.router.api.anthropic.reply import MessageReply, error_body, error_response
from headway.router.api.anthropic.requests import CountTokensRequest, MessagesRequest, to_request
from headway.router.api.bodies import read_fields, served_name, takes, validate
from headway.router.api.http_call import HttpCall, HttpWriter, dumps
from headway.router.core import Router
from headway.router.requests.call import Call
from headway.v1.inference_pb2 import GenerateRequest

PREFIX = "/v1/messages"

T = TypeVar("T")


class _MessagesCall(HttpCall[T]):
    def error_response(self, error: RequestError) -> Response:
        return error_response(error)

    def error_event(self, error: RequestError, parsed: T) -> str:
        return f"event: error\ndata: {dumps(error_body(error))}\n\n"


def make_routes(router: Router) -> APIRouter:
    routes = APIRouter(prefix=PREFIX)

    def read_messages(data: bytes) -> MessageReply:
        body = validate(MessagesRequest, read_fields(data))
        return MessageReply(
            to_request(body),
            served_name(router, body.model),
            stream=body.stream,
            hides_thoughts=body.thinking is not None and body.thinking.display == "omitted",
        )

    def read_count(data: bytes) -> GenerateRequest:
        body = validate(CountTokensRequest, read_fields(data))
        served_name(router, body.model)
        return to_request(body)

    async def answer(reply: MessageReply, call: Call, writer: HttpWriter) -> None:
        writer.headers["request-id"] = reply.request.request_id
        await reply.send(router, call, writer)

    async def count(request: GenerateRequest, call: Call, writer: HttpWriter) -> None:
        writer.add(dumps({"input_tokens": len(await router.tokenize(request, call))}))
        await writer.flush(last=True)

    @routes.post("", openapi_extra=takes(MessagesRequest))
    async def messages() -> Response:
        return _MessagesCall(router, read_messages, answer)

    @routes.post("/count_tokens", openapi_extra=takes(CountTokensRequest))
    async def count_tokens() -> Response:
        return _MessagesCall(router, read_count, count)

    return routes

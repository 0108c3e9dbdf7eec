"""/v1/responses."""

from fastapi import APIRouter, Response

from headway.common.errors import RequestError
from headway.router.api.bodies import read_fields, served_name, takes, validate
from headway.router.api.http_call import HttpCall, HttpWriter, dumps
from headway.router.api.responses.reply import ResponseReply
from headway.router.api.responses.requests import ResponsesRequest, settings, to_request
from headway.router.core import Router
from headway.router.requests.call import Call


class _ResponsesCall(HttpCall[ResponseReply]):
    def error_event(self, error: RequestError, parsed: ResponseReply) -> str:
        return parsed.failure(error)


def make_routes(router: Router) -> APIRouter:
    routes = APIRouter(prefix="/v1")

    def read(data: bytes) -> ResponseReply:
        body = validate(ResponsesRequest, read_fields(data))
        return ResponseReply(
            to_request(body),
            served_name(router, body.model),
            body.toolbox.callees,
            dumps(settings(body, router.vocabulary.defaults)),
            stream=body.stream,
            as_summary=bool(body.reasoning.summary or body.reasoning.generate_summary),
        )

    async def answer(reply: ResponseReply, call: Call, writer: HttpWriter) -> None:
        call.account.admit(len(reply.settings))
        await reply.send(router, call, writer)

    @routes.post("/responses", openapi_extra=takes(ResponsesRequest))
    async def responses() -> Response:
        return _ResponsesCall(router, read, answer)

    return routes

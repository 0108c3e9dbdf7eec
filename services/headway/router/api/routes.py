"""The routes of the HTTP APIs."""

import time
from datetime import UTC, datetime
from importlib.metadata import version

from fastapi import APIRouter, Request, Response
from pydantic.json_schema import models_json_schema

from headway.router.api.anthropic.reply import CountReply, MessageReply
from headway.router.api.anthropic.requests import CountTokensRequest, MessagesRequest
from headway.router.api.bodies import Body, JsonObject, served_name
from headway.router.api.http_call import HttpCall, MakeReply
from headway.router.api.openai.reply import ChatReply, CompletionReply
from headway.router.api.openai.schema import ChatRequest, CompletionRequest
from headway.router.api.responses.reply import ResponseReply
from headway.router.api.responses.requests import ResponsesRequest
from headway.router.api.vllm import reply as vllm
from headway.router.core import Router

_SCHEMA = "#/components/schemas/{model}"


def make_routes(router: Router) -> APIRouter:
    routes = APIRouter()
    bodies: list[type[Body]] = []
    started = int(time.time())

    def post(path: str, name: str, body: type[Body], make_reply: MakeReply) -> None:
        """`name` and `body` are for /openapi.json."""
        bodies.append(body)
        content = {"application/json": {"schema": {"$ref": _SCHEMA.format(model=body.__name__)}}}
        takes = {"requestBody": {"required": True, "content": content}}

        @routes.post(path, name=name, openapi_extra=takes)
        async def endpoint() -> Response:
            return HttpCall(router, make_reply)

    post("/v1/completions", "completions", CompletionRequest, CompletionReply)
    post("/v1/chat/completions", "chat_completions", ChatRequest, ChatReply)
    post("/v1/responses", "responses", ResponsesRequest, ResponseReply)
    post("/v1/messages", "messages", MessagesRequest, MessageReply)
    post("/v1/messages/count_tokens", "count_tokens", CountTokensRequest, CountReply)
    post("/tokenize", "tokenize", vllm.TokenizeRequest, vllm.TokenizeReply)
    post("/detokenize", "detokenize", vllm.DetokenizeRequest, vllm.DetokenizeReply)

    def card(name: str) -> JsonObject:
        """Anthropic's clients ask the same route, so it has the fields of both."""
        return {
            "id": name,
            "object": "model",
            "created": started,
            "owned_by": "headway",
            "max_model_len": router.context,
            "type": "model",
            "display_name": name,
            "created_at": datetime.fromtimestamp(started, UTC).isoformat(),
            "lifecycle": "active",
            "max_input_tokens": router.context,
        }

    @routes.get("/v1/models")
    async def models() -> JsonObject:
        names = router.names
        page: JsonObject = {"has_more": False, "first_id": names[0], "last_id": names[-1]}
        return {"object": "list", "data": [card(name) for name in names]} | page

    @routes.get("/v1/models/{name:path}")
    async def model(name: str) -> JsonObject:
        return card(served_name(router, name))

    @routes.get("/tokenizer_info")
    async def tokenizer_info() -> JsonObject:
        template = router.vocabulary.dialect.template
        return {
            **dict.fromkeys(("bos_token", "eos_token", "pad_token")),
            **template.tokens,
            "chat_template": template.source or None,
            "max_model_len": router.context,
        }

    @routes.get("/version")
    async def get_version() -> JsonObject:
        return {"version": version("headway")}

    @routes.get("/openapi.json", include_in_schema=False)
    async def openapi(request: Request) -> JsonObject:
        _, found = models_json_schema([(one, "validation") for one in bodies], ref_template=_SCHEMA)
        document: JsonObject = request.app.openapi()
        document.setdefault("components", {}).setdefault("schemas", {}).update(found["$defs"])
        return document

    return routes

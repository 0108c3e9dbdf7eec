"""/v1/models, /v1/completions and /v1/chat/completions."""

import asyncio
import secrets
import time
from collections.abc import Callable
from typing import Any

from fastapi import APIRouter, Request, Response
from starlette.requests import ClientDisconnect

from headway.common.rpc import PUBLIC_MESSAGE_BYTES
from headway.router.arrival import Arrival
from headway.router.core import INLINE_BYTES, Router
from headway.router.openai import requests
from headway.router.openai.choices import ChatChoice, Json, TextChoice
from headway.router.openai.errors import ApiError
from headway.router.openai.reply import Reply
from headway.router.openai.requests import Kind
from headway.router.openai.schema import ChatRequest, CompletionRequest
from headway.v1.inference_pb2 import GenerateRequest

MAX_BODY_BYTES = PUBLIC_MESSAGE_BYTES
BODY_SECONDS = 60


def make_routes(router: Router) -> APIRouter:
    routes, started, vocabulary = APIRouter(prefix="/v1"), int(time.time()), router.vocabulary

    def served(name: str | None) -> str:
        if name and name not in router.names:
            message = (
                f"the model {name[:200]!r} is not served here: ask for {router.names[0]!r}, "
                "or add the name to --served-model-name"
            )
            raise ApiError(404, message, "model_not_found", "model")
        return name or router.names[0]

    def card(name: str) -> Json:
        details = {"created": started, "owned_by": "headway", "max_model_len": router.context}
        return {"id": name, "object": "model"} | details

    def head(prefix: str, kind: str, model: str | None, calls: list[GenerateRequest]) -> Json:
        id = f"{prefix}-{secrets.token_hex(12)}"
        for call in calls:
            call.request_id = id
        return {"id": id, "object": kind, "created": int(time.time()), "model": served(model)}

    @routes.get("/models")
    async def models() -> Json:
        return {"object": "list", "data": [card(name) for name in router.names]}

    @routes.get("/models/{name:path}")
    async def model(name: str) -> Json:
        return card(served(name))

    @routes.post("/completions", openapi_extra=_takes(CompletionRequest))
    async def completions(request: Request) -> Response:
        arrival = Arrival.now(request.headers)
        body, calls = await _read(
            request, CompletionRequest, requests.for_completions, router.context
        )
        return Reply(
            body,
            head("cmpl", "text_completion", body.model, calls),
            router.generate(calls, arrival, body.n),
            lambda index: TextChoice(vocabulary, calls[index // body.n], body),
        )

    @routes.post("/chat/completions", openapi_extra=_takes(ChatRequest))
    async def chat_completions(request: Request) -> Response:
        arrival = Arrival.now(request.headers)
        body, calls = await _read(request, ChatRequest, requests.for_chat, router.context)
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        return Reply(
            body,
            head("chatcmpl", kind, body.model, calls),
            router.generate(calls, arrival, body.n),
            lambda index: ChatChoice(vocabulary, calls[0], stream=body.stream),
        )

    return routes


async def _read(
    request: Request,
    kind: type[Kind],
    convert: Callable[[Kind], list[GenerateRequest]],
    context: int,
) -> tuple[Kind, list[GenerateRequest]]:
    """FastAPI's own reading has no limit on size, depth or time."""
    too_large = ApiError(413, f"the body is larger than {MAX_BODY_BYTES} bytes", "body_too_large")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    data = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for chunk in request.stream():
                data += chunk
                if len(data) > MAX_BODY_BYTES:
                    raise too_large
    except (TimeoutError, ClientDisconnect):
        raise ApiError(408, f"the body did not arrive within {BODY_SECONDS} s") from None

    def work() -> tuple[Kind, list[GenerateRequest]]:
        body = requests.parse(kind, data, context)
        return body, convert(body)

    return work() if len(data) <= INLINE_BYTES else await asyncio.to_thread(work)


def _takes(kind: type[Kind]) -> dict[str, Any]:
    content = {"application/json": {"schema": {"$ref": f"#/components/schemas/{kind.__name__}"}}}
    return {"requestBody": {"required": True, "content": content}}

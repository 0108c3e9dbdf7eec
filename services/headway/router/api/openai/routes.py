"""/v1/models, /v1/completions and /v1/chat/completions."""

import secrets
import time
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial

from fastapi import APIRouter, Response

from headway.router.api.bodies import served_name, takes
from headway.router.api.http_call import HttpCall
from headway.router.api.openai import requests
from headway.router.api.openai.choices import ChatChoice, Json, TextChoice
from headway.router.api.openai.reply import Choice, Plan, reply
from headway.router.api.openai.schema import ChatRequest, CompletionRequest, Shared
from headway.router.core import Router
from headway.v1.inference_pb2 import GenerateRequest


def make_routes(router: Router) -> APIRouter:
    routes = APIRouter(prefix="/v1")
    started = int(time.time())
    vocabulary = router.vocabulary

    def card(name: str) -> Json:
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

    def plan(
        body: Shared,
        prefix: str,
        kind: str,
        batch: list[GenerateRequest],
        new_choice: Callable[[int], Choice],
    ) -> Plan:
        id = f"{prefix}-{secrets.token_hex(12)}"
        for request in batch:
            request.request_id = id
        head: Json = {
            "id": id,
            "object": kind,
            "created": int(time.time()),
            "model": served_name(router, body.model),
        }
        if body.service_tier is not None:
            head["service_tier"] = "default"
        include_usage = body.stream_options is not None and body.stream_options.include_usage
        return Plan(
            requests=batch,
            n=body.n,
            stream=body.stream,
            include_usage=include_usage,
            head=head,
            new_choice=new_choice,
            token_ids=body.return_token_ids,
            prompt_scores=body.prompt_logprobs is not None,
        )

    def plan_completions(context: int, data: bytes) -> Plan:
        body = requests.parse(CompletionRequest, data, context)
        batch = requests.for_completions(body)
        n = body.n
        echo = body.echo
        silent = body.max_tokens == 0

        def new_choice(index: int) -> Choice:
            return TextChoice(vocabulary, batch[index // n], echo=echo, silent=silent)

        return plan(body, "cmpl", "text_completion", batch, new_choice)

    def plan_chat(context: int, data: bytes) -> Plan:
        body = requests.parse(ChatRequest, data, context)
        batch = requests.for_chat(body)
        stream = body.stream
        custom = {tool.custom.name for tool in body.tools if tool.custom and tool.type == "custom"}

        def new_choice(index: int) -> Choice:
            return ChatChoice(vocabulary, batch[0], custom, stream=stream)

        kind = "chat.completion.chunk" if stream else "chat.completion"
        return plan(body, "chatcmpl", kind, batch, new_choice)

    @routes.get("/models")
    async def models() -> Json:
        names = router.names
        page: Json = {"has_more": False, "first_id": names[0], "last_id": names[-1]}
        return {"object": "list", "data": [card(name) for name in names]} | page

    @routes.get("/models/{name:path}")
    async def model(name: str) -> Json:
        return card(served_name(router, name))

    @routes.post("/completions", openapi_extra=takes(CompletionRequest))
    async def completions() -> Response:
        return HttpCall(router, partial(plan_completions, router.context), partial(reply, router))

    @routes.post("/chat/completions", openapi_extra=takes(ChatRequest))
    async def chat_completions() -> Response:
        return HttpCall(router, partial(plan_chat, router.context), partial(reply, router))

    return routes

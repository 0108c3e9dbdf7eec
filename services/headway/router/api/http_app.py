"""The router's HTTP port: probes and metrics for anyone, the APIs for those with the key."""

from importlib.metadata import version
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from headway.common.errors import RequestError
from headway.router.api.connections import Connections
from headway.router.api.http_errors import ApiError, error_response
from headway.router.api.routes import make_routes
from headway.router.api.security import Security
from headway.router.core import Router
from headway.router.ranks.metrics import scrape_targets
from headway.router.requests.call import count_refusal, echo_of, label_call, log_failure


def make_app(router: Router, security: Security, connections: Connections) -> FastAPI:
    app = FastAPI(title="Headway", version=version("headway"), openapi_url=None)

    @app.get("/health", response_class=PlainTextResponse)
    async def health() -> str:
        """The router is alive."""
        return "ok\n"

    @app.get("/ready", response_class=PlainTextResponse)
    async def ready() -> Response:
        """A request would be served now. If not: 503, with the cause."""
        if cause := router.cause:
            return PlainTextResponse(f"{cause}\n", 503)
        return PlainTextResponse("ready\n")

    @app.get("/metrics", response_class=PlainTextResponse)
    async def metrics(request: Request) -> Response:
        """Prometheus series: all, or those in `name[]` parameters."""
        security.refuse_web_pages(request.headers)
        registry = router.metrics.registry
        names = request.query_params.getlist("name[]")
        page = generate_latest(registry.restricted_registry(names) if names else registry)
        return Response(page, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @app.get("/metrics/targets")
    async def targets(request: Request) -> list[dict[str, Any]]:
        """Where Prometheus finds the schedulers' and workers' own metrics."""
        security.refuse_web_pages(request.headers)
        return scrape_targets(router.mesh)

    async def admit(request: Request) -> None:
        security.refuse_web_pages(request.headers)
        security.tenants.identify(request.headers)
        if len(connections.busy) > (most := connections.max_calls):
            crowded = f"the HTTP port has {most} calls already; that follows the file limit"
            raise ApiError(429, crowded, "rate_limit_exceeded")

    @app.exception_handler(RequestError)
    async def refuse(request: Request, error: RequestError) -> Response:
        count_refusal(router.metrics, error)
        return error_response(error, request.scope["path"])

    @app.exception_handler(HTTPException)
    async def no_such_route(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}: {request.method} {request.scope['path'][:200]!r}"
        refusal = ApiError(error.status_code, message)
        log_failure(refusal)
        response = error_response(refusal, request.scope["path"])
        response.headers.update(error.headers or {})
        return response

    app.include_router(make_routes(router), dependencies=[Depends(admit)])
    if security.origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=security.origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["x-request-id", "retry-after"],
        )
    app.add_middleware(_echo_request_id)
    return app


def _echo_request_id(app: ASGIApp) -> ASGIApp:
    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_echo(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(echo)
            await send(message)

        headers = Headers(scope=scope)
        label_call(headers)
        echo = echo_of(headers)
        await app(scope, receive, send_with_echo if echo else send)

    return serve

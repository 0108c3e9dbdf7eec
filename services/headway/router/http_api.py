"""The router's HTTP routes."""

from fastapi import FastAPI, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from headway.router.core import Router


def make_app(router: Router) -> FastAPI:
    app = FastAPI(title="Headway", docs_url=None, redoc_url=None)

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
    async def metrics() -> Response:
        """Prometheus series."""
        return Response(
            generate_latest(router.metrics.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4
        )

    return app

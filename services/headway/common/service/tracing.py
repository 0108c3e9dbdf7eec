"""Optional OpenTelemetry spans. Parents travel as W3C `traceparent` strings."""

import time
from typing import TYPE_CHECKING

from headway.common.errors import HeadwayError
from headway.common.service.logs import Fields

if TYPE_CHECKING:
    from opentelemetry import trace

FLUSH_MS = 2000


class Span:
    """With tracing off it records nothing, and passes its parent on."""

    def __init__(self, traceparent: str, span: "trace.Span | None" = None) -> None:
        self.traceparent = traceparent
        self._span = span

    def event(self, name: str, fields: Fields) -> None:
        if self._span is not None:
            self._span.add_event(name, fields)

    def end(self, fields: Fields, *, at: float | None = None, failed: bool = False) -> None:
        if self._span is not None:
            from opentelemetry.trace import StatusCode

            self._span.set_attributes(fields)
            self._span.set_status(StatusCode.ERROR if failed else StatusCode.UNSET)
            self._span.end(None if at is None else _wall_clock(at))


class Tracer:
    def __init__(self, endpoint: str | None = None, place: Fields | None = None) -> None:
        """`place` has the service, and any group and rank."""
        self.on = endpoint is not None
        if endpoint is None or place is None:
            return
        try:
            from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
            from opentelemetry.sdk.resources import Resource
            from opentelemetry.sdk.trace import TracerProvider
            from opentelemetry.sdk.trace.export import BatchSpanProcessor
            from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
        except ImportError:
            raise HeadwayError(
                "--otlp-endpoint needs the packages opentelemetry-sdk and "
                "opentelemetry-exporter-otlp-proto-grpc (Headway's extra 'tracing')"
            ) from None
        if not endpoint.startswith(("http://", "https://")):
            raise HeadwayError(f"--otlp-endpoint: {endpoint!r} must start with http:// or https://")
        resource = Resource.create(place | {"service.name": f"headway-{place['service']}"})
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        exporter = OTLPSpanExporter(endpoint, timeout=FLUSH_MS / 1000)
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("headway")
        self._propagator = TraceContextTextMapPropagator()

    def start(self, name: str, traceparent: str, at: float) -> Span:
        """`at` is by time.monotonic. A parent that is empty or malformed starts a new trace."""
        if not self.on:
            return Span(traceparent)
        from opentelemetry.trace import set_span_in_context

        parent = self._propagator.extract({"traceparent": traceparent})
        span = self._tracer.start_span(name, parent, start_time=_wall_clock(at))
        carrier: dict[str, str] = {}
        self._propagator.inject(carrier, set_span_in_context(span))
        return Span(carrier.get("traceparent", ""), span)

    def flush(self) -> None:
        if self.on:
            self._provider.force_flush(FLUSH_MS)


def _wall_clock(at: float) -> int:
    return time.time_ns() - round((time.monotonic() - at) * 1e9)

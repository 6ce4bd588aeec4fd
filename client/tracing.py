"""OpenTelemetry traces, for the gateway and for each stage. The standard `OTEL_*` variables turn them on."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

_HEADER = "traceparent"


class Span:
    """One span of a trace. With tracing off, it does nothing."""

    def __init__(self, span: Any = None, traceparent: str | None = None) -> None:
        self._span = span
        # What another process needs to make its spans this one's children.
        self.traceparent = traceparent

    @property
    def trace_id(self) -> str | None:
        return self.traceparent and self.traceparent.split("-")[1]

    def describe(self, attributes: Mapping[str, Any], has_failed: bool = False) -> None:
        if self._span:
            from opentelemetry.trace import StatusCode

            self._span.set_attributes({name: value for name, value in attributes.items() if value is not None})
            if has_failed:
                self._span.set_status(StatusCode.ERROR)

    def rename(self, name: str) -> None:
        if self._span:
            self._span.update_name(name)


@contextmanager
def start_span(name: str, traceparent: str | None, is_server: bool = False) -> Iterator[Span]:
    """Times the block. It records no error's message, since that may quote a prompt."""
    provider = tracer_provider()
    if provider is None:
        yield Span()
        return
    from opentelemetry.trace import SpanKind, set_span_in_context
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    propagator, headers = TraceContextTextMapPropagator(), {_HEADER: traceparent or ""}
    kind = SpanKind.SERVER if is_server else SpanKind.INTERNAL
    span = provider.get_tracer("sdtriton").start_span(name, propagator.extract(headers), kind)
    propagator.inject(headers, set_span_in_context(span))
    try:
        yield Span(span, headers[_HEADER] or None)
    finally:
        span.end()


@cache
def tracer_provider() -> Any:
    """Returns None unless traces are asked for. Only then is the SDK imported, so call this once at start-up."""
    exporter = os.environ.get("OTEL_TRACES_EXPORTER", "").strip().lower()
    if not (exporter or _otlp_setting("ENDPOINT")) or exporter == "none":
        return None
    from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    # The variables outrank our name for the service.
    provider = TracerProvider(
        resource=Resource.create({SERVICE_NAME: "sdtriton"}).merge(OTELResourceDetector().detect())
    )
    provider.add_span_processor(BatchSpanProcessor(_make_exporter(exporter)))
    return provider


def _make_exporter(name: str) -> Any:
    if name == "console":
        from opentelemetry.sdk.trace.export import ConsoleSpanExporter

        return ConsoleSpanExporter()
    if _otlp_setting("PROTOCOL") == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        return over_grpc.OTLPSpanExporter()
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

    return over_http.OTLPSpanExporter()


def _otlp_setting(name: str) -> str | None:
    return os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}")

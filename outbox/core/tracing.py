"""OpenTelemetry spans. Nothing is done unless the library is installed and the project has set a tracer provider."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

try:
    from opentelemetry import trace
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    _propagator: TraceContextTextMapPropagator | None = TraceContextTextMapPropagator()
except ImportError:
    _propagator = None


def current_traceparent() -> str:
    """The caller's W3C trace context, or nothing."""
    carrier: dict[str, str] = {}
    if _propagator:
        _propagator.inject(carrier)
    return carrier.get("traceparent", "")


def is_on() -> bool:
    return _propagator is not None and not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider)


def begin(name: str, traceparent: str, attributes: Mapping[str, str | int]) -> Any:
    """Start a span in the trace that `traceparent` names, or in a new one."""
    parent = _propagator.extract({"traceparent": traceparent}) if _propagator else None
    return trace.get_tracer("waybill").start_span(name, parent, trace.SpanKind.CLIENT, attributes)


@contextmanager
def within(span: Any) -> Iterator[None]:
    # An exception's text may hold a secret, so it is not recorded.
    with trace.use_span(span, record_exception=False, set_status_on_exception=False):
        yield


def end(span: Any, status: int | None, error: str) -> None:
    if status:
        span.set_attribute("http.response.status_code", status)
    if error:
        span.set_status(trace.StatusCode.ERROR, error)
    span.end()

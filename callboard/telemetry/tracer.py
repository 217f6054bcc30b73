"""Spans whose ids follow from the journal.

An agent can name its job's span before that span exists, and the supervisor writes the span when the job
ends. So a turn is one tree however many processes, crashes and days it takes.
"""

import hashlib
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.metadata import entry_points
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator
from opentelemetry.sdk.trace.sampling import Decision
from opentelemetry.trace import NonRecordingSpan, Span, SpanContext, SpanKind, StatusCode, TraceFlags

_OTLP = {"http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc"}


class _Ids(RandomIdGenerator):
    chosen: SpanContext | None = None

    def generate_span_id(self) -> int:
        return self.chosen.span_id if self.chosen else super().generate_span_id()

    def generate_trace_id(self) -> int:
        return self.chosen.trace_id if self.chosen else super().generate_trace_id()


class Tracer:
    """A turn's `origin` is its caller's traceparent, or else any text that is unique to the turn."""

    def __init__(self) -> None:
        capture = os.environ.get("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "")
        self.with_content = capture.lower() in ("true", "span_only", "span_and_event")
        named = "OTEL_SERVICE_NAME" in os.environ or "service.name" in os.environ.get(
            "OTEL_RESOURCE_ATTRIBUTES", ""
        )
        resource = Resource.create(
            {"process.pid": os.getpid()} | ({} if named else {"service.name": "callboard"})
        )
        self._ids = _Ids()
        self._provider = TracerProvider(resource=resource, id_generator=self._ids)
        for exporter in _exporters():
            self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("callboard")

    def _caller(self, origin: str) -> SpanContext | None:
        if not origin.startswith("00-"):
            return None
        _, trace_id, span_id, flags = origin.split("-")
        return SpanContext(int(trace_id, 16), int(span_id, 16), True, TraceFlags(int(flags, 16)))

    def _named(self, origin: str, name: str) -> SpanContext:
        caller = self._caller(origin)
        trace_id = caller.trace_id if caller else _number(origin, 16)
        decision = self._provider.sampler.should_sample(_under(caller), trace_id, name).decision
        sampled = decision is Decision.RECORD_AND_SAMPLE
        return SpanContext(trace_id, _number(f"{origin} {name}", 8), True, TraceFlags(int(sampled)))

    def write(
        self,
        origin: str,
        id: str,
        parent: str | None,
        title: str,
        times: tuple[float, float],
        attributes: Mapping[str, Any],
        error: str | None,
    ) -> None:
        """A span that has ended, under an id that its children may already have used."""
        above = _under(self._named(origin, parent) if parent else self._caller(origin))
        self._ids.chosen = self._named(origin, id)
        try:
            span = self._tracer.start_span(
                title, above, attributes=attributes, start_time=int(times[0] * 1e9)
            )
        finally:
            self._ids.chosen = None
        if error:
            fail(span, error)
        span.end(int(times[1] * 1e9))

    @contextmanager
    def span(
        self, origin: str, job: str, title: str, attributes: Mapping[str, Any], *, client: bool
    ) -> Iterator[Span]:
        """The current span while it lasts, so that spans made by the user's code hang under it."""
        with self._tracer.start_as_current_span(
            title,
            _under(self._named(origin, job)),
            SpanKind.CLIENT if client else SpanKind.INTERNAL,
            attributes,
            record_exception=False,  # An exception's message may quote content.
            set_status_on_exception=False,
        ) as span:
            try:
                yield span
            except BaseException as error:
                fail(span, type(error).__name__)
                raise

    def close(self) -> None:
        """Blocks while the last spans are sent."""
        self._provider.shutdown()


def fail(span: Span, kind: str) -> None:
    span.set_attribute("error.type", kind)
    span.set_status(StatusCode.ERROR)


def _under(parent: SpanContext | None) -> Context:
    return trace.set_span_in_context(NonRecordingSpan(parent), Context()) if parent else Context()


def _number(text: str, size: int) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:size])


def _exporters() -> Iterator[Any]:
    protocol = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or os.environ.get(
        "OTEL_EXPORTER_OTLP_PROTOCOL"
    )
    for name in map(str.strip, (os.environ.get("OTEL_TRACES_EXPORTER") or "otlp").split(",")):
        plugin = _OTLP.get(protocol or "http/protobuf", name) if name == "otlp" else name
        if name != "none":
            if not (found := entry_points(group="opentelemetry_traces_exporter", name=plugin)):
                raise LookupError(f"no exporter named {plugin!r} is installed")
            yield found[plugin].load()()

"""Whether tracing is on. OpenTelemetry is imported only if it is."""

import logging
import os
import sys
from typing import TYPE_CHECKING

from callboard.team.checks import install_extra

if TYPE_CHECKING:
    from callboard.telemetry.tracer import Tracer

log = logging.getLogger("callboard")

_SWITCHES = ("OTEL_TRACES_EXPORTER", "OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")


def open_tracer() -> "Tracer | None":
    """A tracer, if the standard settings name somewhere for spans to go."""
    if not any(map(os.environ.get, _SWITCHES)) or os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true":
        return None
    try:
        from callboard.telemetry.tracer import Tracer

        return Tracer()
    except (ImportError, LookupError) as error:
        log.warning("Spans are not exported: %s. %s", error, install_extra("otel"))
    except ValueError as error:
        log.warning("Spans are not exported, because an OTEL_* setting is wrong: %s", error)
    return None


def current_traceparent() -> str | None:
    """The caller's own span, under which a turn's trace then hangs."""
    if not (trace := sys.modules.get("opentelemetry.trace")):
        return None
    span = trace.get_current_span().get_span_context()
    return f"00-{span.trace_id:032x}-{span.span_id:016x}-{span.trace_flags:02x}" if span.is_valid else None

"""OpenTelemetry spans for each request. This module is imported only while tracing is on.

the client's span
  `- the request --+- queue
                   `- call, for each replica --- vLLM's span
"""

import asyncio
import re
import threading
import time
from collections.abc import Mapping

from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import Span, SpanKind, StatusCode, Tracer, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from ...routing.outcome import End
from .record import Record, as_line, end_of

_PROPAGATOR = TraceContextTextMapPropagator()
_TRACE_HEADERS = re.compile(rb"^trace(?:parent|state):[^\n]*\n", re.IGNORECASE | re.MULTILINE)
_LAST_EXPORT_SECONDS = 2.0
_OPERATIONS = {
    "/v1/chat/completions": "chat",
    "/v1/responses": "chat",
    "/v1/messages": "chat",
    "/v1/completions": "text_completion",
    "/v1/embeddings": "embeddings",
}
# By the field of the log's line. Its other plain fields get the prefix `warmgate.`.
_STANDARD_NAMES = {
    "model": "gen_ai.response.model",
    "prompt_tokens": "gen_ai.usage.input_tokens",
    "cached_tokens": "gen_ai.usage.cache_read.input_tokens",
    "completion_tokens": "gen_ai.usage.output_tokens",
    "route": "http.route",
    "status": "http.response.status_code",
    "client": "client.address",
    "error_code": "error.type",
}


class Trace:
    def __init__(self, tracer: Tracer, headers: Mapping[str, str]) -> None:
        given = {name: headers[name] for name in _PROPAGATOR.fields if name in headers}
        parent = _PROPAGATOR.extract(given, Context())
        self._span = span = tracer.start_span("request", parent, SpanKind.SERVER)
        self._tracer, self._context, self._calls = tracer, set_span_in_context(span), list[Span]()
        self._began, self._began_ns = time.monotonic(), time.time_ns()
        self.id = f"{span.get_span_context().trace_id:032x}"

    def begin_call(self, lines: bytes) -> bytes:
        """Returns these header lines, with the call's span in place of the client's."""
        self._calls.append(span := self._tracer.start_span("call", self._context, SpanKind.CLIENT))
        own: dict[str, str] = {}
        _PROPAGATOR.inject(own, set_span_in_context(span))
        added = "".join(f"{name}: {value}\r\n" for name, value in own.items()).encode()
        return _TRACE_HEADERS.sub(b"", lines) + added if added else lines

    def end(self, record: Record) -> None:
        if not self._span.is_recording():
            return
        waited = 0.0
        for span, call in zip(self._calls, record.calls, strict=True):
            self._add_wait(call.started, call.queued - waited, call.waited_for)
            waited = call.queued
            span.set_attribute("warmgate.replica", call.replica)
            span.set_attribute("warmgate.stage", call.stage.name.lower())
            span.set_attribute("warmgate.end", end_of(call))
            if call.first_byte:
                span.add_event("first_token", timestamp=self._ns(call.first_byte))
            if call.end not in (End.ANSWERED, None):
                span.set_status(StatusCode.ERROR)
            span.end(self._ns(call.ended or record.ended))
        self._add_wait(record.ended, record.queued - waited, record.waited_for)
        self._describe(record)
        self._span.end(self._ns(record.ended))

    def _add_wait(self, ended: float, seconds: float, cause: str) -> None:
        if seconds > 0:
            about = {"warmgate.waited_for": cause} if cause else {}
            began = self._ns(ended - seconds)
            span = self._tracer.start_span(
                "queue", self._context, attributes=about, start_time=began
            )
            span.end(self._ns(ended))

    def _describe(self, record: Record) -> None:
        span, asked = self._span, record.model_route or record.model
        operation = _OPERATIONS.get(record.path, record.path)
        span.update_name(f"{operation} {asked}".rstrip())
        about = {
            _STANDARD_NAMES.get(name, f"warmgate.{name}"): value
            for name, value in as_line(record).items()
            if isinstance(value, str | int | float) and name != "trace_id"
        }
        span.set_attributes(about | {"gen_ai.operation.name": operation})
        if asked:
            span.set_attribute("gen_ai.request.model", asked)
        if record.miss:
            span.set_attribute("warmgate.cache_miss", record.miss.reason.value)
        if record.error_code and not 400 <= record.status < 500:
            span.set_status(StatusCode.ERROR)

    def _ns(self, moment: float) -> int:
        return self._began_ns + round((moment - self._began) * 1e9)


class Tracing:
    """The SDK reads its own variables. Its thread drops the spans that it cannot send."""

    def __init__(self) -> None:
        resource = Resource.create({"service.name": "warmgate"})
        resource = resource.merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        self._tracer = self._provider.get_tracer("warmgate")

    def begin(self, headers: Mapping[str, str]) -> Trace:
        return Trace(self._tracer, headers)

    async def close(self) -> None:
        """A collector that is away must not keep the process from ending."""
        (thread := threading.Thread(target=self._provider.shutdown, daemon=True)).start()
        await asyncio.to_thread(thread.join, _LAST_EXPORT_SECONDS)

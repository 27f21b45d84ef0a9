"""Spans, as OpenTelemetry's own exporter sends them."""

import asyncio
import contextlib
import os
import pty
import socket
import subprocess
import sys
import termios

import pytest
from aiohttp import web
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support.explained import record_of, sim
from tests.support.gateways import chat
from tests.support.outside import serve
from tests.support.processes import http
from tests.support.upstreams import whole
from tests.support.waiting import free_port, require_program, until, wait_for

TRACE, PARENT = "ab" * 16, "cd" * 8
ENDPOINT = "OTEL_EXPORTER_OTLP_ENDPOINT"
AT_ONCE = {"OTEL_BSP_SCHEDULE_DELAY": "20"}


@pytest.fixture
async def spans(rig, monkeypatch):
    async def receive(request):
        for batch in ExportTraceServiceRequest.FromString(await request.read()).resource_spans:
            found.extend(span for scope in batch.scope_spans for span in scope.spans)
        return web.Response()

    found = []
    for name, value in {
        ENDPOINT: await serve(rig.stack, [web.post("/v1/traces", receive)]),
        **AT_ONCE,
    }.items():
        monkeypatch.setenv(name, value)
    return found


def about(span):
    return {one.key: getattr(one.value, one.value.WhichOneof("value")) for one in span.attributes}


async def test_the_spans_are_inside_the_clients_trace_and_above_the_engines(rig, engine, spans):
    gateway = await rig.gateway(engine, max_requests=1)
    engine.holds()
    first = gateway.later()
    await until(lambda: engine.seen)
    headers = {"traceparent": f"00-{TRACE}-{PARENT}-01", "tracestate": "vendor=1"}
    second = gateway.later(chat("A secret."), headers=headers)
    await until(lambda: gateway.queued)
    for count in (1, 2):
        await until(lambda count=count: len(engine.seen) == count)
        engine.seen[-1].send(whole(b'{"usage":{"prompt_tokens":9,"completion_tokens":2}}'))
    await first
    assert (await record_of(gateway, await second))["trace_id"] == TRACE
    await until(lambda: len(spans) == 5)
    queue, call, request = (span for span in spans if span.trace_id.hex() == TRACE)
    assert [span.name for span in (queue, call, request)] == ["queue", "call", "chat m"]
    assert request.parent_span_id.hex() == PARENT
    assert queue.parent_span_id == call.parent_span_id == request.span_id
    assert engine.seen[1].headers.getall("traceparent") == [f"00-{TRACE}-{call.span_id.hex()}-01"]
    assert engine.seen[1].headers.getall("tracestate") == ["vendor=1"]
    assert request.start_time_unix_nano < queue.end_time_unix_nano < call.end_time_unix_nano
    assert about(queue) == {"warmgate.waited_for": "room"}
    assert about(call)["warmgate.replica"] == engine.id
    wanted = {"gen_ai.operation.name": "chat", "gen_ai.request.model": "m"}
    wanted |= {"gen_ai.usage.input_tokens": 9, "gen_ai.usage.output_tokens": 2}
    assert wanted.items() <= about(request).items() and "secret" not in str(spans)


async def test_a_failure_is_marked_and_an_unsampled_request_sends_nothing(rig, engine, spans):
    gateway = await rig.gateway(engine)
    await gateway.post(headers={"traceparent": f"00-{TRACE}-{PARENT}-00"})
    assert engine.seen[0].headers["traceparent"].endswith("-00")

    @engine.answers
    async def fails(seen):
        seen.send(whole(status=500))

    await gateway.post(headers={"traceparent": "nonsense"})
    await until(lambda: any(span.name == "chat m" for span in spans))
    assert all(span.trace_id.hex() != TRACE for span in spans)
    assert about(spans[-1])["error.type"] == "engine_error" and spans[-1].status.code == 2


async def test_a_collector_that_hangs_costs_no_request(rig, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        small = {"OTEL_BSP_MAX_QUEUE_SIZE": "8", "OTEL_BSP_MAX_EXPORT_BATCH_SIZE": "4"}
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        for name, value in {ENDPOINT: url, **AT_ONCE, **small}.items():
            monkeypatch.setenv(name, value)
        gateway = await rig.gateway(await sim(rig))
        replies = await asyncio.gather(*(gateway.post(chat(max_tokens=1)) for _ in range(40)))
        assert {reply.status for reply in replies} == {200}
        await gateway.stop()


def test_it_is_not_imported_while_it_is_off():
    code = "import sys, warmgate.cli.proxy; sys.exit('opentelemetry' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.slow
def test_a_real_collector_gets_the_spans_of_a_gateway_that_serve_has_started(launch):
    """otel-tui is OpenTelemetry's Collector, with a terminal as its exporter."""
    require_program("otel-tui")
    (screen, terminal), port, shown = pty.openpty(), free_port(), bytearray()
    termios.tcsetwinsize(terminal, (40, 200))
    os.set_blocking(screen, False)
    ports = ["--host", "127.0.0.1", "--http", str(port), "--grpc", str(free_port())]
    command = ["setsid", "--ctty", "otel-tui", *ports, "--disable-internal-metrics"]
    ends = {"stdin": terminal, "stdout": terminal, "stderr": terminal}
    collector = subprocess.Popen(command, env=os.environ | {"TERM": "xterm"}, **ends)

    def has_span():
        http(f"{served.url}/v1/chat/completions", chat(model="traced", max_tokens=1))
        with contextlib.suppress(BlockingIOError):
            shown.extend(os.read(screen, 2**20))
        return b"warmgate" in shown and b"traced" in shown

    try:
        env = {ENDPOINT: f"http://127.0.0.1:{port}", **AT_ONCE}
        served = launch.serve("traced", "--engine", "sim", env=env).ready()
        wait_for(has_span, 60, lambda: bytes(shown[-2000:]))
    finally:
        collector.kill(), collector.wait()
        os.close(screen), os.close(terminal)
